"""Time DaRE's deletions. `bench.peers` runs this file with a Python that has ``dare-rf``."""

import json
import sys
import time

import dare
import numpy as np

data = np.load(sys.argv[1])
X = data["X"].astype(np.float32)
y = data["y"].astype(np.int32)
forest = dare.Forest(n_estimators=100, max_depth=20, k=10, topd=0, random_state=1).fit(X, y)
order = np.random.RandomState(0).permutation(len(y)).astype(np.int32)
seconds = []
for size in data["sizes"]:
    times = []
    for _ in range(3):
        rows = order[:size]
        order = order[size:]
        started = time.perf_counter()
        forest.delete(rows)
        times.append(time.perf_counter() - started)
    seconds.append(times)
print(json.dumps(seconds))
