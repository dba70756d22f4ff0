"""Let every process know which rows each tree drew, but only while they would all agree.

A process that knows the draws regrows only the trees that drew a row. If another had grown a
subtree on other draws, the row would stay in it. Without a replay, every tree is regrown.
"""

import numpy as np

from mumi_gpu._data.replay import Replay
from mumi_gpu._data.store import RowStore
from mumi_gpu._model import Model
from mumi_gpu._model.saved import Header, as_count, require

_MOST_DRAWS_PER_ROW = 100  # so that a small file cannot ask for endless draws


def is_shared(store: RowStore, first_unchecked: int) -> bool:
    """Say whether all processes get the same draws, if they do for the rows before this one."""
    replay = store.replay
    if replay is None or replay.n_draws > _MOST_DRAWS_PER_ROW * replay.n_rows:
        return False
    if replay.chances is not None:  # they are the rows' weights, which must go with the rows
        return False
    # A learned row is drawn by its number among equal rows, which changes when one of them goes.
    learned = store.index.digests[max(first_unchecked, replay.n_rows) : store.n_used]
    return not store.index.has_copies_of(learned[learned != 0])


def forget_unless_shared(model: Model, first_unchecked: int) -> None:
    if model.rows.replay is not None and not is_shared(model.rows, first_unchecked):
        model.rows.replay = None
        model.engine.drop_caches()


def describe_replay(store: RowStore, first_unchecked: int) -> Header | None:
    if store.replay is None or not is_shared(store, first_unchecked):
        return None
    seeds, n_rows, n_draws, _ = store.replay
    return {"seeds": np.array(seeds).tolist(), "n_rows": n_rows, "n_draws": n_draws}


def checked_replay(fields: Header | None, n_trees: int, n_numbers: int) -> Replay | None:
    if fields is None:
        return None
    replay = Replay(**fields, chances=None)
    require(
        len(replay.seeds) == n_trees
        and all(as_count(seed) < 2**32 for seed in replay.seeds)
        and 0 < as_count(replay.n_rows) <= n_numbers
        and as_count(replay.n_draws) <= _MOST_DRAWS_PER_ROW * replay.n_rows,
        "its trees' draws are out of range",
    )
    return replay
