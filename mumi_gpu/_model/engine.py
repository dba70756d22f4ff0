"""All that differs between kinds of forest. `_engines` has the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, Self

from mumi_gpu._data.leaf_index import LeafIndex
from mumi_gpu._data.row_set import RowSet
from mumi_gpu._data.store import RowStore
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model.model import Model
from mumi_gpu._model.request import Edit, Request, RequestSettings
from mumi_gpu._model.saved import Arrays, Header
from mumi_gpu._training.params import TreeParams
from mumi_gpu.kernels import DeviceArray, HostArray


class Engine(ABC):
    """A kind of forest. Each model has its own instance, which holds that model's caches.

    A cache is built from the trees and the rows, and only saves time. So a request that fails may
    drop it instead of restoring it.
    """

    name: ClassVar[str]  # the ``method`` setting that chooses it
    guarantee: ClassVar[str]  # as the receipt names it
    # A request by value is refused if equal rows differ in one of these columns of the row index.
    telling_columns: ClassVar[tuple[str, ...]]
    # How far a sample weight may be, as a share, from the one that the model holds for its row.
    weight_tolerance: ClassVar[float]
    # Whether its trees still hold for rows that a step has rounded in another way.
    allows_rounding: ClassVar[bool]

    # Caches

    @abstractmethod
    def emptied(self) -> Self:
        """Return this engine without caches."""

    def carried_over(self) -> Self:
        """Return this engine with the caches that still hold when its rows get another store."""
        return self.emptied()

    @abstractmethod
    def drop_caches(self) -> None: ...

    @abstractmethod
    def row_columns(self) -> dict[str, DeviceArray]:
        """Return the cached arrays that have an item for each row, by their `RowColumns` names."""

    # Attaching rows

    @abstractmethod
    def own_weights(self, sample_weight: HostArray | None, labels: HostArray) -> HostArray | None:
        """Return the weights that the model holds for rows with these sample weights."""

    @abstractmethod
    def checked_weights(
        self, model: Model, store: RowStore, given: HostArray | None, known: HostArray | None
    ) -> HostArray | None:
        """Return the own weights for supplied rows, of which the model has `known` ones.

        Raises unless the `given` sample weights, if any, agree with those.
        """

    @abstractmethod
    def attached(self, model: Model, sample_weight: HostArray | None) -> Model:
        """Make a model that has just been given its rows ready for requests."""

    # Requests. A plan is made while predictions go on, so it changes nothing that they read.

    def choose_copies(self, model: Model, request: Request, journal: Journal) -> Request:
        """Say which of some equal rows go, if that matters."""
        return request

    @abstractmethod
    def prepare(self, model: Model, request: Request) -> None:
        """Build the caches that a removal needs, while its rows are still in the store."""

    @abstractmethod
    def plan_removal(
        self, model: Model, request: Request, settings: RequestSettings, journal: Journal
    ) -> Edit:
        """Work out the edit for rows that were just taken out of the store."""

    @abstractmethod
    def plan_learning(
        self, model: Model, request: Request, settings: RequestSettings, journal: Journal
    ) -> Edit:
        """Work out the edit for rows that were just added to the store."""

    @abstractmethod
    def plan_all(self, model: Model, settings: RequestSettings, journal: Journal) -> Edit:
        """Work out an edit that grows every tree again, as when the classes have changed."""

    @abstractmethod
    def widened(
        self,
        model: Model,
        classes: HostArray,
        labels: HostArray,
        sample_weight: HostArray | None,
        settings: RequestSettings,
    ) -> Model:
        """Return the model ready to learn rows whose `labels` are indices of these `classes`.

        It is the same object unless its classes change, and then every tree must be regrown.
        """

    @abstractmethod
    def may_have_lost_classes(self, model: Model) -> bool:
        """Say whether a label that the model does not know may be that of removed rows."""

    # Following the requests that another process has made on the same model

    @property
    def repeats_requests(self) -> bool:
        """Whether it keeps its caches by making them again. Otherwise new subtrees are grafted."""
        return False

    def index_new_rows(self, model: Model, request: Request) -> None:  # noqa: B027
        """Enter rows that were just added to the store in any cache that lists the rows."""

    def index_for_grafts(self) -> LeafIndex | None:
        """Drop the caches that grafts would outdate, but for an index that the caller will sort."""
        return None

    # Evidence

    @abstractmethod
    def fingerprint(self, model: Model, request: object) -> str:
        """Return that of a model which a `request` has just edited, and which has its old one."""

    @abstractmethod
    def index_of_draws(self, model: Model) -> LeafIndex | None:
        """Return an index of the rows that each tree was grown on, if the model knows them."""

    def refit_seed(self, model: Model) -> int | None:
        """Return the ``random_state`` with which a fresh fit gives the model, if any does."""
        return None

    def why_no_refit(self) -> str | None:
        """Say why a fresh fit would not give the model's trees, unless it would."""
        return "Only an exact model can be verified, and this one is not."

    def equals_a_refit(self, model: Model) -> bool:
        return False

    # Saved state

    @classmethod
    @abstractmethod
    def restore(cls, header: Header, arrays: Arrays, params: TreeParams) -> Self:
        """Check what this kind of forest relies on in a saved model, and return its engine."""

    @abstractmethod
    def saved_fields(self, model: Model) -> Header:
        """Return ``n_removed``, which may be None, and any fields of its own for the header."""

    @abstractmethod
    def with_weight_check(self, row_set: RowSet, model: Model, rows: HostArray) -> RowSet:
        """Add to a set of weighted rows what `attach` checks their weights by."""

    @abstractmethod
    def saved_class_weight(
        self, class_weight: dict[Any, float], gone_labels: Collection[Any]
    ) -> dict[Any, float]:
        """Return the setting as a file or pickle may have it, after these classes have gone."""

    def for_file(self, model: Model, params: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
        """Return the model and the estimator's settings as a file is to have them."""
        return model, params
