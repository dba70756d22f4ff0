"""Print the default weights of the out-of-bag estimate, `out_of_bag.DEFAULTS`.

They are the least-squares fit of what `calibration` measures on many generated problems. No real
dataset is used, which leaves all of those free for `bench.masking` to judge the result.
"""

import argparse

import numpy as np
from joblib import Parallel, delayed
from numpy.typing import NDArray

from bench.problems import make_problem
from mumi_gpu import MUMIForestClassifier
from mumi_gpu._masking import state_of
from mumi_gpu._masking.local import calibration

# An error in a class's mean counts this many times more than the same error in each row.
BIAS_WEIGHT = 40.0
# Keeps the weights from being large and opposed, which relabelled leaves would unbalance.
RIDGE = 0.001


def moments(seed: int) -> NDArray[np.float64]:
    """Return the second moments of one problem's features and drops."""
    X, y, settings = make_problem(seed)
    fitted = MUMIForestClassifier(**settings, n_jobs=1, random_state=seed, device="cpu").fit(X, y)
    by_class = calibration.measure(fitted._model, state_of(fitted._model))
    assert by_class is not None
    total = np.zeros_like(by_class[0])
    for own, size in zip(by_class, np.bincount(y), strict=True):
        own = own / max(own[-1, -1], 1)
        share = (3 * size / len(y) + 1 / len(by_class)) / 4
        total += share * (own + BIAS_WEIGHT * np.outer(own[-1], own[-1]))
    return np.asarray(total[:-1, :-1])


def fit_defaults(n_problems: int, n_jobs: int = 1) -> NDArray[np.float64]:
    total = np.sum(Parallel(n_jobs)(delayed(moments)(seed) for seed in range(n_problems)), axis=0)
    features = total[:-2, :-2]
    drops = total[:-2, -2:]
    return np.linalg.solve(features + RIDGE * np.diag(np.diag(features) + 1e-6), drops).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=240)
    for weights in fit_defaults(parser.parse_args().problems, n_jobs=-1).round(2):
        print(weights.tolist())


if __name__ == "__main__":
    main()
