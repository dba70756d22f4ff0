"""An id names the same person in whatever form it comes, and never another."""

import enum
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mumi_gpu
from mumi_gpu._data.ids import as_ids, digest_ids
from mumi_gpu._io import container
from tests.helpers import assert_same_state, blobs, fit, snapshot, without, write_file

X, y = blobs(130, 3, 2)
RELEASED = Path(__file__).parents[1] / "io" / "released" / "format_4"
# The first ends in a zero byte.
KEYS = [uuid.UUID(f"9f1c2e3a-77b0-4c1d-8e55-0123456789{last:02x}") for last in range(20)]
RAW_KEYS = [key.bytes for key in KEYS]
Name = enum.Enum("Name", {f"P{row}": f"p-{row}" for row in range(20)}, type=str)
PlainName = enum.Enum("PlainName", {f"P{row}": f"p-{row}" for row in range(20)})


def fit_with(ids):
    return fit(X[: len(ids)], y[: len(ids)], ids=ids, n_estimators=2)


@pytest.mark.parametrize("container", [set, frozenset, dict.fromkeys])
def test_ids_without_an_order_are_not_paired_with_rows(container):
    ids = container(range(130))
    model = fit_with(range(130))
    before = snapshot(model)
    with pytest.raises(ValueError, match="Pass a list"):
        fit_with(ids)
    for call in (model.attach, model.learn):
        with pytest.raises(ValueError, match="Pass a list"):
            call(X, y, ids=ids)
    with pytest.raises(ValueError, match="Pass a list"):
        mumi_gpu.adopt(model, X, y, ids=ids)
    assert_same_state(snapshot(model), before)


def test_a_request_may_be_a_set_but_not_a_dict():
    model = fit_with(dict.fromkeys(range(130)).keys())
    with pytest.raises(ValueError, match="keys or values"):
        model.unlearn(ids={0: 5})
    assert model.unlearn(ids={0, 5}).n_forgotten == 2
    assert model.unlearn(X[[0, 5]], y[[0, 5]], errors="ignore").n_skipped == 2


@pytest.mark.parametrize("buffer", [bytearray, memoryview])
@pytest.mark.parametrize("wrap", [lambda id_: id_, lambda id_: [id_], lambda id_: pd.Series([id_])])
def test_a_buffer_is_one_id(buffer, wrap):
    model = fit_with([b"a", *range(1, 130)])
    assert model.unlearn(ids=wrap(buffer(b"a"))).n_forgotten == 1
    assert model.unlearn(X[0], y[0], errors="ignore").n_skipped == 1
    assert model.unlearn(ids=[ord("a")]).n_forgotten == 1


def test_masked_entries_are_refused():
    model = fit_with(np.ma.array(np.arange(130), mask=False))
    with pytest.raises(ValueError, match="ids has a masked entry at position 1"):
        model.unlearn(ids=np.ma.array([3, 4], mask=[False, True]))
    with pytest.raises(ValueError, match="y has a masked entry at position 1"):
        model.unlearn(X[:2], np.ma.array(y[:2], mask=[False, True]))
    assert model.n_forgotten_ == 0
    masked = np.ma.masked_equal(np.arange(130), 7)
    for name in ("ids", "sample_weight"):
        with pytest.raises(ValueError, match=f"{name} has a masked entry at position 7"):
            fit(X, y, **{name: masked})


def assert_takes_row(model, asked, row, rows=(X, y)):
    assert model.unlearn(ids=asked).n_forgotten == 1
    assert model.unlearn(rows[0][row], rows[1][row], errors="ignore").skipped == (0,)
    assert model.unlearn(ids=asked, errors="ignore").skipped == (0,)


def _arrow_uuids():
    arrow = pytest.importorskip("pyarrow", minversion="18")
    return arrow.array(RAW_KEYS, arrow.uuid())


UUID_FORMS = [KEYS[0], str(KEYS[0]), RAW_KEYS[0], RAW_KEYS[:1], np.array(RAW_KEYS[:1])]
HASHES = [key + b"\0" * 4 for key in RAW_KEYS]
STORED_AND_ASKED = {
    "decimals": (
        lambda: [Decimal(f"{row}.0000000000") for row in range(40, 60)],
        [40, 40.0, "40", Decimal("40.00"), Decimal("4E+1")],
    ),
    "fractions": (lambda: [Decimal(f"{row}.500") for row in range(20)], [0.5, Decimal("0.5")]),
    "integers": (lambda: range(20), [Decimal("0E-10")]),
    "Arrow": (_arrow_uuids, UUID_FORMS),
    "UUIDs": (lambda: KEYS, UUID_FORMS),
    "bytes": (lambda: RAW_KEYS, UUID_FORMS),
    "NumPy's bytes": (lambda: np.array(RAW_KEYS), UUID_FORMS),
    "hashes": (lambda: np.array(HASHES), [HASHES[0], HASHES[:1]]),
    "text enum": (lambda: list(Name), ["p-0", Name.P0, [Name.P0]]),
    "enum": (lambda: list(PlainName), ["p-0", PlainName.P0]),
    "text": (lambda: [name.value for name in Name], [Name.P0, pd.Series([Name.P0], dtype=object)]),
}


