"""What a method is given, and what it must give back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from mumi_gpu._data.tables import Encoded
from mumi_gpu._data.vectors import Outcomes
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu.kernels import Array, Device


class CannotForgetError(ValueError):
    """The model lacks what it needs to forget or learn these rows. It is unchanged."""


class Request(NamedTuple):
    """Rows to forget or to learn."""

    rows: Encoded  # on the device, or if they are few perhaps on the host
    host_labels: Array  # indices of classes; this and the others are on the host
    digests: Array
    numbers: Array  # in the model's row index; -1 for a row that it cannot forget
    weights: Array | None
    class_rows: Array  # (n_classes,)
    targets: Array | None = None  # for regression

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.host_labels, self.targets)

    def on_device(self, device: Device) -> tuple[Encoded, Array]:
        """Return the rows and the labels on the device."""
        compared, single, labels = device.upload(*self.rows, self.host_labels)
        return Encoded(compared, single), labels


Changes: TypeAlias = dict[str, int]
"""Counts for the receipt, by the names of its fields."""

Edit: TypeAlias = Callable[[Journal], tuple[Model, Changes]]
"""Changes the model while no prediction runs, and records each write in the journal first."""


class NoState(NamedTuple):
    pass


class Method(ABC):
    """A way to forget. Its state is a named tuple of counts and float64 arrays, which is saved."""

    name: str
    guarantee = "masked"  # as the receipt names it

    def new_state(self, n_classes: int) -> Any:
        """Return the state before any request. A saved one must have the same shapes."""
        return NoState()

    def primed(self, model: Model, chosen: bool) -> Model:
        """Return the model with what this method will need when the model's rows are gone.

        `chosen` says whether it is the estimator's method now.
        """
        return model

    def state_after_removal(self, model: Model) -> Any:
        """Return the state without anything that came from rows that were just removed."""
        return model.states[self.name]

    def choose_copies(self, model: Model, request: Request, journal: Journal) -> Request:
        """Say which of some equal rows go, if that matters."""
        return request

    def prepare(self, model: Model, request: Request) -> Model:
        """Build what is derived from the model's rows, while the request's are still among them."""
        return model

    @abstractmethod
    def plan(self, model: Model, request: Request, settings: Any, journal: Journal) -> Edit:
        """Work out the edit while predictions go on, so without changing what they read.

        `settings` has the estimator's parameters as attributes.
        """


class RemovingMethod(Method):
    """One that takes rows out of the trees. It gets the remaining rows in ``model.store``."""

    guarantee = "removed"

    @abstractmethod
    def plan_learning(
        self, model: Model, request: Request, settings: Any, journal: Journal
    ) -> Edit:
        """Like `plan`, for rows that were just added to the store."""

    @abstractmethod
    def plan_all(self, model: Model, settings: Any, journal: Journal) -> Edit:
        """Like `plan`, when the classes have changed and every tree must be grown again."""
