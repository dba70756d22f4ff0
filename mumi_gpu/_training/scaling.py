"""Move targets to where another library's trainer can tell them apart, and its leaves back.

scikit-learn takes a variance below 2e-16 for none, and finds it as a difference of large squares.
cuML keeps targets in float32. Ordinary targets are left as they are.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from mumi_gpu._forest.trees import Trees
from mumi_gpu.kernels import HostArray


class Scaling(NamedTuple):
    shift: float
    scale: float  # a power of two, so that it rounds nothing

    @classmethod
    def of_targets(cls, targets: HostArray) -> Self:
        centre = float(np.median(targets))
        gaps = np.abs(targets[targets != centre] - centre)
        if not len(gaps):
            return cls(centre, 1.0)
        spread = max(float(np.median(gaps)), gaps.max() * 1e-100)
        scale = 1.0 if 1e-3 < spread < 1e12 else 2.0 ** math.frexp(spread)[1]
        return cls(centre if abs(centre) > 1000 * spread else 0.0, scale)

    def for_trainer(
        self, targets: HostArray, settings: dict[str, Any]
    ) -> tuple[HostArray, dict[str, Any]]:
        decrease = min(settings["min_impurity_decrease"] / self.scale / self.scale, 1e300)
        return (targets - self.shift) / self.scale, settings | {"min_impurity_decrease": decrease}

    def restored(self, tree: Trees) -> Trees:
        weights, means = tree.counts.T
        return tree._replace(
            counts=np.c_[weights, (self.shift + self.scale * means) * (tree.left == 0)]
        )
