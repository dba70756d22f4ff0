"""Put each row's image into the leaves that the row shaped."""

from typing import Any

import numpy as np

from mumi_gpu._forest import editing
from mumi_gpu._forest.journal import Journal
from mumi_gpu._methods.base import Changes, Edit, Method, Request
from mumi_gpu._methods.local import out_of_bag
from mumi_gpu._methods.local.out_of_bag import State
from mumi_gpu._model import Model
from mumi_gpu.kernels import Array, leaves

# Relabelling a leaf that many rows hold up would cost them more than it gains for one.
REACH_ROWS = 8.0
# A new label helps the rows of other classes in its leaf. Were it free to help requested ones, a
# large request would end above its targets; were it barred, those that harm them would take it
# below.
PENALTY_ROWS = 1.5
_SAMPLE_ROWS = 8192


class Local(Method):
    name = "local"

    def __init__(self, network: out_of_bag.NetworkLoader = out_of_bag.shipped_network) -> None:
        self.network = network

    def new_state(self, n_classes: int) -> State:
        return State(0, out_of_bag.blank_class_means(n_classes))

    def saved_state(self, model: Model) -> State:
        """Start the class means from some of the model's rows, if it has them here."""
        state, store = model.states[self.name], model.store
        if state.class_means.any() or store is None or store.source.is_remote:
            return state
        if out_of_bag.obstacle(model.tree_params.sampling):
            return state
        # About as many of each class as its means stand for, picked by digest so that order is no
        # matter.
        most = min(_SAMPLE_ROWS, (32 << 20) // model.forest.n_features) // model.forest.n_classes
        chances = min(out_of_bag.RECENT_ROWS, max(1, most)) / np.maximum(store.class_rows, 1)
        labels, index = store.host_labels(), store.index
        chosen = np.flatnonzero(
            index.digests < np.uint64(min(int(chances.max() * 2**64), 2**64 - 1))
        )
        chosen = chosen[index.digests[chosen] * 2.0**-64 < np.append(chances, 0)[labels[chosen]]]
        if not len(chosen):
            return state
        rows, _ = store.take(chosen)
        weights = None if index.weights is None else index.weights[chosen]
        found = model.forest.find_leaves(rows.compared)
        estimate = out_of_bag.estimate(
            model, state, found, labels[chosen], weights, False, self.network
        )
        return state._replace(class_means=estimate.class_means)

    def state_after_removal(self, model: Model) -> State:
        state = model.states[self.name]
        return state if state.n_rows else self.new_state(model.forest.n_classes)

    def prepare(self, model: Model, request: Request) -> Model:
        return model.with_state(self.name, self.saved_state(model))

    def estimate(
        self, model: Model, request: Request, found: Array, soft: bool
    ) -> out_of_bag.Estimate:
        """Return the votes that out-of-bag trees would give the rows, whose leaves are `found`."""
        rows = found, request.host_labels, request.weights
        return out_of_bag.estimate(model, model.states[self.name], *rows, soft, self.network)

    def plan(self, model: Model, request: Request, settings: Any, journal: Journal) -> Edit:
        """Lower each row's vote to its out-of-bag estimate."""
        forest, sampling, soft = model.forest, model.tree_params.sampling, settings.voting == "soft"
        device, xp, seed = forest.device, forest.device.xp, model.next_seed
        found = forest.find_leaves(request.rows.compared)
        copy, places = leaves.copy_leaves(
            device, forest.counts, found, request.labels, forest.most_leaves
        )
        estimate = self.estimate(model, request, found, soft)

        rates = np.maximum(sampling.rates, 1e-3)
        row_sizes = sampling.draw_weights * rates / -np.expm1(-rates)
        by_class = (
            sampling.rates,
            sampling.draw_weights,
            REACH_ROWS * row_sizes,
            PENALTY_ROWS * row_sizes,
        )
        rates, draw_weights, reaches, penalties = device.to_device(np.array(by_class))
        min_leaf = model.tree_params.rule.min_leaf
        edited, cleared = leaves.decrement_counts(device, copy, rates, draw_weights, min_leaf, seed)
        proposals = leaves.propose_relabels(
            device, copy._replace(counts=edited), estimate.votes, soft, reaches, penalties, seed
        )
        leaves.relabel_leaves(device, edited, proposals, draw_weights, soft)
        relabelled = proposals >= 0
        mergeable = xp.where(cleared | relabelled, places, np.int32(-1)).reshape(len(found), -1)
        tallies = [xp.asarray(xp.count_nonzero(flags)) for flags in (places >= 0, relabelled)]
        state = State(model.states[self.name].n_rows + len(request.digests), estimate.class_means)

        def apply(journal: Journal) -> tuple[Model, Changes]:
            editing.replace_leaves(forest, places, copy.counts, edited, journal)
            n_edited, n_relabelled = editing.merge_siblings(forest, mergeable, journal, *tallies)
            changes = {"leaves_edited": int(n_edited), "leaves_turned": int(n_relabelled)}
            return model.with_state(self.name, state), changes

        return apply
