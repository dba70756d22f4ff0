"""Apply a method's edit, and strike the request's rows off the model's index of rows."""

from mumi_gpu._forest.journal import Journal
from mumi_gpu._methods import METHODS
from mumi_gpu._model import Model
from mumi_gpu._model.request import Changes, Edit, Request


def edited(old: Model, edit: Edit, journal: Journal) -> tuple[Model, Changes]:
    journal.record(old.forest.drop_numbers)
    model, changes = edit(journal)
    model.forest.drop_numbers()
    if model.classes is not old.classes:
        changes["image_trees_removed"] = len(old.forest.weights) - old.forest.n_original
        model = model._replace(n_guessed_weights=old.n_guessed_weights)
    return model, changes


def masked(old: Model, edit: Edit, request: Request, journal: Journal) -> tuple[Model, Changes]:
    _strike_off(old, request, journal)
    model, changes = edited(old, edit, journal)  # last, since it may end in the wait that we need
    return model._replace(masked=model.masked + request.class_rows), changes


def removed(old: Model, edit: Edit, request: Request, journal: Journal) -> tuple[Model, Changes]:
    """If the `old` model holds no rows, the edit has borrowed them, without the request's."""
    if old.store is not None:
        _strike_off(old, request, journal)
    model, changes = edited(old, edit, journal)
    states = {name: method.state_after_removal(model) for name, method in METHODS.items()}
    model = model._replace(states=states)
    if old.store is None:
        model = model._replace(store=None)
    return model, changes


def _strike_off(model: Model, request: Request, journal: Journal) -> None:
    model.row_index.forget(request.numbers, request.digests, journal)
