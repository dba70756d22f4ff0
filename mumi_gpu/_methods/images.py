"""``"global"``: the paper's Algorithm 1, in which trees grown on flipped labels join the vote."""

import math
from dataclasses import replace

import numpy as np

from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees
from mumi_gpu._methods import guards
from mumi_gpu._methods.local import out_of_bag
from mumi_gpu._model import Changes, Edit, Model, Request
from mumi_gpu._training import growth
from mumi_gpu.kernels.cpu.common import Array

# Enough to catch a wrong set of rows, and too few to identify the right one.
CHECK_BITS = 16


def checksum(digests: Array, start: int = 0) -> int:
    return (start + int((digests >> np.uint64(64 - CHECK_BITS)).sum())) % (1 << CHECK_BITS)


def plan(
    model: Model,
    request: Request,
    soft: bool,
    n_trees: int | str,
    weight: float,
    replacing: bool = False,
) -> Edit:
    """Add image trees for the request; with `replacing`, in place of all earlier ones."""
    forest = model.forest
    if forest.n_classes < 2:
        raise ValueError(
            "method='global' needs a second class to flip labels to; use another method."
        )
    n_kept = forest.n_original if replacing else len(forest.weights)
    voters = replace(forest, bounds=forest.bounds[: n_kept + 1], weights=forest.weights[:n_kept])
    spent = float(voters.weights[forest.n_original :].sum())
    most = math.ceil((forest.n_original - spent) / weight - 1e-9) - 1
    pool = _image_pool(voters, request, soft)
    if isinstance(n_trees, str):
        images = _grow_to_boundary(model, voters, request, pool, soft, weight, most)
    else:
        images = _grow(model, pool, 0, _allowed(n_trees, most, weight, voters))
    n_added = sum(len(part.bounds) - 1 for part in images)

    def apply(journal: Journal) -> Model:
        edited = forest.without_images(journal) if replacing else forest
        for part in images:
            edited = edited.with_images(part, weight, journal)
        n_imaged, check = (0, 0) if replacing else (model.n_imaged, model.image_check)
        n_imaged, check = n_imaged + len(request.digests), checksum(request.digests, check)
        return model._replace(forest=edited, n_imaged=n_imaged, image_check=check)

    return Edit(
        apply, Changes(image_trees_added=n_added, image_trees_removed=len(forest.weights) - n_kept)
    )


def _allowed(n_trees: int, most: int, weight: float, voters: Forest) -> int:
    if n_trees > most:
        total = voters.weights[voters.n_original :].sum() + n_trees * weight
        raise ValueError(
            f"This request would give the image trees at least {total:g} votes against the "
            f"original trees' {voters.n_original}, which would ruin the model. Call compact(X, y) "
            "with the rows that 'global' has forgotten and then these, lower n_image_trees or "
            "image_weight, or use method='auto', which adds no trees."
        )
    return int(n_trees)


def _image_pool(voters: Forest, request: Request, soft: bool) -> growth.TrainingData:
    """Give each row the class that the forest likes best after its own."""
    xp, rows = voters.device.xp, request.rows
    ids = xp.arange(len(rows.labels), dtype=np.int32)
    if voters.n_classes == 2:
        images = 1 - rows.labels
    else:
        shares, _ = voters.tally(rows.keys, soft)
        shares[ids, rows.labels] = -1
        images = shares.argmax(axis=1).astype(np.int32)
    ones = xp.ones(len(ids))
    return growth.TrainingData(rows.single_keys, images, ids, ones, ones)


def _grow(model: Model, pool: growth.TrainingData, first: int, n_trees: int) -> list[Trees]:
    device, n_classes, n_rows = model.forest.device, model.forest.n_classes, len(pool.ids)
    xp, step = device.xp, max(1, growth.samples_per_batch(n_classes) // n_rows)
    # The forest's least gain is scaled to its own rows, and would stop all growth here.
    rule, parts = model.tree_params.rule._replace(min_gain=0.0), []
    for start in range(0, n_trees, step):
        n = min(step, n_trees - start)
        plots = growth.TreeBatch(
            xp.tile(pool.ids, n),
            xp.arange(n + 1) * n_rows,
            growth.tree_seeds(model.next_seed, first + start, n, xp),
            xp.full(n, model.tree_params.max_depth, np.int32),
        )
        parts.append(
            growth.grow(device, pool, plots, n_classes, rule, model.tree_params.sampling.bootstrap)
        )
    return parts


def _grow_to_boundary(
    model: Model,
    voters: Forest,
    request: Request,
    pool: growth.TrainingData,
    soft: bool,
    weight: float,
    most: int,
) -> list[Trees]:
    """Add trees until the rows' mean vote for their own class is what unseen rows would get."""
    if cause := guards.forest_obstacle(model.tree_params.sampling):
        raise guards.CannotForgetError(
            f"n_image_trees='auto' cannot tell what an unseen row would get: {cause}. Set it to a "
            "number, or use method='auto' with retained=(X, y)."
        )
    device, rows = voters.device, request.rows
    leaves = device.find_leaves(voters.original, rows.keys)
    network = out_of_bag.shipped_network()
    drops, leaf_features, _ = out_of_bag.estimate_drops(
        model, leaves, rows.labels, request.weights, soft, network
    )
    target = float((leaf_features[:, int(soft)] - drops).mean())

    def own_vote(forest: Forest) -> float:
        return float(forest.tally(rows.keys, soft)[0][pool.ids, rows.labels].mean())

    # In units of one image tree's vote. Each new tree lowers it by the target less its own vote.
    excess = (own_vote(voters) - target) * voters.weights.sum() / weight
    parts: list[Trees] = []
    n_grown, image_votes = 0, 0.0
    while True:
        # The first guess is low, since trees that missed a row still vote for it now and then.
        step = max(target - image_votes / max(n_grown, 1), 1e-3)
        needed = round((excess - n_grown * target + image_votes) / step)
        if needed <= 0:
            return parts
        _allowed(n_grown + 1, most, weight, voters)
        for part in _grow(model, pool, n_grown, min(-(-3 * needed // 4), most - n_grown)):
            parts.append(part)
            n_grown += len(part.bounds) - 1
            image_votes += own_vote(voters.emptied().with_images(part, 1.0, Journal())) * (
                len(part.bounds) - 1
            )
