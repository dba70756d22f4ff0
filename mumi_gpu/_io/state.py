"""A model as a header and arrays, free of its device, its past edits and its rows.

Files and pickles both hold this.
"""

from typing import Any

import numpy as np

from mumi_gpu import _masking
from mumi_gpu._data.row_index import MaskedRows, RowIndex
from mumi_gpu._data.row_set import RowSet, hash_pairs
from mumi_gpu._data.weight_check import WeightCheck
from mumi_gpu._engines import KINDS, matching
from mumi_gpu._forest.forest import Forest, check_limits
from mumi_gpu._forest.trees import Trees
from mumi_gpu._io.container import FORMAT_VERSION
from mumi_gpu._io.migrations import migrate
from mumi_gpu._model import Model
from mumi_gpu._model.model import ImageState, LocalState
from mumi_gpu._model.saved import Arrays, Header, as_count, check_array, require
from mumi_gpu._training.params import NO_DEPTH_LIMIT, Sampling, Shares, TreeParams
from mumi_gpu.kernels import Device, HostArray
from mumi_gpu.kernels.core.task import WEIGHT
from mumi_gpu.kernels.grow import SplitRule

_PER_CLASS = ("rates", "draw_weights", "weight_scales", "class_rows")


def flatten(model: Model, with_row_set: bool = True) -> tuple[Header, Arrays]:
    """A file that has the rows themselves needs no set to check them by."""
    with model.forest.device.active():
        trees = Trees.join(model.forest.read_all())
    header, arrays = flatten_around_trees(model, with_row_set)
    return header, trees._replace(counts=trees.counts[trees.left == 0]).arrays() | arrays


