"""Measure how near rows lie to those of a table, in any units and with columns of any kind."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

from mumi_gpu._audit.rows import Rows, as_pandas
from mumi_gpu.kernels import HostArray

_N_NEIGHBOURS = 5
_N_SAMPLED = 2000  # rows of the table, which show what is usual in it
_MOST_SPARSE_COLUMNS = 64
_MOST_DECIMALS = 6
_FLOAT32_ERROR = float(np.finfo(np.float32).eps)
# These are shares of a column's standard deviation.
_ARITHMETIC_ERROR = 1e-5
_MOST_ROUNDING = 0.25


class Neighbourhood:
    """Some rows beside a table. A label counts as one more column.

    A row's *gap* is its distance from the nearest row of the table, over that from the fifth
    nearest. It is 0 if the table has the row, up to rounding. A near copy has a small gap however
    dense the table is around it, and any other row's is seldom small.
    """

    def __init__(self, rows: Rows, table: Rows) -> None:
        values = _as_numbers(rows, table)
        asked, known = np.split(values, [len(rows.y)])
        sample = np.random.default_rng(0).permutation(len(known))[:_N_SAMPLED]
        rounding = _rounding(asked, known[sample])
        # A column that is rounded coarsely must count for less, or it would hide a copy.
        scales = np.maximum(_scales(asked, known), rounding / _MOST_ROUNDING)
        largest = np.abs(asked).max(axis=0) / scales
        self._tolerances = rounding / scales + _ARITHMETIC_ERROR + _FLOAT32_ERROR * largest
        values -= known.mean(axis=0)
        values /= scales
        self._asked = _distinct(asked)[0]
        self._known, places = _distinct(known)
        self._sample = places[sample]
        self._is_repeated = np.bincount(places) > 1
        self._search = NearestNeighbors().fit(self._known)

    def gaps(self) -> HostArray:
        """Return the gap of each distinct row."""
        return self._gaps(self._asked, n_skipped=0)

    def usual_gaps(self) -> HostArray:
        """Return the gaps of a sample of the table's own rows, each from all the others."""
        gaps = self._gaps(self._known[self._sample], n_skipped=1)
        return np.where(self._is_repeated[self._sample], 0, gaps)

    def _gaps(self, values: HostArray, n_skipped: int) -> HostArray:
        n_found = min(_N_NEIGHBOURS + n_skipped, len(self._known))
        if n_found == n_skipped:
            return np.ones(len(values))
        neighbours = self._search.kneighbors(values, n_found, return_distance=False)
        is_equal = np.zeros(len(values), bool)
        distances = []
        # The search's own distances are too inexact for rows that are nearly equal.
        for each in neighbours.T[n_skipped:]:
            differences = np.abs(values - self._known[each])
            is_equal |= (differences <= self._tolerances).all(axis=1)
            distances.append(np.linalg.norm(differences, axis=1))
        nearest = np.min(distances, axis=0)
        furthest = np.max(distances, axis=0)
        return np.divide(nearest, furthest, np.zeros(len(values)), where=~is_equal)


def comparable_features(rows: Rows, table: Rows) -> tuple[Rows, Rows]:
    """Leave out the label, and each column in which most of the rows are beyond the table's range.

    Such a column was lost or is in other units, and would hide that the rest of a row is a copy.
    """
    values = _as_numbers(rows, table)
    asked, known = np.split(values, [len(rows.y)])
    is_beyond = (asked < known.min(axis=0)) | (asked > known.max(axis=0))
    values[:, is_beyond.mean(axis=0) > 0.5] = 0
    return Rows(asked[:, :-1], np.zeros(len(asked))), Rows(known[:, :-1], np.zeros(len(known)))


def _as_numbers(first: Rows, second: Rows) -> HostArray:
    """Return both sets of rows, one below the other, as finite numbers."""
    tables = [first.X, second.X]
    if any(map(sparse.issparse, tables)):
        tables = [_narrowed(table) for table in tables]
    frames = [as_pandas(table) for table in tables]
    n_features = frames[0].shape[1]
    values = np.empty((len(first.y) + len(second.y), n_features + 1))
    for column in range(n_features):
        values[:, column] = _column_as_numbers([frame.iloc[:, column] for frame in frames])
    values[:, -1] = _column_as_numbers([pd.Series(first.y), pd.Series(second.y)])
    return values


def _narrowed(table: Any) -> HostArray:
    """Return a dense table. A wide one is projected at random, which keeps near rows near."""
    table = sparse.csr_array(table if sparse.issparse(table) else np.asarray(table), dtype=float)
    if table.shape[1] <= _MOST_SPARSE_COLUMNS:
        return table.toarray()
    table.data = np.nan_to_num(table.data)
    return table @ np.random.default_rng(0).normal(size=(table.shape[1], _MOST_SPARSE_COLUMNS))


def _column_as_numbers(parts: list[pd.Series]) -> HostArray:
    parts = [_plain(part) for part in parts]
    if not all(pd.api.types.is_numeric_dtype(part) or part.isna().all() for part in parts):
        return pd.factorize(np.concatenate([part.to_numpy(object) for part in parts]))[0]
    values = np.concatenate([part.to_numpy(np.float64, na_value=np.nan) for part in parts])
    is_known = np.isfinite(values)
    known = values[is_known]
    # A missing value must be equal only to another.
    values[~is_known] = np.floor(known.min() - (known.std() or 1)) if len(known) else 0
    return values


def _plain(column: pd.Series) -> pd.Series:
    """Give numbers a numeric type, also if they are held as objects, decimals or categories."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    column = column.astype(object)
    is_decimal = pd.api.types.infer_dtype(column) == "decimal"
    return pd.to_numeric(column) if is_decimal else column.infer_objects()


def _scales(asked: HostArray, known: HostArray) -> HostArray:
    """Return each column's unit, which is infinite for a column that must not count.

    A step such as PCA turns redundant columns into ones that hold nothing but rounding errors. In
    units of their own, those would put a row far from its copy.
    """
    scales = known.std(axis=0)
    varies = np.ptp(known, axis=0) > 0
    features = scales[:-1][varies[:-1]]
    usual = np.quantile(features, 0.75, method="lower") if len(features) else 1.0
    is_noise = varies & (scales < _ARITHMETIC_ERROR * usual)
    is_noise[-1] = False  # the label has other units
    # Where the table has one value, the size of all values stands in for their spread.
    sizes = np.maximum(np.abs(asked).max(axis=0), np.abs(known[0]))
    scales = np.where(varies, scales, np.maximum(sizes, 1))
    return np.where(is_noise, np.inf, scales)


def _rounding(first: HostArray, second: HostArray) -> HostArray:
    """Return how far rounding can have moved each column, if one side has fewer decimals."""
    decimals = np.array([_count_decimals(first), _count_decimals(second)])
    return np.where(decimals[0] == decimals[1], 0, 0.5 * 10.0 ** -decimals.min(axis=0))


def _count_decimals(values: HostArray) -> HostArray:
    decimals = np.full(values.shape[1], _MOST_DECIMALS + 1)
    for count in range(_MOST_DECIMALS, -1, -1):
        errors = np.abs(values - values.round(count))
        decimals[(errors <= _FLOAT32_ERROR * np.abs(values)).all(axis=0)] = count
    return decimals


def _distinct(values: HostArray) -> tuple[HostArray, HostArray]:
    """Return the distinct rows, and the place of each row among them."""
    hashes = pd.util.hash_pandas_object(pd.DataFrame(values + 0.0), index=False).to_numpy()
    _, firsts, places = np.unique(hashes, return_index=True, return_inverse=True)
    return values[firsts], places
