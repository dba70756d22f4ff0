"""One forest's part of the file: its header, its pieces of trees and its blocks of rows."""

from typing import Any, NamedTuple

import numpy as np

from mumi_gpu._data.replay import Replay
from mumi_gpu._durable import listing, row_blocks
from mumi_gpu._durable.blobs import Kind, Shelf
from mumi_gpu._durable.database import Database
from mumi_gpu._durable.draws import checked_replay, describe_replay
from mumi_gpu._durable.edits import Edits
from mumi_gpu._durable.listing import NodeType
from mumi_gpu._durable.pieces import Pieces
from mumi_gpu._durable.row_blocks import Block, RowLayout
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._forest import paths
from mumi_gpu._forest.forest import Forest, check_limits
from mumi_gpu._forest.paths import NodePath
from mumi_gpu._forest.trees import Trees
from mumi_gpu._io import container, state, storage
from mumi_gpu._model import Model
from mumi_gpu._model.saved import Arrays, Header, as_count, require
from mumi_gpu.kernels import Device, HostArray, Task
from mumi_gpu.kernels.core.keys import decode

_NODES_PER_BATCH = 1 << 20


class Description(NamedTuple):
    """All but the trees and the rows. It is written anew by each request."""

    header: Header
    arrays: Arrays

    @property
    def node_type(self) -> NodeType:
        header = self.header
        return NodeType(Task(header["task"]), as_count(header["n_counts"]), bool(header["double"]))

    @property
    def row_layout(self) -> RowLayout:
        return RowLayout(**self.header["rows"]).checked()

    @property
    def replay(self) -> Replay | None:
        header = self.header
        return checked_replay(header["replay"], header["n_original"], self.row_layout.n_numbers)

    def saved_around(self, forest: Forest) -> storage.Saved:
        """Return the model that has this forest, without rows."""
        classes = storage.classes_in(self.header)
        model = state.restore_around(forest, self.header, self.arrays, classes)
        return storage.saved_from(self.header, model)


class NewNodes(NamedTuple):
    """Subtrees and thresholds that are to replace those of a forest."""

    subtrees: list[NodePath]
    trees: Trees
    keys: HostArray
    splits: list[NodePath]
    split_keys: HostArray


class News(NamedTuple):
    """What other requests have changed in one forest."""

    description: Description
    nodes: NewNodes | None
    blocks: list[Block]


class ForestFile:
    def __init__(self, database: Database, number: int) -> None:
        self._header = Shelf(database, Kind.HEADER, number)
        self._rows = Shelf(database, Kind.ROWS, number)
        self._pieces = Shelf(database, Kind.PIECES, number)

    def write(self, estimator: FittedForest) -> RowLayout:
        """Write a whole forest, of which the file has nothing."""
        model = estimator._model
        forest = model.forest
        model.rows.check_unchanged()
        layout = RowLayout.of(model.rows)
        self._describe(estimator, layout, describe_replay(model.rows, first_unchecked=0))
        row_blocks.write_blocks(self._rows, layout, model.rows, layout.blocks)
        pieces = self._pieces_of(forest)
        step = max(_NODES_PER_BATCH // (2 * forest.most_leaves), 1)
        for first in range(0, forest.n_original, step):
            listings, _ = listing.list_subtrees(forest, forest.offsets[:-1][first : first + step])
            for tree, nodes in enumerate(listings, first):
                pieces.write_tree(tree, nodes)
        return layout

    def write_edits(self, estimator: FittedForest, layout: RowLayout, edits: Edits) -> None:
        """Also fill in the `starts` of the edits."""
        model = estimator._model
        forest = model.forest
        self._describe(estimator, layout, describe_replay(model.rows, layout.n_numbers))
        row_blocks.write_blocks(self._rows, layout, model.rows, edits.blocks)
        pieces = self._pieces_of(forest)
        changed = edits.subtrees + edits.splits
        if not changed:
            return
        tops, splits = np.split(paths.follow(forest, changed).slots, [len(edits.subtrees)])
        listings, _ = listing.list_subtrees(forest, tops)
        for path, nodes in zip(edits.subtrees, listings, strict=True):
            edits.starts[path] = pieces.replace_subtree(path, nodes)
        for path, key in zip(edits.splits, listing.keys_at(forest, splits).tolist(), strict=True):
            edits.starts[path] = pieces.replace_threshold(path, key)

    def read_description(self) -> Description:
        header, arrays = self._header.read_arrays()
        container.check_version(header)
        return Description(header, arrays)

    def read_forest(self, description: Description, device: Device) -> Forest:
        n_trees = as_count(description.header["n_original"])
        n_features = as_count(description.header["n_features"])
        node_type = description.node_type
        check_limits(n_features, node_type.n_counts)
        require(n_trees and node_type.n_counts, "it has no trees or no classes")
        listings = Pieces(self._pieces, n_trees, node_type).read_trees()
        trees, _ = listing.as_trees(listings, node_type)
        del listings
        state.check_nodes(trees, n_features)
        return Forest.build(trees, np.ones(n_trees), n_trees, n_features, device)

    def with_rows(self, model: Model, description: Description) -> Model:
        store = row_blocks.read_store(self._rows, description.row_layout, model.forest)
        store.replay = description.replay
        return model._replace(store=store, row_index=store.index)

    def read_news(self, model: Model, edits: Edits) -> News:
        """Read what has changed since the `model` was read, as the file has it now."""
        forest = model.forest
        description = self.read_description()
        blocks = []
        if model.store is not None:
            layout = description.row_layout
            blocks = [row_blocks.read_block(self._rows, layout, forest, n) for n in edits.blocks]
        has_new_nodes = (edits.subtrees or edits.splits) and not model.engine.repeats_requests
        return News(description, self._read_nodes(forest, edits) if has_new_nodes else None, blocks)

    def _read_nodes(self, forest: Forest, edits: Edits) -> NewNodes:
        pieces = self._pieces_of(forest)
        node_type = NodeType.of(forest)
        listings = [pieces.read_subtree(path, edits.starts[path]) for path in edits.subtrees]
        trees, keys = listing.as_trees(listings, node_type)
        state.check_nodes(trees, forest.n_features)
        split_keys: HostArray = np.array(
            [pieces.read_key(path, edits.starts[path]) for path in edits.splits], node_type.key_type
        )
        state.check_thresholds(decode(split_keys))
        return NewNodes(edits.subtrees, trees, keys, edits.splits, split_keys)

    def _pieces_of(self, forest: Forest) -> Pieces:
        return Pieces(self._pieces, forest.n_original, NodeType.of(forest))

    def _describe(self, estimator: FittedForest, layout: RowLayout, replay: Header | None) -> None:
        model = estimator._model
        node_type = NodeType.of(model.forest)
        header, arrays = state.flatten_around_trees(model, with_row_set=False)
        own: dict[str, Any] = {
            "task": node_type.task.value,
            "n_counts": node_type.n_counts,
            "double": node_type.double,
            "rows": layout._asdict(),
            "replay": replay,
        }
        self._header.write_arrays(header | storage.describe(estimator._saved(model)) | own, arrays)
