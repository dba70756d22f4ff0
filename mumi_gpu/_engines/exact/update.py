"""Change only the nodes that a fresh fit on the new rows would make differently."""

import numpy as np

from mumi_gpu._data.leaf_index import outermost_places
from mumi_gpu._data.sources import DeviceRows
from mumi_gpu._engines.exact.trainer import Trainer
from mumi_gpu._forest import editing
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.request import Changes, Edit, Request
from mumi_gpu._training import bags
from mumi_gpu._training.regrowth import Regrowth
from mumi_gpu.kernels.exact import Change, Findings, StoredRows, find_stale_nodes, recount_leaves
from mumi_gpu.kernels.records import NO_RECORD

# A request for more than one row in this many costs about as much as a fit.
_REFIT_SHARE = 64
# With fewer draws, a tree may have none, and then takes every row.
_LEAST_DRAWS = 50


def plan_update(model: Model, trainer: Trainer, request: Request, sign: int) -> Edit | None:
    """Plan for rows that arrive, or with a `sign` of -1 leave. None calls for a fit."""
    change = _enter(model, trainer, request, sign)
    if change is None:
        return None
    forest = model.forest
    store = model.rows
    params = model.tree_params
    found = _find_stale(model, trainer, change)
    stale = found.some(found.records == NO_RECORD)
    leaves = found.some(found.records != NO_RECORD)
    job = Regrowth(
        forest,
        store,
        trainer.index,
        params,
        stale.subtrees,
        stale.seeds.astype(np.uint64),
        [part.astype(np.int32) for part in (stale.links, leaves.slots, leaves.records)],
    )
    links, leaf_slots, leaf_records = job.extras
    new = trainer.regrow(job, links) if len(links) else None

    def apply(journal: Journal) -> tuple[Model, Changes]:
        edited = forest
        pool = trainer.records
        if len(leaf_slots):
            if forest.edit_log is not None:
                forest.edit_log.note_subtrees(forest, leaf_slots)
            recount_leaves(
                forest.device,
                forest.task,
                forest.slots,
                leaf_slots,
                leaf_records,
                pool.records,
                journal.record,
            )
        if new is not None:
            edited, (balance,) = editing.replace_subtrees(forest, new, journal, pool.pool.balance)
            pool.settle(balance)
        changes = {"subtrees_regrown": len(links), "leaves_edited": len(leaf_slots)}
        return model._replace(forest=edited), changes

    return apply


def _enter(model: Model, trainer: Trainer, request: Request, sign: int) -> Change | None:
    """Tell the trainer of the rows, unless only a fit can take them in."""
    store = model.rows
    sampling = model.tree_params.sampling
    scale = trainer.scale
    rates, weights = bags.rates_and_weights(sampling, request.host_labels, request.weights)
    old_step = scale.step
    n_before = scale.n_rows
    scale.count(weights, sign)
    n_rows = min(n_before, scale.n_rows)
    if len(rates) * _REFIT_SHARE > n_rows or n_rows * sampling.rates[0] < _LEAST_DRAWS:
        return None
    if scale.step != old_step:
        everyone = np.append(bags.rates_of_store(store, sampling)[1], weights)
        if not np.array_equal(bags.rounded(everyone, old_step), bags.rounded(everyone, scale.step)):
            return None
    device = store.device
    keys = store.index.row_keys(request.numbers)
    bag = bags.PoissonBags(device.host, keys, rates, sampling.bootstrap)
    change = Change(
        *device.upload(
            request.rows.single,
            request.host_labels,
            bags.rounded(weights, scale.step),
            keys,
            np.empty(0) if request.targets is None else request.targets,
            sign * bag.independent_draws(trainer.draw_seeds),
        )
    )
    if sign < 0:
        return change
    numbers = device.to_device(request.numbers)
    trainer.row_keys[numbers] = change.keys
    fits = trainer.index.insert(
        model.forest, change.X_encoded, numbers, change.draws, change.draw_weights
    )
    return change if fits else None


def _find_stale(model: Model, trainer: Trainer, change: Change) -> Findings:
    """Return each node at which a row's walk has ended, once."""
    forest = model.forest
    store = model.rows
    params = model.tree_params
    index = trainer.index
    assert isinstance(store.source, DeviceRows)
    targets = forest.device.xp.empty(0) if store.targets is None else store.targets
    rows = StoredRows(
        store.source.rows.single, store.labels, index.draw_weights, trainer.row_keys, targets
    )
    found = find_stale_nodes(
        forest.device,
        forest.task,
        forest.slots,
        forest.original,
        index.device_offsets,
        index.entries,
        rows,
        change,
        trainer.device_root_seeds,
        params.max_depth,
        params.rule,
        trainer.records.records,
        trainer.records.pool,
    )
    found = found.some(found.slots >= 0)
    return found if len(change.labels) == 1 else found.some(outermost_places(found.subtrees))
