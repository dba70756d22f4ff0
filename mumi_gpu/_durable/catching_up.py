"""Bring a model up to date with requests that another process has made.

Nothing is journalled, so after a failure the model must be read from the file again.
"""

import numpy as np

from mumi_gpu._data.sources import open_table
from mumi_gpu._data.store import digest_source
from mumi_gpu._durable.forest_file import News
from mumi_gpu._durable.grafting import grafted
from mumi_gpu._durable.row_blocks import Block, remaining_in
from mumi_gpu._estimator import picking
from mumi_gpu._forest.journal import Journal
from mumi_gpu._io.storage import Saved
from mumi_gpu._model import Model
from mumi_gpu._model.request import RequestSettings
from mumi_gpu._model.saved import require
from mumi_gpu.kernels import HostArray


def can_catch_up(model: Model, news: News) -> bool:
    """Where much of the table has gone, reading the model again is quicker."""
    return model.store is None or 2 * len(_gone(model, news.blocks)) < model.n_rows


def caught_up(model: Model, news: News, settings: RequestSettings) -> Saved:
    index = None
    if model.store is not None:
        if model.store.replay is not None and news.description.replay is None:
            model.store.replay = None
            model.engine.drop_caches()
        model = _with_rows_of(news, model, settings)
        index = model.engine.index_for_grafts()
    forest = model.forest
    if news.nodes is not None:
        forest = grafted(forest, news.nodes, index, model.store)
    forest.drop_numbers()
    saved = news.description.saved_around(forest)
    if model.store is None:
        return saved
    new = saved.model._replace(engine=model.engine, store=model.store, row_index=model.row_index)
    return saved._replace(model=new)


def _gone(model: Model, blocks: list[Block]) -> HostArray:
    each = [np.setdiff1d(remaining_in(model.rows, block.span), block.numbers) for block in blocks]
    return np.concatenate([np.zeros(0, np.int32), *each])


def _with_rows_of(news: News, model: Model, settings: RequestSettings) -> Model:
    n_known = model.rows.n_used
    for block in news.blocks:
        is_known = block.numbers < n_known
        numbers = block.numbers[is_known]
        require(model.rows.index.digests[numbers].all(), "it is damaged: a row has come back")
        if block.rows.ids is not None:  # an exact model swaps ids between equal rows
            model.rows.index.replace_ids(numbers, block.rows.ids[is_known], Journal())
    if len(gone := _gone(model, news.blocks)):
        model = _without(model, gone, settings)

    n_numbers = news.description.row_layout.n_numbers
    n_blank = n_numbers - n_known - sum(block.span.stop - block.span.start for block in news.blocks)
    require(n_numbers >= n_known and n_blank <= 0, "it is damaged: its rows do not follow on")
    model = model.with_store(model.rows.with_room_for(n_numbers - n_known))
    for block in news.blocks:
        new = np.flatnonzero(block.numbers >= n_known)
        # Rows that came and went in the meantime leave gaps between runs of numbers.
        for run in np.split(new, np.flatnonzero(np.diff(block.numbers[new]) > 1) + 1):
            if len(run):
                model = _with(model, block, run, settings)
    model.rows.n_used = n_numbers
    return model


def _without(model: Model, numbers: HostArray, settings: RequestSettings) -> Model:
    engine = model.engine
    journal = Journal()
    request = picking.by_number(model, numbers)
    model.rows.take_out(numbers, request.class_rows, engine.row_columns(), journal)
    edit = (
        engine.plan_removal(model, request, settings, journal) if engine.repeats_requests else None
    )
    model.row_index.forget(numbers, request.digests, journal)
    return model if edit is None else edit(journal)[0]


def _with(model: Model, block: Block, run: HostArray, settings: RequestSettings) -> Model:
    store = model.rows
    forest = model.forest
    journal = Journal()
    rows = block.rows
    source = open_table(forest.device, rows.table[run], forest.double, hold=False)
    outcomes = rows.outcomes.take(run)
    store.n_used = int(block.numbers[run[0]])
    numbers = store.add(
        source.take(np.arange(len(run))),
        outcomes,
        digest_source(source, outcomes),
        None if rows.weights is None else rows.weights[run],
        None if rows.ids is None else rows.ids[run],
        journal,
    )
    request = picking.by_number(model, numbers)
    if model.engine.repeats_requests:
        return model.engine.plan_learning(model, request, settings, journal)(journal)[0]
    model.engine.index_new_rows(model, request)
    return model
