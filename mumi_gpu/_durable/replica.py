"""One process's copy of the estimator in the file, as of some generation."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from mumi_gpu._durable import catching_up, shell
from mumi_gpu._durable.blobs import MOST_FORESTS, Kind, Shelf
from mumi_gpu._durable.database import Database
from mumi_gpu._durable.forest_file import ForestFile, News
from mumi_gpu._durable.ledger import Ledger
from mumi_gpu._durable.row_blocks import RowLayout
from mumi_gpu._estimator import MUMIForestClassifier, MUMIForestRegressor
from mumi_gpu._estimator.base import FittedForest
from mumi_gpu._estimator.whole.wrappers import forests_in
from mumi_gpu._io import storage
from mumi_gpu._model.saved import as_count, require
from mumi_gpu.kernels import select_device


class Options(NamedTuple):
    """The arguments of ``open``, which belong to the process and not to the file."""

    device: str
    n_jobs: int | None
    trusted: Collection[str]


class Update(NamedTuple):
    """All that a replica must read to catch up, so that it need not hold the file meanwhile."""

    generation: int
    stamp: object
    news: list[News]
    new_shell: Any | None


@dataclass
class Replica:
    """Whatever reads the file must be called within one of its transactions."""

    options: Options
    generation: int
    stamp: object  # the ledger's, for that generation
    estimator: Any
    forests: list[FittedForest]
    layouts: list[RowLayout]

    @classmethod
    def read(cls, database: Database, options: Options, with_rows: bool) -> Self:
        database.check_format()
        contents = Shelf(database, Kind.CONTENTS).read_json()
        require(0 < as_count(contents["n_forests"]) <= MOST_FORESTS, "it has too many forests")
        files = [ForestFile(database, number) for number in range(contents["n_forests"])]
        descriptions = [file.read_description() for file in files]
        if contents["has_shell"]:
            estimator = _read_shell(database, options)
        elif descriptions[0].node_type.task.is_regression:
            estimator = MUMIForestRegressor()
        else:
            estimator = MUMIForestClassifier()
        forests = _stand_ins(estimator, len(files))
        for forest, file, description in zip(forests, files, descriptions, strict=True):
            device = select_device(options.device, options.n_jobs)
            with device.active():
                saved = description.saved_around(file.read_forest(description, device))
                if with_rows:
                    saved = saved._replace(model=file.with_rows(saved.model, description))
            _fill(forest, saved, options)
        layouts = [description.row_layout for description in descriptions]
        ledger = Ledger(database)
        latest = ledger.generation()
        return cls(options, latest, ledger.stamp(latest), estimator, forests, layouts)

    def is_current(self, database: Database) -> bool:
        ledger = Ledger(database)
        return ledger.generation() == self.generation and self._is_in_past_of(ledger)

    def _is_in_past_of(self, ledger: Ledger) -> bool:
        return ledger.stamp(self.generation) == self.stamp

    def read_update(self, database: Database) -> Update | None:
        """Return None if the whole estimator must be read again."""
        ledger = Ledger(database)
        if not self._is_in_past_of(ledger):
            return None
        latest = ledger.generation()
        changes = ledger.changes_between(self.generation, latest)
        if changes is None:
            return None
        news = []
        for number, (forest, edits) in enumerate(zip(self.forests, changes.forests, strict=True)):
            news.append(ForestFile(database, number).read_news(forest._model, edits))
            if not catching_up.can_catch_up(forest._model, news[-1]):
                return None
        new_shell = _read_shell(database, self.options) if changes.has_new_shell else None
        return Update(latest, ledger.stamp(latest), news, new_shell)

    def take(self, update: Update) -> None:
        """No prediction may run meanwhile. If this raises, the replica must be dropped."""
        old_forests = self.forests
        if update.new_shell is not None:
            self.estimator = update.new_shell
            self.forests = _stand_ins(self.estimator, len(old_forests))
        for old, forest, news in zip(old_forests, self.forests, update.news, strict=True):
            with old._model.forest.device.active():
                saved = catching_up.caught_up(old._model, news, old._request_settings())
            if forest is old:
                forest._set_fitted(saved.model, saved.trainer, saved.feature_names)
            else:
                _fill(forest, saved, self.options)
        self.layouts = [news.description.row_layout for news in update.news]
        self.generation = update.generation
        self.stamp = update.stamp


def _read_shell(database: Database, options: Options) -> Any:
    return shell.loads(bytes(Shelf(database, Kind.SHELL).read()), options.trusted)


def _stand_ins(estimator: Any, n_forests: int) -> list[FittedForest]:
    forests = list(dict.fromkeys(forests_in(estimator)))
    require(
        len(forests) == n_forests and all(isinstance(each, FittedForest) for each in forests),
        "its wrappers do not match its forests",
    )
    return forests


def _fill(forest: FittedForest, saved: storage.Saved, options: Options) -> None:
    require(forest._regression == saved.model.forest.regression, "a forest is of the wrong kind")
    forest._take_saved_settings(saved.params | {"device": options.device, "n_jobs": options.n_jobs})
    forest._set_fitted(saved.model, saved.trainer, saved.feature_names)