@pytest.mark.parametrize("kind", STORED_AND_ASKED)
def test_an_id_is_found_by_its_value(kind):
    stored, forms = STORED_AND_ASKED[kind]
    for asked in forms:
        assert_takes_row(fit_with(stored()), asked, 0)


@pytest.mark.parametrize(
    ("first", "second"),
    [(-5, 2**64 - 5), (-(2**63), 2**63), (b"\x01", b"\x01\0"), ("1.1", "1.10"), ("42", "042")],
)
def test_ids_that_are_alike_are_kept_apart(first, second):
    for one, other in ((first, second), (second, first)):
        model = fit_with([one, other, *range(100, 118)])
        assert_takes_row(model, one, 0)
        assert_takes_row(model, [other], 1)


def test_the_sign_of_an_id_counts_in_any_container():
    for number, dtype in ((-5, np.int8), (-5, np.float64), (2**64 - 5, np.uint64)):
        forms = np.array([number], dtype), [number], [str(number)]
        assert len({int(digest_ids(as_ids(form))[0]) for form in forms}) == 1
    model = fit_with(np.arange(-5, 15))
    assert model.unlearn(ids=np.array([2**64 - 5], np.uint64), errors="ignore").skipped == (0,)


@pytest.mark.parametrize(
    ("stored", "asked", "cause"),
    [
        ("000042", 42, "leading zeros"),
        (42, "000042", "leading zeros"),
        ("0042", "042", "leading zeros"),
        ("42.0", 42, "after the decimal point"),
        (42, "42.00", "after the decimal point"),
        ("c-42    ", "c-42", "spaces"),
        (42, " 42", "spaces"),
        ("C-42", "c-42", "case"),
        (KEYS[0].hex, KEYS[0], "UUID"),
        (b"ab", b"ab\0", "zero bytes"),
        (42, 43, "never trained on"),
    ],
)
def test_the_error_names_the_likely_cause(stored, asked, cause):
    model = fit_with([stored, *range(100, 119)])
    with pytest.raises(ValueError, match=f"position 1 is unknown.*{cause}"):
        model.unlearn(ids=[100, asked])


def _saved_again(model, path):
    model.save(path, with_rows=True)
    return type(model).load(path, device="cpu")


@pytest.mark.parametrize("again", [False, True])
def test_the_ids_of_a_released_file_find_the_same_people(tmp_path, again):
    expected = np.load(RELEASED / "expected.npz")
    rows = expected["X"], np.unique(expected["classifier"], return_inverse=True)[1]
    model = mumi_gpu.MUMIForestClassifier.load(RELEASED / "kinds_of_ids.safetensors", device="cpu")
    model = _saved_again(model, tmp_path / "model") if again else model
    people = [-5, 2**64 - 6, 2**64 + 7, 7.5, "007", "é-1", Decimal("42.0000000000")]
    people += [Decimal("1.50"), Decimal("43")]
    for row, person in [*enumerate(people), (13, b"bytes"), (14, 100)]:
        assert_takes_row(model, [person], row, rows)


def test_a_person_keeps_the_spelling_of_a_released_file(tmp_path):
    # The text under which format 4 has each person.
    people = [Name.P0, b"abcdefgh\0", Decimal("42.0")]
    texts = np.array(["Name.P0", "abcdefgh\0", "42.0"], object)
    path = tmp_path / "model"
    fit_with(range(20)).save(path, with_rows=True)
    header, arrays = container.read(path)
    arrays["rows.ids"][:3] = pd.util.hash_array(texts, categorize=False)
    write_file(path, header, arrays)
    model = mumi_gpu.MUMIForestClassifier.load(path, device="cpu")
    model.learn(X[20:23], y[20:23], ids=people)
    model = _saved_again(model, path)
    assert [model.unlearn(ids=person).n_forgotten for person in people] == [2, 2, 2]


def test_padded_bytes_are_not_the_number_that_their_first_byte_spells():
    X, y = blobs(200, 3, 2)
    ids = [row.to_bytes(8, "little") for row in range(200)]
    model = fit(X, y, ids=ids, n_estimators=2)
    for wrong in (7, "7", b"7"):
        with pytest.raises(ValueError, match="unknown"):
            model.unlearn(ids=[wrong])
    model.unlearn(ids=[ids[55]])
    model.attach(*without(X, y, [55]))
