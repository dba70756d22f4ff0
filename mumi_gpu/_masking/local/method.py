"""Put each row's image into the leaves that the row shaped."""

from typing import Any

import numpy as np

from mumi_gpu._forest import editing
from mumi_gpu._forest.journal import Journal
from mumi_gpu._masking.local import calibration, out_of_bag
from mumi_gpu._masking.local.out_of_bag import DEFAULTS, Draws, State
from mumi_gpu._model import Model
from mumi_gpu._model.request import CannotForgetError, Changes, Edit, Method, Request
from mumi_gpu.kernels import Array, leaves
from mumi_gpu.kernels.cpu.leaves import PARTS

# Relabelling a leaf that many rows hold up would cost them more than it gains for one. In the hard
# vote only its lead has to move.
REACH_ROWS = {True: 7.0, False: 11.0}
# A leaf may be larger by this many deviations of the row's own weight, times the fall in its vote.
MARGIN = 7.0
# A new label helps the rows of other classes in its leaf. Were it free to help requested ones, a
# large request would end above its targets; were it barred, those that harm them would take it
# below.
PENALTY_ROWS = 1.5


class Local(Method):
    name = "local"

    def new_state(self, n_classes: int) -> State:
        return State(0, np.zeros((n_classes, *DEFAULTS.shape)), np.zeros((n_classes, 4)))

    def primed(self, model: Model, chosen: bool) -> Model:
        """Calibrate the estimate, if the rows are here and no leaf has been relabelled yet."""
        state, params = model.states[self.name], model.tree_params
        if state.n_votes or state.relabelled.any() or model.store is None:
            return model
        if not params.sampling.has_counts or not (chosen or calibration.is_needed(model)):
            return model
        return model.with_state(self.name, calibration.calibrated(model, state))

    def state_after_removal(self, model: Model) -> State:
        state = model.states[self.name]
        return state if state.relabelled.any() else self.new_state(model.forest.n_classes)

    def prepare(self, model: Model, request: Request) -> Model:
        if not model.tree_params.sampling.has_counts:
            raise CannotForgetError(
                "method='local' needs the training counts of the leaves, which this forest lacks, "
                "as every export does. Load the model that save wrote, or adopt the forest with "
                "its rows and use method='auto'."
            )
        return self.primed(model, chosen=True)

    def estimate(
        self, model: Model, labels: Array, found: Array, draws: Draws, soft: bool
    ) -> tuple[Array, Array]:
        """Return the rows' votes now and out-of-bag. `found` are their leaves."""
        state = model.states[self.name]
        targets, pooled = out_of_bag.estimate(model, state, found, labels, draws, soft)
        return pooled[:, int(soft)], targets

    def draws(self, model: Model, request: Request) -> Draws:
        sampling = model.tree_params.sampling
        draws = out_of_bag.draws_of(sampling, request.host_labels, request.weights)
        return Draws(*model.forest.device.to_device(np.array(draws)))

    def plan(self, model: Model, request: Request, settings: Any, journal: Journal) -> Edit:
        """Lower each row's vote to its out-of-bag estimate."""
        forest, params, soft = model.forest, model.tree_params, settings.voting == "soft"
        device, xp, seed = forest.device, forest.device.xp, model.next_seed
        rows, labels = request.on_device(device)
        found, draws = forest.find_leaves(rows.compared), self.draws(model, request)
        copy, places = leaves.copy_leaves(
            device, forest.counts, found, labels, draws.amounts, forest.most_leaves
        )
        votes, targets = self.estimate(model, labels, found, draws, soft)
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
            state = model.states[self.name]
            state = state._replace(relabelled=state.relabelled + sums / PARTS)
            changes = {"leaves_edited": int(n_edited), "leaves_turned": int(n_relabelled)}
            return model.with_state(self.name, state), changes

        return apply
