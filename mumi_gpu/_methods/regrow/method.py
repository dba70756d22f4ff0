"""``"regrow"``: replace the subtrees around the forgotten rows with ones grown on retained rows."""

import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from mumi_gpu._data.sources import MemberTask, Retained
from mumi_gpu._data.tables import Rows
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees
from mumi_gpu._methods.regrow import subtrees as cells
from mumi_gpu._model import Changes, Edit, Model, Request
from mumi_gpu._training import growth
from mumi_gpu._training.params import TreeParams
from mumi_gpu.kernels import Device
from mumi_gpu.kernels.cpu.common import Array


def plan(
    model: Model, request: Request, retained: Retained, cell_size: int, progress: bool
) -> Edit:
    forest, device, xp = model.forest, model.forest.device, model.forest.device.xp
    leaves = device.find_leaves(forest.original, request.rows.keys).ravel()
    skeleton = cells.skeleton_of(forest, leaves)
    surveys = retained.map_blocks(partial(cells.survey, skeleton.trees, forest.n_classes))
    block_sizes, block_classes, block_digests = zip(*surveys, strict=True)
    weights = _check_retained(model, request, block_digests)
    class_rows = sum(map(device.to_host, block_classes))
    sampling = model.tree_params.sampling.given_rows(
        class_rows + request.class_rows + model.forgotten
    )
    tree_params = model.tree_params._replace(sampling=sampling)

    sizes = xp.stack([device.to_device(block) for block in block_sizes])
    cells.sum_upwards(skeleton, sizes)
    # With max_samples a tree draws only some of a cell's rows, so the cell must be larger.
    rate = np.average(sampling.rates, weights=class_rows) if sampling.bootstrap else 1.0
    least = float(cell_size / np.clip(rate, 1e-6, 1))
    # Rows that lie together pull on splits further up than one row does.
    n_leaving = xp.bincount(xp.searchsorted(skeleton.slots, leaves), minlength=len(skeleton.slots))
    cells.sum_upwards(skeleton, n_leaving[None])
    large = sizes.sum(axis=0) >= least * xp.sqrt(xp.maximum(n_leaving - 1, 1))
    chosen, depths = cells.choose_cells(skeleton, large, xp)
    seeds = growth.tree_seeds(model.next_seed, 0, len(chosen), xp)
    max_depths = (tree_params.max_depth - depths).astype(np.int32)

    parts, budget = [], min(growth.samples_per_batch(forest.n_classes), retained.most_fetched())
    with tqdm(desc="subtrees", total=len(chosen), disable=not progress, leave=False) as bar:
        for first, members, bounds in cells.list_members(
            device, retained, skeleton, chosen, sizes[:, chosen]
        ):
            tasks: list[MemberTask] = []
            for start, stop in cells.groups(device.to_host(bounds), budget):
                batch, span = slice(first + start, first + stop), bounds[start : stop + 1]
                grow = partial(_grow, tree_params, span - span[0], seeds[batch], max_depths[batch])
                tasks.append((members[int(span[0]) : int(span[-1])], grow))
            parts += retained.map_members(tasks, weights)
            bar.update(len(bounds) - 1)
    subtrees = Trees.join([Trees(*map(device.to_device, part)) for part in parts], xp)

    def apply(journal: Journal) -> Model:
        return model._replace(
            forest=forest.with_subtrees(skeleton.slots[chosen], subtrees, journal)
        )

    return Edit(apply, Changes(subtrees_regrown=len(chosen)))


def _check_retained(model: Model, request: Request, block_digests: Sequence[Array]) -> Array | None:
    """Refuse rows that would teach the model something, and return the others' weights."""
    row_index, n_retained = model.row_index, sum(map(len, block_digests))
    if n_retained == 0:
        raise ValueError("retained is empty; a forest needs at least one row.")
    checksum = sum(int(digests.sum()) for digests in (*block_digests, request.digests))
    complete = row_index.is_exactly(n_retained + len(request.digests), checksum)
    if complete and request.weights is None:
        return None
    digests = np.concatenate([model.forest.device.to_host(digests) for digests in block_digests])
    sampling = model.tree_params.sampling
    n_expected = (
        round(sampling.class_rows.sum()) - int(model.forgotten.sum()) - len(request.digests)
    )
    # Without a record of the training rows, only their number can show that a copy is a true twin.
    if not complete and (row_index.knows_rows or n_retained != n_expected):
        strays = row_index.strays(digests, request.digests)
        if len(strays):
            raise ValueError(
                f"retained holds {len(strays)} rows that are forgotten, now or earlier, or were "
                f"never trained on, first at positions {strays[:5].tolist()}. Regrowing would "
                "teach them to the model; remove them from retained."
            )
    if n_retained < 0.9 * n_expected and (row_index.knows_rows or sampling.basis == "known"):
        warnings.warn(
            f"retained has {n_retained:,} of about {n_expected:,} remaining training rows. The "
            "regrown subtrees will not know the others.",
            stacklevel=4,
        )
    return row_index.weights_of(digests)


def _grow(
    tree_params: TreeParams,
    bounds: Array,
    seeds: Array,
    max_depths: Array,
    device: Device,
    members: Array,
    rows: Rows,
    ids: Array,
    weights: Array | None,
) -> Trees:
    sampling = tree_params.sampling
    pool = growth.TrainingData(
        rows.single_keys, rows.labels, ids, *sampling.for_rows(rows.labels, weights, device.xp)
    )
    plots = growth.TreeBatch(*map(device.to_device, (members, bounds, seeds, max_depths)))
    return growth.grow(
        device, pool, plots, len(sampling.rates), tree_params.rule, sampling.bootstrap
    )
