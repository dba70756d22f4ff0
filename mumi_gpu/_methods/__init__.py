"""The unlearning methods, written once for both devices. `base.Method` says what one is."""

from typing import Any

from mumi_gpu._engines.exact.engine import Exact
from mumi_gpu._engines.regrow.engine import Regrow
from mumi_gpu._masking.images import Images
from mumi_gpu._masking.local.method import Local
from mumi_gpu._model import Model
from mumi_gpu._model.request import Method, RemovingMethod

REMOVING_METHODS: dict[str, RemovingMethod] = {each.name: each for each in (Exact(), Regrow())}
METHODS: dict[str, Method] = REMOVING_METHODS | {each.name: each for each in (Local(), Images())}


def new_states(n_classes: int) -> dict[str, Any]:
    return {name: method.new_state(n_classes) for name, method in METHODS.items()}


def primed(model: Model, setting: str) -> Model:
    """Return the model as it should be saved, for an estimator with this ``method`` setting."""
    # An exact model's file depends on its rows alone, and a regressor cannot mask.
    if model.tree_params.is_exact or model.forest.regression:
        return model
    with model.forest.device.active():
        for name, method in METHODS.items():
            model = method.primed(model, name == setting)
    return model
