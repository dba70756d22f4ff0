"""``"local"``: put each row's image into the leaves that the row shaped."""

from dataclasses import replace
from functools import partial

import numpy as np

from .._journal import Journal
from .._model import Changes, Edit, Model, Request
from ..kernels.common import Array
from ..kernels.leaves import CLASS_BITS
from . import boundary, guards

# Turning a leaf that many rows hold up would cost them more than it gains for one.
REACH_ROWS = 8.0
# A turn helps the rows of other classes in its leaf. Were it free to help requested ones, a large
# request would end above its targets; were it barred, the turns that harm them would take it below.
PENALTY_ROWS = 1.5


def plan(
    model: Model,
    request: Request,
    soft: bool,
    guarded: bool,
    network: boundary.Network | None = None,
) -> Edit:
    """Lower each row's vote to the boundary condition. If `guarded`, refuse what cannot work."""
    forest, sampling, labels = model.forest, model.recipe.sampling, request.rows.labels
    device, seed = forest.device, model.next_seed
    if guarded:
        guards.check_forest(sampling)
    leaves = device.find_leaves(forest.original, request.rows.keys)
    copy, places = device.copy_leaves(forest.counts, leaves, labels, forest.most_leaves)
    falls, evidence, context = boundary.estimate_falls(
        model, leaves, labels, request.weights, soft, network or boundary.shipped_network()
    )
    if guarded:
        guards.check_request(model, request, copy, evidence)
    targets = evidence[:, int(soft)] - falls

    rates = np.maximum(sampling.rates, 1e-3)
    row_sizes = device.to_device(sampling.units * rates / -np.expm1(-rates))
    units = device.to_device(sampling.units)
    edited, cleared = device.thin_leaves(
        copy, device.to_device(sampling.rates), units, model.recipe.rule.min_leaf, seed
    )
    claims = device.choose_turns(
        copy._replace(counts=edited),
        targets,
        soft,
        REACH_ROWS * row_sizes,
        PENALTY_ROWS * row_sizes,
        seed,
    )
    turned = device.xp.flatnonzero(claims >= 0)
    _turn(edited, turned, claims[turned], units, soft, device.xp)

    def apply(journal: Journal) -> Model:
        store = partial(device.store_leaves, forest.nodes, forest.counts, places)
        journal.record(partial(store, copy.counts))
        store(edited)
        forest.merge_twins(places[device.xp.flatnonzero(cleared | (claims >= 0))], journal)
        return replace(model, context=context, n_local=model.n_local + len(labels))

    return Edit(
        apply,
        Changes(leaves_edited=int(device.xp.count_nonzero(places >= 0)), leaves_turned=len(turned)),
    )


def _turn(counts: Array, slots: Array, claims: Array, units: Array, soft: bool, xp: Array) -> None:
    """Hand the claimed leaves to their new classes, in whole draws so that they look untouched."""
    mask, cells = (1 << CLASS_BITS) - 1, counts.reshape(-1)
    old, new = (claims >> CLASS_BITS) & mask, claims & mask
    old_cells, new_cells = slots * len(units) + old, slots * len(units) + new
    old_unit, new_unit = units[old], units[new]
    given = xp.maximum(xp.rint(cells[old_cells] / new_unit), 1)
    if soft:
        cells[new_cells] += (given * new_unit).astype(np.float32)
        cells[old_cells] = 0
    else:
        kept = xp.rint(cells[new_cells] / old_unit) * old_unit
        cells[new_cells] = (xp.maximum(given, xp.floor(kept / new_unit + 1.001)) * new_unit).astype(
            np.float32
        )
        cells[old_cells] = kept.astype(np.float32)
