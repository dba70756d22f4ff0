"""What a method is given, and what it must give back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from mumi_gpu._data.tables import Encoded
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu.kernels import Array


class CannotForgetError(ValueError):
    """The model lacks what it needs to forget these rows. It is unchanged."""


class Request(NamedTuple):
    """Rows to forget."""

    rows: Encoded
    labels: Array  # indices of classes, on the device
    host_labels: Array  # and on the host, as are the others
    digests: Array
    numbers: Array  # in the model's row index; -1 for a row that it cannot forget
    weights: Array | None
    class_rows: Array  # (n_classes,)


Changes: TypeAlias = dict[str, int]
"""Counts for the receipt, by the names of its fields."""

Edit: TypeAlias = Callable[[Journal], tuple[Model, Changes]]
"""Changes the model while no prediction runs, and records each write in the journal first."""


def emptied_classes(model: Model, request: Request) -> Array:
    """Say which classes had rows, and have none once the request's are out of the model's store."""
    assert model.store is not None
    return (model.store.class_rows == 0) & (request.class_rows + model.masked > 0)


class NoState(NamedTuple):
    pass


class Method(ABC):
    """A way to forget. Its state is a named tuple of counts and float64 arrays, which is saved."""

    name: str
    # Whether it takes rows out of the trees. It then gets the remaining rows in `model.store`, and
    # must regrow every tree when a class is emptied.
    removes: bool

    def new_state(self, n_classes: int) -> Any:
        """Return the state before any request. A saved one must have the same shapes."""
        return NoState()

    def saved_state(self, model: Model) -> Any:
        """Return the state, with all that it will need when the model's rows are gone."""
        return model.states[self.name]

    def state_after_removal(self, model: Model) -> Any:
        """Return the state without anything that came from rows that were just removed."""
        return model.states[self.name]

    def prepare(self, model: Model, request: Request) -> Model:
        """Build what is derived from the model's rows, while the request's are still among them."""
        return model

    @abstractmethod
    def plan(self, model: Model, request: Request, settings: Any, journal: Journal) -> Edit:
        """Work out the edit while predictions go on, so without changing what they read.

        `settings` has the estimator's parameters as attributes.
        """
