"""What an engine or a masking method is given, and what it must give back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mumi_gpu._data.tables import Encoded
from mumi_gpu._data.vectors import Outcomes
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model.model import Model
from mumi_gpu.kernels import Device, DeviceArray, HostArray


class CannotForgetError(ValueError):
    """The model lacks what it needs to forget or learn these rows. It is unchanged."""


class Request(NamedTuple):
    """Rows to forget or to learn."""

    rows: Encoded  # on the device, or if they are few perhaps on the host
    host_labels: HostArray  # indices of classes; this and the others are on the host
    digests: HostArray
    numbers: HostArray  # in the model's row index; -1 for a row that it cannot forget
    weights: HostArray | None
    class_rows: HostArray  # (n_classes,)
    targets: HostArray | None = None  # for regression

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.host_labels, self.targets)

    def on_device(self, device: Device) -> tuple[Encoded, DeviceArray]:
        """Return the rows and the labels on the device."""
        compared, single, labels = device.upload(*self.rows, self.host_labels)
        return Encoded(compared, single), labels


type Changes = dict[str, int]
"""Counts for the receipt, by the names of its fields."""

type Edit = Callable[[Journal], tuple[Model, Changes]]
"""Changes the model while no prediction runs, and records each write in the journal first."""


class RequestSettings(NamedTuple):
    """The estimator's settings that a request reads. A regressor has the defaults of some."""

    method: str
    cell_size: int
    verbose: int
    voting: str = "soft"
    n_image_trees: int | str = "auto"
    image_weight: float = 1.0
    class_weight: dict[Any, float] | str | None = None

    def as_text(self) -> list[str]:
        """Return those that decide what a request does, beyond its method."""
        own = self.n_image_trees, self.image_weight, self.cell_size, self.voting
        return [str(value) for value in own]
