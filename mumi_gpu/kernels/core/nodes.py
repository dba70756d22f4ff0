"""The node format, which in Python only `cpu.tuned.steps` also knows.

A node is two unsigned words, of 32 bits if they suffice and else of 64::

    split   [ key of the threshold ]  [ offset to left child | missing goes right | feature ]
    leaf    [ 1...1 | mixed | class ]  [ 0 ]

A row goes right when its key is above the threshold. A leaf's first word is above every key and its
offset is 0, so a row that has arrived stays where it is. The offset is signed, and starts at bit
`shift`. Siblings fill a *pair* of slots, 2i and 2i + 1, and `parents` has the offset from each pair
to its parent. A root has a pair to itself, and a free pair is all zeros.

`counts` has a row for each slot. A leaf keeps its class counts there, or for regression its weight
and its mean. A split's row is all zeros. `left_sizes` has a cell for each pair: the number of the
leaf index's entries that lie under the left sibling.

The compiled functions take `words`, the nodes as one flat array. `nodes.cuh` mirrors this file.
"""

import numpy as np

from mumi_gpu.kernels.core.arrays import Array, DeviceArray, HostArray
from mumi_gpu.kernels.core.hashing import scramble
from mumi_gpu.kernels.core.intrinsics import signed
from mumi_gpu.kernels.core.jit import compiled, inlined, integer, unsigned
from mumi_gpu.kernels.core.keys import MISSING

FREE, ROOT = range(2)  # no parent lies at these offsets, which point into the pair itself
_CLASS_MASK = 0xFFFF
_MIXED = 1 << 16
_LEAF = -(1 << 17)
_SEEN_SPLITS = 1 << 20


@inlined
def is_split(words: HostArray, slot: int) -> bool:
    return words[unsigned(2 * slot + 1)] != 0


@inlined
def left_child(words: HostArray, shift: int, slot: int) -> int:
    return slot + (signed(words[unsigned(2 * slot + 1)]) >> shift)


@inlined
def parent_of(parents: HostArray, slot: int) -> int:
    return (slot & ~1) + parents[unsigned(slot >> 1)]


@inlined
def feature_of(words: HostArray, shift: int, split: int) -> int:
    return signed(words[unsigned(2 * split + 1)]) & ((1 << (shift - 1)) - 1)


@inlined
def threshold_of(words: HostArray, split: int) -> int:
    return words[unsigned(2 * split)]


@inlined
def next_slot(words: HostArray, shift: int, slot: int, keys: HostArray) -> int:
    """Return the child to which the row with these `keys` goes, or for a leaf its own slot."""
    link = signed(words[unsigned(2 * slot + 1)])
    key = keys[unsigned(link & ((1 << (shift - 1)) - 1))]
    right = integer(key > words[unsigned(2 * slot)])
    right |= (key == MISSING) & (link >> (shift - 1))
    return slot + (link >> shift) + right


@inlined
def vote_of(words: HostArray, leaf: int) -> int:
    return unsigned(words[unsigned(2 * leaf)]) & unsigned(_CLASS_MASK)


@inlined
def is_mixed(words: HostArray, leaf: int) -> bool:
    return signed(words[unsigned(2 * leaf)]) & _MIXED != 0


@inlined
def is_pure_pair(words: HostArray, pair: int) -> bool:
    """Say whether both siblings are leaves that hold the same one class."""
    first = signed(words[unsigned(4 * pair)])
    second = signed(words[unsigned(4 * pair + 2)])
    return (first == second) & (first & ~_CLASS_MASK == _LEAF)


@inlined
def write_leaf(words: HostArray, counts: HostArray, slot: int, source: HostArray, row: int) -> None:
    """Make a leaf with the class counts ``source[row]``, and the vote that they imply."""
    best = counts.dtype.type(0)
    winner = 0
    n_present = 0
    for label in range(counts.shape[1]):
        count = counts[unsigned(slot), unsigned(label)] = source[unsigned(row), unsigned(label)]
        best, winner = (count, label) if count > best else (best, winner)
        n_present += count > 0
    words[unsigned(2 * slot)] = _LEAF | winner | _MIXED * (n_present > 1)
    words[unsigned(2 * slot + 1)] = 0


@inlined
def write_split(
    words: HostArray, shift: int, slot: int, left: int, feature: int, missing_right: bool, key: int
) -> None:
    words[unsigned(2 * slot)] = key
    words[unsigned(2 * slot + 1)] = (
        (left - slot) << shift | integer(missing_right) << (shift - 1) | feature
    )


@inlined
def has_split(
    words: HostArray, shift: int, slot: int, feature: int, missing_right: bool, key: int
) -> bool:
    """Say whether a slot holds just this split, wherever its children are."""
    link = signed(words[unsigned(2 * slot + 1)])
    same_test = link & ((1 << shift) - 1) == integer(missing_right) << (shift - 1) | feature
    return link != 0 and same_test and integer(words[unsigned(2 * slot)]) == key


@compiled
def distinct_splits(nodes: HostArray, shift: int) -> tuple[HostArray, HostArray]:
    """Return the feature and key of each split, unless a small table shows that it was seen."""
    last_seen = np.full(_SEEN_SPLITS, -1, np.int32)
    features = np.empty(len(nodes), np.int32)
    keys = np.empty(len(nodes), nodes.dtype)
    n_found = 0
    for slot in range(len(nodes)):
        key = nodes[slot, 0]
        link = signed(nodes[slot, 1])
        if not link:
            continue
        feature = link & ((1 << (shift - 1)) - 1)
        bucket = scramble(key, feature) % unsigned(_SEEN_SPLITS)
        seen = last_seen[bucket]
        if seen < 0 or keys[seen] != key or features[seen] != feature:
            features[n_found] = feature
            keys[n_found] = key
            last_seen[bucket] = n_found
            n_found += 1
    return features[:n_found], keys[:n_found]


# The rest works on whole arrays, of either device.


def shift_for(n_features: int) -> int:
    return (n_features - 1).bit_length() + 1


def word_type(shift: int, largest_tree: int, double: bool) -> np.dtype:
    """Return the narrowest word that holds the keys, and an offset across the largest tree."""
    return np.dtype(np.uint64 if double or largest_tree > 1 << (31 - shift) else np.uint32)


def widened(nodes: DeviceArray) -> DeviceArray:
    """Return nodes of 32-bit words as nodes of 64-bit ones."""
    wide = nodes.view(np.int32).astype(np.int64).view(np.uint64)
    wide[:, 0][nodes[:, 1] != 0] &= 0xFFFFFFFF
    return wide


def threshold_keys(nodes: Array) -> Array:
    """Return a view through which the thresholds of splits can be read and changed."""
    return nodes[:, 0]


def offsets_to_left(nodes: HostArray, shift: int) -> HostArray:
    """Return the offset from each node to its left child, which is 0 in a leaf."""
    return nodes.view(f"i{nodes.itemsize}")[:, 1] >> shift


def unpack(nodes: HostArray, shift: int) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """Return the offsets to left children (0 in a leaf), features, sides for NaN and thresholds."""
    links = nodes.view(f"i{nodes.itemsize}")[:, 1]
    flag = 1 << (shift - 1)
    return (
        offsets_to_left(nodes, shift),
        links & (flag - 1),
        links & flag != 0,
        threshold_keys(nodes),
    )