def flatten_around_trees(model: Model, with_row_set: bool) -> tuple[Header, Arrays]:
    forest = model.forest
    params = model.tree_params
    index = model.row_index
    sampling = params.sampling._asdict()
    arrays = {name: sampling.pop(name) + 0.0 for name in _PER_CLASS}  # one zero, not two
    if (balanced_for := sampling.pop("balanced_for")) is not None:
        arrays["balanced_for"] = balanced_for
    arrays |= {"tree_weights": forest.weights, "masked": model.masked}
    if isinstance(index, MaskedRows) and len(digests := index.digests):
        arrays["masked_digests"] = digests
    header = params._asdict() | {
        "version": FORMAT_VERSION,
        "seed": model.seed,
        "fingerprint": model.fingerprint,
        "engine": model.engine.name,
        "n_features": forest.n_features,
        "n_original": forest.n_original,
        "row_set": _describe_row_set(model) if with_row_set else None,
        "n_guessed_weights": model.n_guessed_weights,
        "has_lost_ids": model.has_lost_ids,
        "has_unsure_rows": model.has_unsure_rows,
        "rule": params.rule._asdict(),
        "sampling": sampling,
        "shares": params.shares._asdict(),
    }
    header |= model.engine.saved_fields(model)
    for name, state in (("local", _masking.state_of(model)), ("global", model.images)):
        for field, value in state._asdict().items():
            (arrays if isinstance(value, np.ndarray) else header)[f"{name}.{field}"] = value
    return header, {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def _describe_row_set(model: Model) -> Header | None:
    index = model.row_index
    row_set = model.row_set
    if isinstance(index, RowIndex):
        rows = index.in_digest_order()
        row_set = RowSet.of(index, rows)
        if index.ids is not None and model.store is not None and model.engine.allows_rounding:
            marks = matching.rough_marks(model.forest, model.store)
            if marks is not None:
                row_set = row_set._replace(people_hash=hash_pairs(index.ids[rows], marks[rows]))
        if index.weights is not None and (index.weights[rows] != 1).any():
            row_set = model.engine.with_weight_check(row_set, model, rows)
    if row_set is None:
        return None
    check = row_set.weight_check
    return row_set._asdict() | {"weight_check": None if check is None else check._asdict()}


def restore(header: Header, arrays: Arrays, classes: HostArray, device: Device) -> Model:
    """Rebuild a model from any format version, after checking all on which a kernel relies."""
    header, arrays = migrate(header, arrays)
    trees = _checked_trees(header, arrays)
    n_trees = len(trees.offsets) - 1
    require(
        0 < as_count(header["n_original"]) <= n_trees,
        "the number of original trees is out of range",
    )
    check_array(arrays, "tree_weights", np.float64, (n_trees,), least=1e-300)
    with device.active():
        forest = Forest.build(
            trees, arrays["tree_weights"], header["n_original"], header["n_features"], device
        )
    return restore_around(forest, header, arrays, classes)


def restore_around(forest: Forest, header: Header, arrays: Arrays, classes: HostArray) -> Model:
    """Rebuild a model that has this forest, from a header and arrays of today's format."""
    n_classes = forest.n_classes
    require(classes.shape == (n_classes,), "its classes do not match its trees")
    require(header["n_features"] == forest.n_features, "its features do not match its trees")
    check_array(arrays, "masked", np.int64, (n_classes,), least=0)
    params = _checked_params(header, arrays, n_classes)
    index = _checked_row_index(arrays)
    require(
        not (forest.regression and params.rule.entropy), "it is a regressor that splits by entropy"
    )
    require(header["engine"] in KINDS, "it is a kind of forest that this mumi-gpu does not have")
    engine = KINDS[header["engine"]].engine.restore(header, arrays, params)
    require(isinstance(header["fingerprint"], str), "its fingerprint is not text")
    row_set = _checked_row_set(header["row_set"], n_classes)
    require(row_set is None or isinstance(index, MaskedRows), "it has both rows and their hash")
    return Model(
        engine=engine,
        forest=forest,
        tree_params=params,
        classes=classes,
        row_index=index,
        store=None,
        seed=as_count(header["seed"]),
        masked=arrays["masked"],
        n_removed=as_count(header["n_removed"] or 0),
        knows_earlier_removals=header["n_removed"] is not None,
        has_lost_ids=bool(header["has_lost_ids"]),
        has_unsure_rows=bool(header["has_unsure_rows"]),
        fingerprint=header["fingerprint"],
        row_set=row_set,
        n_guessed_weights=as_count(header["n_guessed_weights"]),
        local=_checked_local_state(header, arrays, n_classes),
        images=ImageState(as_count(header["global.n_rows"]), as_count(header["global.checksum"])),
    )


def _checked_params(header: Header, arrays: Arrays, n_classes: int) -> TreeParams:
    for name in _PER_CLASS:
        check_array(arrays, name, np.float64, (n_classes,), least=0)
    kinds = SplitRule.__annotations__
    rule = SplitRule(**{name: kind(header["rule"][name]) for name, kind in kinds.items()})
    sizes = (*rule[:3], as_count(header["max_depth"]))
    require(
        all(0 < size <= NO_DEPTH_LIMIT for size in sizes), "a setting of the trees is out of range"
    )
    require(rule.max_features <= header["n_features"], "it tries more features than it has")
    per_class: dict[str, Any] = {name: arrays[name] for name in _PER_CLASS}
    sampling = Sampling(**per_class, **header["sampling"])
    if "balanced_for" in arrays:
        check_array(arrays, "balanced_for", np.float64, (n_classes,), least=0)
        require(0 < sampling.balanced_level < np.inf, "its classes' level is out of range")
        sampling = sampling._replace(balanced_for=arrays["balanced_for"])
    shares = Shares(**{name: float(share) for name, share in header["shares"].items()})
    require(
        all(0 <= share < np.inf for share in (*shares, rule.min_weight))
        and max(shares.min_samples_split, shares.min_samples_leaf) <= 1,
        "a limit on the trees' growth is out of range",
    )
    return TreeParams(
        rule,
        max_depth=header["max_depth"],
        sampling=sampling,
        binned=bool(header["binned"]),
        n_rows=as_count(header["n_rows"]),
        max_leaves=as_count(header["max_leaves"]),
        shares=shares,
    )


def _checked_row_index(arrays: Arrays) -> RowIndex | MaskedRows:
    if "rows.digests" not in arrays:
        if "masked_digests" not in arrays:
            return MaskedRows()
        masked = arrays["masked_digests"]
        check_array(arrays, "masked_digests", np.uint64, (masked.size,), least=1)
        return MaskedRows(masked)
    digests = arrays["rows.digests"]
    check_array(arrays, "rows.digests", np.uint64, (digests.size,), least=1)
    if "rows.weights" not in arrays:
        return RowIndex(digests.copy())
    check_array(arrays, "rows.weights", np.float32, digests.shape, least=0)
    return RowIndex(digests.copy(), np.abs(arrays["rows.weights"]))  # format 4 can have -0.0


def _checked_row_set(fields: Header | None, n_classes: int) -> RowSet | None:
    if fields is None:
        return None
    row_set = RowSet(**fields)
    hashes = row_set.rows_hash, row_set.ids_hash, row_set.weights_hash, row_set.people_hash
    require(as_count(row_set.n_rows) > 0, "its set of rows is empty")
    require(all(isinstance(each, str | None) for each in hashes), "a hash of its rows is not text")
    if fields["weight_check"] is None:
        return row_set
    check = WeightCheck(**fields["weight_check"])
    require(as_count(check.seed) < 2**62, "the seed of its weights is out of range")
    check_array({"sums": np.array(check.sums)}, "sums", np.float64, (len(check.sums),))
    if check.levels is not None:
        check_array({"levels": np.array(check.levels)}, "levels", np.float64, (n_classes,), least=0)
    return row_set._replace(weight_check=check)


def _checked_local_state(header: Header, arrays: Arrays, n_classes: int) -> LocalState:
    """Format 1 had no calibration."""
    blank = _masking.blank_state(n_classes)
    arrays = {"local.adjustments": blank.adjustments} | arrays
    check_array(arrays, "local.adjustments", np.float64, blank.adjustments.shape)
    check_array(arrays, "local.relabelled", np.float64, blank.relabelled.shape)
    n_votes = as_count(header.get("local.n_votes", 0))
    return LocalState(n_votes, arrays["local.adjustments"], arrays["local.relabelled"])


def _checked_trees(header: Header, arrays: Arrays) -> Trees:
    trees = Trees.from_saved(arrays)
    n_nodes = trees.left.size
    n_classes = trees.counts.shape[-1]
    n_features = as_count(header["n_features"])
    check_limits(n_features, n_classes, n_nodes)
    check_array(arrays, "offsets", np.int64, (trees.offsets.size,), least=0)
    require(
        len(trees.offsets) > 1
        and (trees.offsets[0], trees.offsets[-1]) == (0, n_nodes)
        and np.diff(trees.offsets).min() > 0,
        "the trees' offsets do not match their nodes",
    )
    check_array(arrays, "left", np.int32, (n_nodes,))
    check_array(arrays, "feature", np.int32, (n_nodes,), least=0)
    check_array(arrays, "missing_right", np.bool_, (n_nodes,))
    require(
        trees.threshold.shape == (n_nodes,) and trees.threshold.dtype in (np.float32, np.float64),
        "a threshold is not a number",
    )
    for start, stop in zip(trees.offsets[:-1], trees.offsets[1:], strict=True):
        # In level order the k-th split's children are 2k + 1 and 2k + 2, and come after it.
        splits = np.flatnonzero(trees.left[start:stop])
        left = trees.left[start:stop][splits]
        require(
            np.array_equal(left, np.arange(1, stop - start, 2))
            and (stop - start) % 2
            and (left > splits).all(),
            "a tree has a cycle or a child index out of range",
        )
    is_leaf = trees.left == 0
    check_array(arrays, "counts", trees.task.count_type.type, (int(is_leaf.sum()), n_classes))
    counts = np.zeros((n_nodes, n_classes), trees.counts.dtype)
    counts[is_leaf] = trees.counts
    trees = trees._replace(counts=counts, missing_right=trees.missing_right.view(np.uint8) > 0)
    check_nodes(trees, n_features)
    return trees


def check_nodes(trees: Trees, n_features: int) -> None:
    """Check the values in trees whose links are sound, and whose splits have no counts."""
    require(trees.feature.max(initial=0) < n_features, "a feature index is out of range")
    check_thresholds(trees.threshold)
    counts = trees.counts
    if trees.regression:
        require(
            counts.shape[1] == 2 and np.isfinite(counts).all(), "counts has a value out of range"
        )
        weights = counts[:, WEIGHT]
        require(weights.max(initial=0) < 1e38, "a leaf is too heavy")
    else:
        is_in_range = counts.min(initial=0) >= 0 and counts.max(initial=0) < np.inf
        require(is_in_range, "counts has a value out of range")
        weights = np.einsum("nc->n", counts)  # many times quicker than a sum along short rows
    require(((weights > 0) | (trees.left > 0)).all(), "a leaf is empty")


def check_thresholds(thresholds: HostArray) -> None:
    require(not np.isnan(thresholds).any(), "a threshold is not a number")
