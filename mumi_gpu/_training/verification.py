"""Check that rows are the ones that a forest was trained on, by sending them down its trees."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from mumi_gpu._data.replay import Replay
from mumi_gpu._data.store import RowStore
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.trees import Trees
from mumi_gpu._training.params import Sampling
from mumi_gpu._training.trainers import SKLEARN_VERSION
from mumi_gpu.kernels import HostArray

_CELLS_CHECKED = 1 << 20  # rows times trees
_LEAST_TREES = 3
# Each split seeks out the luck of the bootstrap, so counts stray further than chance would, and
# more at every level. Only the first nodes are compared, and on pure noise they stay within about
# 6.
_TOP_NODES = 63
WORST_DEVIATION = 9.0
_TREES_COMPARED = 7
_LEAST_FREE_COUNTS = 6  # fewer could match by chance, with the rows in another order
_OTHER_WEIGHTS_OR_ROWS = (
    "If the forest was trained with sample_weight, pass the same weights, in the order of the "
    "rows. Otherwise some rows or labels are not those of training"
)


class _Routed(NamedTuple):
    """One tree's counts, with a cell for each class of each slot, and the cell of each row."""

    tree: int
    counts: HostArray
    cells: HostArray

    def sums(self, values: HostArray | None) -> HostArray:
        return np.bincount(self.cells, values, self.counts.size).reshape(self.counts.shape)


