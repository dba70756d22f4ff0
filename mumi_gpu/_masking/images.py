"""``"global"``: the paper's Algorithm 1, in which trees grown on flipped labels join the vote."""

import math

import numpy as np

from mumi_gpu._data.row_index import MaskedRows
from mumi_gpu._forest import editing
from mumi_gpu._forest.forest import Forest
from mumi_gpu._forest.journal import Journal
from mumi_gpu._forest.trees import Trees
from mumi_gpu._masking.local import out_of_bag
from mumi_gpu._masking.local.calibration import with_calibration
from mumi_gpu._masking.local.method import draws_on_device, votes_and_estimates
from mumi_gpu._model.model import ImageState, Model
from mumi_gpu._model.request import CannotForgetError, Changes, Edit, Request, RequestSettings
from mumi_gpu._training import growth
from mumi_gpu._training.bags import PoissonBags
from mumi_gpu.kernels import Array, HostArray

# Enough to catch a wrong set of rows, and too few to identify the right one.
CHECK_BITS = 16


def plan_images(model: Model, request: Request, settings: RequestSettings) -> Edit:
    """Add image trees for the request's rows."""
    return _plan(model, request, settings, replacing=False)


def plan_compaction(model: Model, request: Request, settings: RequestSettings) -> Edit:
    """Put image trees for the request's rows in the place of all earlier ones."""
    return _plan(model, request, settings, replacing=True)


def _plan(model: Model, request: Request, settings: RequestSettings, replacing: bool) -> Edit:
    forest = model.forest
    weight = float(settings.image_weight)
    if forest.n_classes < 2:
        raise ValueError(
            "method='global' needs a second class to flip labels to; use another method."
        )
    if isinstance(settings.n_image_trees, str):
        model = with_calibration(model)
    voters = forest.first_trees(forest.n_original) if replacing else forest
    grower = _ImageGrower(model, voters, request, settings.voting == "soft", weight)
    if isinstance(settings.n_image_trees, str):
        images = grower.grow_to_out_of_bag_vote()
    else:
        images = grower.grow(0, grower.allowed(settings.n_image_trees))
    earlier = ImageState() if replacing else model.images
    state = ImageState(
        earlier.n_rows + len(request.digests), _checksum(request.digests, earlier.checksum)
    )

    def apply(journal: Journal) -> tuple[Model, Changes]:
        edited = editing.drop_image_trees(forest, journal) if replacing else forest
        for part in images:
            edited = editing.add_trees(edited, part, weight, journal)
        return model._replace(forest=edited, images=state), {
            "image_trees_added": len(edited.weights) - len(voters.weights),
            "image_trees_removed": len(forest.weights) - len(voters.weights),
        }

    return apply


def rows_new_to_images(model: Model, request: Request) -> HostArray:
    """Check that a request has every row behind the image trees, and return its other rows."""
    state = model.images
    # A row with a duplicate left in the training set may be either; the caller's order decides.
    order = np.argsort(request.numbers >= 0, kind="stable")
    earlier = order[: state.n_rows]
    if len(earlier) < state.n_rows or _checksum(request.digests[earlier]) != state.checksum:
        raise ValueError(
            f"compact needs all {state.n_rows:,} rows that method='global' has forgotten, "
            "followed by any new ones. A row left out would be remembered again."
        )
    # A model that has seen its rows keeps no digest of those that it masked before a save.
    lists_masked = isinstance(model.row_index, MaskedRows) and model.row_set is None
    if lists_masked and (request.numbers[earlier] >= 0).any():
        raise ValueError("compact was given rows that this model has not forgotten.")
    return np.sort(order[state.n_rows :])


def _checksum(digests: HostArray, start: int = 0) -> int:
    return (start + int((digests >> np.uint64(64 - CHECK_BITS)).sum())) % (1 << CHECK_BITS)


