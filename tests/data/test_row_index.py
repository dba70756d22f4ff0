"""Finding rows by digest and by id."""

import uuid
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mumi_gpu._data.ids import as_ids, digest_ids
from mumi_gpu._data.row_index import RowIndex
from mumi_gpu._forest.journal import Journal
from tests.helpers import assert_same_state, fit, snapshot


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=60),
    st.lists(st.lists(st.integers(1, 40), max_size=6)),
)
def test_the_index_is_a_multiset(rows, requests):
    index, expected = RowIndex(np.array(rows, np.uint64), np.array(rows, np.float32)), Counter(rows)
    for step, request in enumerate(requests):
        allowed = [request[: at + 1].count(row) <= expected[row] for at, row in enumerate(request)]
        found, journal = index.find(np.array(request, np.uint64)), Journal()
        assert (found >= 0).tolist() == allowed
        chosen = index.digests[found[found >= 0]]
        index.forget(found[found >= 0], chosen, journal)
        journal.roll_back() if step % 3 == 2 else expected.subtract(chosen.tolist())
        for kept in (index.digests, index.weights):
            assert kept[index.in_digest_order()].tolist() == sorted(expected.elements())
            assert np.count_nonzero(kept) == expected.total()


IDS = {
    "integers": lambda n: n - 5,
    "large": lambda n: n.astype(np.uint64) + np.uint64(2**63),
    "text": lambda n: [f"é-{i}" for i in n],
    "fractions": lambda n: n + 0.5,
    "pandas": lambda n: pd.Series(n, index=n[::-1]).astype("string"),
    "categories": lambda n: pd.Series(n).astype("category"),
    "one column": lambda n: pd.DataFrame({"id": n}),
    "Polars": lambda n: pl.Series(n),
    "raw bytes": lambda n: [b"\xff" + uuid.UUID(int=int(i)).bytes for i in n],
    "UUID": lambda n: [uuid.UUID(int=int(i)) for i in n],
}


@pytest.mark.parametrize("kind", IDS)
def test_an_id_takes_all_its_rows_and_a_retry_is_safe(small, kind):
    (X, y), wrap = small, IDS[kind]
    expected, model = fit(X, y), fit(X, y, ids=wrap(np.arange(300) // 3))
    expected.unlearn(X[3:9], y[3:9])
    assert model.unlearn(ids=wrap(np.array([2, 1, 2]))).n_forgotten == 6
    with pytest.raises(ValueError, match="id at position 1 is unknown"):
        model.unlearn(ids=wrap(np.array([7, 2])))
    assert model.unlearn(ids=wrap(np.array([1, 999])), errors="ignore").n_skipped == 2
    assert model.unlearn(ids=[]).n_forgotten == 0
    assert_same_state(snapshot(model), snapshot(expected))


def test_an_id_is_the_same_however_a_table_stored_it():
    forms = [7], [7.0], ["7"], [b"7"], np.array([7], np.uint8), np.array([7.0]), {7}, 7, "7"
    assert len({int(digest_ids(as_ids(form))[0]) for form in forms}) == 1
    others = [7, "07", 7.5, -7, "c-7", 2**53 + 1, 2**53, 2**64 + 7]
    assert len(set(digest_ids(as_ids(others)))) == len(others)
    assert digest_ids(np.float32([0.1])) == digest_ids(as_ids(np.float32([0.1]).tolist()))
    # Files with rows hold these.
    assert digest_ids(as_ids([7, "c-1041"])).tolist() == [1346066267577507604, 13490585849131678526]


@pytest.mark.parametrize(
    "bad", [None, np.nan, pd.NA, True, 1e17, np.float32(2**25), pd.Timestamp(0)], ids=str
)
def test_an_id_that_names_nobody_is_refused(bad):
    with pytest.raises(ValueError, match="at position 1"):
        digest_ids(as_ids([1, bad]))


def test_two_people_with_equal_rows(small):
    X, y = (np.concatenate([part[:1], part]) for part in small)
    model = fit(X, y, ids=["ann", "bob", *range(299)])
    with pytest.raises(ValueError, match=r"same for several ids.*ids=\["):
        model.unlearn(X[0], y[0])
    for n_forgotten in (1, 0):
        assert model.unlearn(ids="bob", errors="ignore").n_forgotten == n_forgotten
    assert model.unlearn(X[0], y[0]).n_forgotten == 1
    assert model.unlearn(ids="ann", errors="ignore").n_skipped == 1
