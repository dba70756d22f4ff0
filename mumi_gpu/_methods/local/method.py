"""``"local"``: put each row's image into the leaves that the row shaped."""

from functools import partial

import numpy as np

from mumi_gpu._forest.journal import Journal
from mumi_gpu._methods import guards
from mumi_gpu._methods.local import out_of_bag
from mumi_gpu._model import Changes, Edit, Model, Request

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
    network: out_of_bag.Network | None = None,
) -> Edit:
    """Lower each row's vote to the boundary condition. If `guarded`, refuse what cannot work."""
    forest, sampling, labels = model.forest, model.tree_params.sampling, request.rows.labels
    device, seed = forest.device, model.next_seed
    if guarded:
        guards.check_forest(sampling)
    leaves = device.find_leaves(forest.original, request.rows.keys)
    copy, places = device.copy_leaves(forest.counts, leaves, labels, forest.most_leaves)
    drops, leaf_features, class_means = out_of_bag.estimate_drops(
        model, leaves, labels, request.weights, soft, network or out_of_bag.shipped_network()
    )
    if guarded:
        guards.check_request(model, request, copy, leaf_features)
    targets = leaf_features[:, int(soft)] - drops

    rates = np.maximum(sampling.rates, 1e-3)
    row_sizes = device.to_device(sampling.units * rates / -np.expm1(-rates))
    units = device.to_device(sampling.units)
    edited, cleared = device.decrement_counts(
        copy, device.to_device(sampling.rates), units, model.tree_params.rule.min_leaf, seed
    )
    proposals = device.propose_relabels(
        copy._replace(counts=edited),
        targets,
        soft,
        REACH_ROWS * row_sizes,
        PENALTY_ROWS * row_sizes,
        seed,
    )
    device.relabel_leaves(edited, proposals, units, soft)
    turned = proposals >= 0

    def apply(journal: Journal) -> Model:
        store = partial(device.store_leaves, forest.nodes, forest.counts, places)
        journal.record(partial(store, copy.counts))
        store(edited)
        forest.merge_siblings(places[device.xp.flatnonzero(cleared | turned)], journal)
        return model._replace(class_means=class_means, n_local=model.n_local + len(labels))

    n_edited, n_turned = (int(device.xp.count_nonzero(flags)) for flags in (places >= 0, turned))
    return Edit(apply, Changes(leaves_edited=n_edited, leaves_turned=n_turned))
