"""The rows of the tree that is being grown, and the working arrays for one of its nodes."""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu.kernels.core.arrays import HostArray
from mumi_gpu.kernels.core.jit import (
    compiled,
    inlined,
    integer,
    unsigned,
)
from mumi_gpu.kernels.cpu.scoring import SplitRule
from mumi_gpu.kernels.cpu.targets import RANGE

_SPARE_PLACES = 16  # after a node's last sample, so that a vector may be read from any sample


class TreeSamples(NamedTuple):
    """One tree's rows, ordered so that each node has a range of them."""

    cells: HostArray  # the keys of all rows, flat
    stride: int  # between a row's features in `cells`
    starts: HostArray  # where each sample's row begins there
    weights: HostArray
    labels: HostArray
    row_keys: HostArray  # the rows' hashes, if the rule has `most_sorted`
    regression: bool
    targets: HostArray  # empty unless for regression, as is the next
    firsts: HostArray  # in the node in hand, each sample's weight in the first class; see `targets`
    offset: int  # the samples of earlier trees
    constant: (
        HostArray  # (n_features, 2): the last range, after `offset`, in which each did not vary
    )


class NodeScratch(NamedTuple):
    """Working arrays for the node in hand, whose classes are renumbered to skip those it lacks."""

    renumbered: HostArray  # each class's new number
    totals: HostArray  # each class's weight, by its new number
    left: (
        HostArray  # each class's weight on the left of a cut, or in the whole node when just opened
    )
    range: HostArray  # of the targets, for regression
    labels: HostArray  # each sample's class, by its new number
    weights: HostArray  # (n_samples, 2), flat; read through `weight_at` and `first_at`
    column: HostArray  # each sample's key for one feature
    ranked: HostArray  # the column in sorted order; see `pack_ranked`
    spare: HostArray  # as large as `ranked`


@compiled
def new_samples(
    cells: HostArray, room: int, n_features: int, rule: SplitRule, regression: bool
) -> TreeSamples:
    return TreeSamples(
        cells=cells,
        stride=1,
        starts=np.empty(room, np.int64),
        weights=np.empty(room, np.float32),
        labels=np.empty(room, np.uint32),
        row_keys=np.empty(room if rule.most_sorted else 0, np.uint64),
        regression=regression,
        targets=np.empty(room * regression),
        firsts=np.empty(room * regression),
        offset=0,
        constant=np.zeros((n_features, 2), np.int64),
    )


@inlined
def laid_out(samples: TreeSamples, cells: HostArray, stride: int, offset: int) -> TreeSamples:
    """Return the samples with these three fields replaced, as Numba has no ``_replace``."""
    return TreeSamples(
        cells,
        stride,
        samples.starts,
        samples.weights,
        samples.labels,
        samples.row_keys,
        samples.regression,
        samples.targets,
        samples.firsts,
        offset,
        samples.constant,
    )


@inlined
def is_known_constant(samples: TreeSamples, feature: int, lo: int, n: int) -> bool:
    """Say whether the feature was found not to vary in some node above these samples."""
    first = samples.offset + lo
    known_first = samples.constant[unsigned(feature), 0]
    known_stop = samples.constant[unsigned(feature), 1]
    return (known_first <= first) & (first + n <= known_stop)


@inlined
def note_constant(samples: TreeSamples, feature: int, lo: int, n: int) -> None:
    samples.constant[unsigned(feature), 0] = samples.offset + lo
    samples.constant[unsigned(feature), 1] = samples.offset + lo + n


@compiled
def new_node_scratch(n_samples: int, n_classes: int) -> NodeScratch:
    room = n_samples + _SPARE_PLACES
    return NodeScratch(
        renumbered=np.empty(n_classes, np.uint32),
        totals=np.empty(n_classes),
        left=np.empty(n_classes),
        range=np.zeros(RANGE),
        labels=np.empty(room, np.uint32),
        weights=np.empty(2 * room),
        column=np.empty(room, np.uint32),
        ranked=np.empty(room, np.uint64),
        spare=np.empty(room, np.uint64),
    )


@inlined
def weight_at(weights: HostArray, sample: int) -> float:
    return weights[unsigned(2) * unsigned(sample)]


@inlined
def first_at(weights: HostArray, sample: int) -> float:
    """Return the part of a sample's weight that is in the first class."""
    return weights[unsigned(2) * unsigned(sample) + unsigned(1)]


@inlined
def pack_ranked(key: int, sample: int) -> int:
    """Put a key in the upper half of a word and its sample in the lower, to be sorted together."""
    return unsigned(key) << unsigned(32) | unsigned(sample)


@inlined
def key_of(ranked: int) -> int:
    return integer(ranked >> unsigned(32))


@inlined
def sample_of(ranked: int) -> Any:
    return np.uint32(ranked)
