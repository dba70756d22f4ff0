"""The unlearning methods, written once for both devices. `base.Method` says what one is."""

from typing import Any

from mumi_gpu._methods.base import Method
from mumi_gpu._methods.images import Images
from mumi_gpu._methods.local.method import Local
from mumi_gpu._methods.regrow.method import Regrow
from mumi_gpu._model import Model

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        Regrow(),
        Local(),
        Images(),
    )
}
DEFAULT_METHOD = Regrow.name


def new_states(n_classes: int) -> dict[str, Any]:
    return {name: method.new_state(n_classes) for name, method in METHODS.items()}


def saved_states(model: Model) -> dict[str, Any]:
    return {name: method.saved_state(model) for name, method in METHODS.items()}
