"""Put each row's image into the leaves that the row shaped."""

import numpy as np

from mumi_gpu._forest import editing
from mumi_gpu._forest.journal import Journal
from mumi_gpu._masking.local import out_of_bag
from mumi_gpu._masking.local.out_of_bag import Draws, state_of
from mumi_gpu._model import Model
from mumi_gpu._model.request import CannotForgetError, Changes, Edit, Request, RequestSettings
from mumi_gpu.kernels import DeviceArray, leaves
from mumi_gpu.kernels.leaves import PARTS

# Relabelling a leaf that many rows hold up would cost them more than it gains for one. In the hard
# vote only its lead has to move.
REACH_ROWS = {True: 7.0, False: 11.0}
# A leaf may be larger by this many deviations of the row's own weight, times the fall in its vote.
MARGIN = 7.0
# A new label helps the rows of other classes in its leaf. Were it free to help requested ones, a
# large request would end above its targets; were it barred, those that harm them would take it
# below.
PENALTY_ROWS = 1.5


def check_counts(model: Model) -> None:
    if not model.tree_params.sampling.has_counts:
        raise CannotForgetError(
            "method='local' needs the training counts of the leaves, which this forest lacks, "
            "as every export does. Load the model that save wrote, or adopt the forest with "
            "its rows and use method='auto'."
        )


def votes_and_estimates(
    model: Model, labels: DeviceArray, found: DeviceArray, draws: Draws, soft: bool
) -> tuple[DeviceArray, DeviceArray]:
    """Return the rows' votes now and out-of-bag. `found` are their leaves."""
    estimates, pooled = out_of_bag.estimate(model, state_of(model), found, labels, draws, soft)
    return pooled[:, int(soft)], estimates


def draws_on_device(model: Model, request: Request) -> Draws:
    draws = out_of_bag.draws_of(model.tree_params.sampling, request.host_labels, request.weights)
    return Draws(*model.forest.device.to_device(np.array(draws)))


def plan_local(model: Model, request: Request, settings: RequestSettings) -> Edit:
    """Lower each row's vote to its out-of-bag estimate."""
    forest = model.forest
    params = model.tree_params
    device = forest.device
    xp = device.xp
    soft = settings.voting == "soft"
    seed = model.next_seed
    rows, labels = request.on_device(device)
    found = forest.find_leaves(rows.compared)
    draws = draws_on_device(model, request)
    copy, places = leaves.copy_leaves(
        device, forest.counts, found, labels, draws.amounts, forest.most_leaves
    )
    votes, targets = votes_and_estimates(model, labels, found, draws, soft)
    usual = out_of_bag.draws_of(params.sampling, np.arange(forest.n_classes), None)
    drawn = usual.amounts > 0
    by_class = (
        params.sampling.draw_weights,
        REACH_ROWS[soft] * usual.sizes,
        np.full(
            forest.n_classes, PENALTY_ROWS * np.mean(usual.sizes[drawn] / usual.amounts[drawn])
        ),
    )
    draw_weights, reaches, penalties = device.to_device(np.array(by_class))
    edited, cleared = leaves.decrement_counts(
        device, copy, draw_weights, params.rule.min_leaf, seed
    )
    limits = MARGIN * draws.spreads * (votes - targets), reaches, penalties
    proposals = leaves.propose_relabels(
        device, copy._replace(counts=edited), targets, soft, *limits, seed
    )
    effects = leaves.relabel_leaves(device, edited, proposals, draw_weights, reaches, soft)
    relabelled = proposals >= 0
    mergeable = xp.where(cleared | relabelled, places, np.int32(-1)).reshape(len(found), -1)
    tallies = [xp.asarray(xp.count_nonzero(flags)) for flags in (places >= 0, relabelled)]

    def apply(journal: Journal) -> tuple[Model, Changes]:
        editing.replace_leaves(forest, places, copy.counts, edited, journal)
        n_edited, n_relabelled, sums = editing.merge_siblings(
            forest, mergeable, journal, *tallies, effects
        )
        state = state_of(model)
        state = state._replace(relabelled=state.relabelled + sums / PARTS)
        changes = {"leaves_edited": int(n_edited), "leaves_turned": int(n_relabelled)}
        return model._replace(local=state), changes

    return apply