class _ImageGrower:
    def __init__(
        self, model: Model, voters: Forest, request: Request, soft: bool, weight: float
    ) -> None:
        self.model = model
        self.voters = voters
        self.request = request
        self.soft = soft
        self.weight = weight
        self.spent = float(voters.weights[voters.n_original :].sum())
        self.most = math.ceil((voters.n_original - self.spent) / weight - 1e-9) - 1
        device = voters.device
        n_rows = len(request.digests)
        self.table, self.labels = request.on_device(device)
        self.rows = device.xp.arange(n_rows, dtype=np.int32)
        bootstrap = model.tree_params.sampling.bootstrap
        self.bags = PoissonBags(
            device, np.arange(n_rows, dtype=np.uint64), np.ones(n_rows), bootstrap
        )
        # A row's image has the class that the forest likes best after its own.
        if voters.n_classes == 2:
            self.images = 1 - self.labels
        else:
            shares, _ = voters.tally(self.table.compared, soft)
            shares[self.rows, self.labels] = -1
            self.images = shares.argmax(axis=1).astype(np.int32)

    def allowed(self, n_trees: int) -> int:
        if n_trees > self.most:
            raise ValueError(
                "This request would give the image trees at least "
                f"{self.spent + n_trees * self.weight:g} votes against the original trees' "
                f"{self.voters.n_original}, which would ruin the model. Call compact(X, y) with "
                "the rows that 'global' has forgotten and then these, lower n_image_trees or "
                "image_weight, or use another method, which adds no trees."
            )
        return int(n_trees)

    def grow(self, first: int, n_trees: int) -> list[Trees]:
        device = self.voters.device
        params = self.model.tree_params
        n_rows = len(self.rows)
        step = max(1, growth.samples_per_batch(device, self.voters.n_classes) // n_rows)
        # The forest's least gain and weight are scaled to its own rows, and would stop all growth.
        params = params._replace(rule=params.rule._replace(min_gain=0.0, min_weight=0.0))
        parts = []
        for start in range(0, n_trees, step):
            seeds = growth.tree_seeds(
                self.model.next_seed, first + start, min(step, n_trees - start)
            )
            draws = self.bags.draws(seeds)
            batch = growth.whole_trees(
                device, self.images, draws, seeds, self.voters.n_classes, params
            )
            parts.append(growth.grow(batch, device, self.table, batch.samples.rows).trees)
        return parts

    def grow_to_out_of_bag_vote(self) -> list[Trees]:
        """Add trees until the rows' mean vote for their own class is what unseen rows would get."""
        if cause := out_of_bag.obstacle(self.model.tree_params.sampling):
            raise CannotForgetError(
                f"n_image_trees='auto' cannot tell what an unseen row would get: {cause}. Set it "
                "to a number, or use method='auto' with the remaining rows."
            )
        leaves = self.voters.find_leaves(self.table.compared)
        draws = draws_on_device(self.model, self.request)
        target = self._mean(
            votes_and_estimates(self.model, self.labels, leaves, draws, self.soft)[1]
        )
        # In units of one image tree's vote. Each new tree lowers it by the target less its own
        # vote.
        excess = (self._own_vote(self.voters) - target) * self.voters.weights.sum() / self.weight
        parts: list[Trees] = []
        n_grown = 0
        image_votes = 0.0
        while True:
            # The first guess is low, since trees that missed a row still vote for it now and then.
            step = max(target - image_votes / max(n_grown, 1), 1e-3)
            needed = round((excess - n_grown * target + image_votes) / step)
            if needed <= 0:
                return parts
            self.allowed(n_grown + 1)
            for part in self.grow(n_grown, min(-(-3 * needed // 4), self.most - n_grown)):
                alone = editing.add_trees(self.voters.emptied(), part, 1.0, Journal())
                parts.append(part)
                n_grown += len(alone.weights)
                image_votes += self._own_vote(alone) * len(alone.weights)

    def _own_vote(self, forest: Forest) -> float:
        shares, _ = forest.tally(self.table.compared, self.soft)
        return self._mean(shares[self.rows, self.labels])

    def _mean(self, values: Array) -> float:
        return float(self.voters.device.to_host(values).mean())  # a GPU would sum in another order
