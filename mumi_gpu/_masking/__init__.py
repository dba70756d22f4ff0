"""``"local"`` and ``"global"``, which hide rows without the other rows, and do not remove them.

They are finished. The rest of the package knows them only through the names in this module.
"""

from mumi_gpu._masking.images import plan_compaction, plan_images, rows_new_to_images
from mumi_gpu._masking.local.calibration import with_calibration
from mumi_gpu._masking.local.method import check_counts, plan_local
from mumi_gpu._masking.local.out_of_bag import blank_state, state_of
from mumi_gpu._model import Model
from mumi_gpu._model.request import Edit, Request, RequestSettings

__all__ = [
    "GUARANTEE",
    "METHODS",
    "after_removal",
    "blank_state",
    "plan",
    "plan_compaction",
    "prepared",
    "ready_to_lose_rows",
    "rows_new_to_images",
    "state_of",
]

METHODS = ("local", "global")
GUARANTEE = "masked"


def ready_to_lose_rows(model: Model, method: str) -> Model:
    """Return the model with the calibration that this ``method`` will need, if it masks."""
    if method not in METHODS or model.forest.regression:
        return model
    with model.forest.device.active():
        return with_calibration(model)


def prepared(model: Model, settings: RequestSettings) -> Model:
    """Return the model ready for a request, while the request's rows are still among its rows."""
    if settings.method != "local":
        return model
    check_counts(model)
    return with_calibration(model)


def plan(model: Model, request: Request, settings: RequestSettings) -> Edit:
    if settings.method == "local":
        return plan_local(model, request, settings)
    return plan_images(model, request, settings)


def after_removal(model: Model) -> Model:
    """Drop a calibration, which came from the removed rows too, unless leaves depend on it."""
    if model.local is None or model.local.relabelled.any():
        return model
    return model._replace(local=None)