def route(forest: Forest, store: RowStore, trees: HostArray) -> Iterator[_Routed]:
    """Send the store's rows down some trees."""
    labels = store.host_labels()
    device = forest.device
    step = max(2, 16 * _CELLS_CHECKED // len(labels))
    for some in np.split(trees, range(step, len(trees), step)):
        walkable = forest.everything._replace(roots=forest.everything.roots[device.to_device(some)])
        leaves = device.to_host(store.find_leaves(walkable))
        for tree, slots in zip(some, leaves, strict=True):
            start, stop = forest.offsets[tree : tree + 2]
            counts = np.maximum(
                device.to_host(forest.counts[start:stop])[:, : forest.n_classes],
                0,
                dtype=np.float64,
            )
            yield _Routed(tree, counts, (slots - start) * forest.n_classes + labels)


def spread_trees(forest: Forest, n_rows: int, most: int) -> HostArray:
    n_trees = min(max(_CELLS_CHECKED // n_rows, _LEAST_TREES), most, forest.n_original)
    return np.linspace(0, forest.n_original - 1, n_trees).round().astype(int)


def _fitted_to(counts: HostArray, sums: HostArray) -> HostArray:
    """Return the factor for each class that gives `sums` the totals of `counts`."""
    return counts.sum(axis=0) / np.maximum(sums.sum(axis=0), 1e-300)


def replays(
    forest: Forest, store: RowStore, sampling: Sampling, replay: Replay, most: int | None
) -> bool:
    """Say whether these draws give exactly the counts of up to `most` trees, or of all."""
    labels = store.host_labels()
    own = store.index.weights
    weights = 1.0 if own is None or sampling.weights_draw else own
    trees = (
        np.arange(forest.n_original)
        if most is None
        else spread_trees(forest, 2 * len(labels), most)
    )
    counts_are_draws = sampling.weights_draw and (sampling.draw_weights == 1).all()
    n_free = 0
    for routed in route(forest, store, trees):
        sums = routed.sums(replay.draws(routed.tree) * weights)
        expected = sums if counts_are_draws else sums * _fitted_to(routed.counts, sums)
        if (np.abs(routed.counts - expected) > 1e-5 * expected).any() or sums[
            routed.counts == 0
        ].any():
            return False
        n_free += int(np.count_nonzero(sums)) - (1 if counts_are_draws else forest.n_classes)
    return n_free >= _LEAST_FREE_COUNTS


def may_misroute(store: RowStore) -> bool:
    """Before 1.8, scikit-learn's trees do not send all rows with NaN where they counted them."""
    return SKLEARN_VERSION < (1, 8) and store.has_nan()


def find_mismatch(
    forest: Forest,
    store: RowStore,
    sampling: Sampling,
    masked: HostArray,
    every_tree: bool = False,
    inexact: bool = False,
) -> str | None:
    """Describe how the rows, in any order, cannot have given the trees' counts.

    The trees may also show `masked` rows of each class. If they are `inexact`, they do not send all
    their own rows where they counted them.
    """
    labels = store.host_labels()
    weights = store.index.weights
    trees = np.arange(forest.n_original) if every_tree else spread_trees(forest, len(labels), 64)
    comparable = sampling.has_counts and not inexact
    n_absent = np.zeros(len(labels), np.int32)
    verdicts: list[bool] = []
    for routed in route(forest, store, trees):
        sums = routed.sums(weights)
        holds = routed.counts > 0
        # A masked row may have had a leaf to itself, and given another to a different class.
        n_unreached = np.count_nonzero(holds & (sums == 0))
        if n_unreached > 2 * masked.sum() + inexact * (holds.sum() // 4 + 2):
            return _explain(routed, sums, n_unreached / holds.sum())
        n_absent += ~holds.ravel()[routed.cells]
        if comparable and len(verdicts) < _TREES_COMPARED:
            verdicts.append(_strays(forest, routed, sums, weights, sampling, masked))
    if 2 * sum(verdicts) > len(verdicts):
        return f"the leaves' counts are not what these rows would give. {_OTHER_WEIGHTS_OR_ROWS}"
    if comparable and (sampling.weights_draw or not sampling.bootstrap):
        unseen = _never_drawn(
            n_absent, len(trees), sampling.for_rows(labels, weights), sampling, masked
        )
        if len(unseen) > masked.sum() // 20:
            return (
                f"too few trees have any sign of {len(unseen):,} of them, first at positions "
                f"{unseen[:5].tolist()}. {_OTHER_WEIGHTS_OR_ROWS}"
            )
    return None


def _never_drawn(
    n_absent: HostArray,
    n_trees: int,
    draws: tuple[HostArray, HostArray],
    sampling: Sampling,
    masked: HostArray,
) -> HostArray:
    """Return the rows whose class is absent from their leaves in more trees than are out-of-bag."""
    rates, draw_weights = draws
    missed = np.exp(-0.9 * rates * (draw_weights > 0)) if sampling.bootstrap else draw_weights == 0
    missed = np.minimum(missed + (0.2 if masked.any() else 0.02), 1)
    rows = np.flatnonzero(n_absent > missed * n_trees)
    return rows[bdtrc(n_absent[rows] - 1, n_trees, missed[rows]) < 1e-5 / len(rates)]


def find_class_mismatch(trees: Sequence[Trees], class_rows: HostArray) -> str | None:
    """For a forest without weights, whose trees together tell the size of each class closely."""
    n_draws = np.sum(
        [tree.as_classes().counts.sum(axis=0, dtype=np.float64) for tree in trees], axis=0
    )
    expected = n_draws.sum() * class_rows / class_rows.sum()
    label = int(np.argmax(np.abs(np.sqrt(n_draws) - np.sqrt(expected))))
    if 2 * abs(np.sqrt(n_draws[label]) - np.sqrt(expected[label])) <= WORST_DEVIATION:
        return None
    return (
        f"the trees drew from about {n_draws[label] / n_draws.sum() * class_rows.sum():,.0f} rows "
        f"of class classes_[{label}], and y has {class_rows[label]:,}"
    )


def _strays(
    forest: Forest,
    routed: _Routed,
    sums: HostArray,
    weights: HostArray | None,
    sampling: Sampling,
    masked: HostArray,
) -> bool:
    """Say whether a tree's counts are too far from those that the rows lead one to expect."""
    per_row = sampling.rates * sampling.draw_weights
    expected = sums * (per_row if masked.any() else _fitted_to(routed.counts, sums))
    if not (sampling.bootstrap or masked.any()):
        return bool((np.abs(routed.counts - expected) > 1e-3 * expected).any())
    variance = expected * sampling.draw_weights
    if weights is not None and not sampling.weights_draw:
        variance *= routed.sums(weights.astype(np.float64) ** 2) / np.maximum(sums, 1e-300)
    tree, slots = forest.read(routed.tree)
    seen, mean, variance = (
        tree.sum_upwards(cells[slots - slots[0]])[:_TOP_NODES]
        for cells in (routed.counts, expected, variance)
    )
    # Masked rows may still be counted, and may have moved some counts to other classes.
    moved = (masked @ per_row) / 4
    unexplained = seen - mean - np.clip(seen - mean, -moved, moved + masked * per_row)
    # Measured in draws, a count is about Poisson, and twice its root has a deviation of 1.
    draws_per_weight = mean / np.maximum(variance, 1e-300)
    roots = [
        np.sqrt(np.maximum(part, 0) * draws_per_weight + 0.375)
        for part in (mean + unexplained, mean)
    ]
    return bool(2 * np.abs(roots[0] - roots[1]).max() > WORST_DEVIATION)


def _explain(routed: _Routed, sums: HostArray, share: float) -> str:
    holds = routed.counts > 0
    lacking = np.flatnonzero(holds.any(axis=0) & ~sums.any(axis=0))
    if len(lacking):
        return f"the trees hold class classes_[{lacking[0]}], and no row has it"
    leaves = holds.any(axis=1)
    n_empty = np.count_nonzero(leaves & ~sums.any(axis=1))
    if not n_empty and share > 0.02:
        return "they reach every leaf, but with other labels; is y in another order than X?"
    if share > 0.02:
        return (
            f"{n_empty:,} of the {leaves.sum():,} leaves of tree {routed.tree} get no row. They "
            "may be other rows or only some of them, or be scaled, encoded or ordered by column "
            "differently than at training"
        )
    which = " of the class that they hold" if holds.shape[1] > 1 else ""
    return (
        f"some leaves of tree {routed.tree} get no row{which}, so some "
        "training rows are missing or were changed"
    )
