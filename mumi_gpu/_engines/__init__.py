"""The kinds of forest. `_model.engine.Engine` says what one is, and each has a package here."""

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

ENGINES: dict[str, type[Engine]] = {each.name: each for each in (ExactEngine, RegrowEngine)}


def fit(method: str, job: FitJob) -> Fitted:
    """Train the kind of forest that the ``method`` setting asks for."""
    return exact_fitting.fit(job) if method == ExactEngine.name else regrow_fitting.fit(job)


def fit_again(model: Model, job: FitJob, settings: RequestSettings) -> Model:
    """Return a model of the same kind and seed, with every tree grown on other rows."""
    if isinstance(model.engine, ExactEngine):
        return exact_fitting.fit(job._replace(random_state=model.seed)).model
    return rebuilding.rebuilt(model, job, settings)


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
