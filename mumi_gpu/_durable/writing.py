"""Write an estimator to the file: all of it, or what one request has changed."""

import operator
import secrets
from collections.abc import Collection
from typing import Any

from mumi_gpu import _masking
from mumi_gpu._durable import blobs, draws, shell
from mumi_gpu._durable.blobs import MOST_FORESTS, Kind, Shelf
from mumi_gpu._durable.database import Database
from mumi_gpu._durable.edits import Watcher
from mumi_gpu._durable.forest_file import ForestFile
from mumi_gpu._durable.ledger import Changes
from mumi_gpu._durable.replica import Replica
from mumi_gpu._durable.row_blocks import RowLayout
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.whole.requests import our_forests
from mumi_gpu._model.receipt import Receipt
from mumi_gpu._model.request import CannotForgetError


def refuse_unfit(forests: list[FittedForest]) -> None:
    if len(forests) > MOST_FORESTS:
        raise ValueError(f"A durable model has at most {MOST_FORESTS} forests, got {len(forests)}.")
    for forest in forests:
        model = forest._model
        if model.store is None:
            raise CannotForgetError(
                "A durable model needs its training rows, and this one does not hold them. Give it "
                "them with attach or sync, or for a whole pipeline with mumi_gpu.adopt."
            )
        has_images = len(model.forest.weights) > model.forest.n_original
        if forest.method in _masking.METHODS or model.masked.any() or has_images:
            raise ValueError(
                "A durable model removes rows, and this one masks them or has done. Set "
                "method='auto', and call sync with the remaining rows."
            )


def write_whole(database: Database, estimator: Any, trusted: Collection[str]) -> list[RowLayout]:
    forests = our_forests(estimator)
    refuse_unfit(forests)
    blobs.delete_all(database)
    has_shell = estimator is not forests[0]
    contents = {"n_forests": len(forests), "has_shell": has_shell, "stamp": secrets.token_hex(16)}
    Shelf(database, Kind.CONTENTS).write_json(contents)
    if has_shell:
        Shelf(database, Kind.SHELL).write(shell.dumps(estimator, forests, trusted))
    layouts = []
    for number, forest in enumerate(forests):
        with forest._model.forest.device.active():
            layouts.append(ForestFile(database, number).write(forest))
    return layouts


class Recording:
    """Watches one request on a replica that has its rows, and then writes what has changed."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._watchers = [Watcher(forest._model) for forest in replica.forests]
        self._categories = shell.categories_in(replica.estimator)

    def write(self, database: Database, receipt: Receipt) -> Changes | None:
        """Return None if the whole estimator had to be written."""
        replica = self._replica
        changes = None if receipt.rebuilt else self._changes()
        if changes is None:
            replica.forests = our_forests(replica.estimator)  # a refit may change their number
            for forest in replica.forests:
                draws.forget_unless_shared(forest._model, first_unchecked=0)
            replica.layouts = write_whole(database, replica.estimator, replica.options.trusted)
            return None
        for number, (forest, edits) in enumerate(
            zip(replica.forests, changes.forests, strict=True)
        ):
            model = forest._model
            draws.forget_unless_shared(model, replica.layouts[number].n_numbers)
            layout = replica.layouts[number]._replace(n_numbers=model.rows.n_used)
            replica.layouts[number] = layout
            with model.forest.device.active():
                ForestFile(database, number).write_edits(forest, layout, edits)
        if changes.has_new_shell:
            content = shell.dumps(replica.estimator, replica.forests, replica.options.trusted)
            Shelf(database, Kind.SHELL).write(content)
        return changes

    def stop(self) -> None:
        for forest in self._replica.forests:
            forest._model.forest.edit_log = None

    def _changes(self) -> Changes | None:
        replica = self._replica
        each_edits = []
        for watcher, forest, layout in zip(
            self._watchers, replica.forests, replica.layouts, strict=True
        ):
            with forest._model.forest.device.active():
                edits = watcher.edits(forest._model, layout)
            if edits is None:
                return None
            each_edits.append(edits)
        categories = shell.categories_in(replica.estimator)
        return Changes(each_edits, any(map(operator.is_not, categories, self._categories)))
