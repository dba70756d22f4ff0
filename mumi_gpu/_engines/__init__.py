"""The kinds of forest. `_model.engine.Engine` says what one is, and each has a package here."""

from collections.abc import Callable
from typing import NamedTuple

from mumi_gpu._engines.exact import fitting as exact_fitting
from mumi_gpu._engines.exact.engine import ExactEngine
from mumi_gpu._engines.regrow import fitting as regrow_fitting
from mumi_gpu._engines.regrow import rebuilding
from mumi_gpu._engines.regrow.engine import RegrowEngine
from mumi_gpu._engines.training import FitJob, Fitted
from mumi_gpu._forest.journal import Journal
from mumi_gpu._model import Model
from mumi_gpu._model.engine import Engine
from mumi_gpu._model.request import CannotForgetError, RequestSettings


class Kind(NamedTuple):
    """An engine, and the two ways in which a model gets a new one."""

    engine: type[Engine]
    fit: Callable[[FitJob], Fitted]
    fit_again: Callable[[Model, FitJob, RequestSettings], Model]


KINDS = {
    ExactEngine.name: Kind(ExactEngine, exact_fitting.fit, exact_fitting.fit_again),
    RegrowEngine.name: Kind(RegrowEngine, regrow_fitting.fit, rebuilding.rebuilt),
}


def fit(method: str, job: FitJob) -> Fitted:
    """Train the kind that the ``method`` setting names, or else the default kind."""
    return KINDS.get(method, KINDS[RegrowEngine.name]).fit(job)


def fit_again(model: Model, job: FitJob, settings: RequestSettings) -> Model:
    """Return a model of the same kind and seed, with every tree grown on other rows."""
    return KINDS[model.engine.name].fit_again(model, job, settings)


def under_method(model: Model, method: str, journal: Journal) -> Model:
    """Return the model as this ``method`` setting edits it. Only its own keeps a forest exact."""
    if method == ExactEngine.name and model.engine.name != method:
        raise CannotForgetError(
            "This forest cannot be exact: it was adopted, fitted with another method, or changed "
            "by one since. Only fit with method='exact' gives one; method='regrow' removes rows "
            "from any forest."
        )
    if method in ("auto", model.engine.name) or isinstance(model.engine, RegrowEngine):
        return model
    journal.record(model.engine.drop_caches)  # the new engine's index will overwrite parts of them
    return RegrowEngine.take_over(model)
