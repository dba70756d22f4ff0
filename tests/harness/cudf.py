"""A stand-in for cuDF's frames and series, over pandas' nullable ones."""

import numpy as np
import pandas as pd

from . import cupy


class _Frame:
    def __init__(self, data):
        self._data = data

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a host NumPy array via __array__ is not allowed")

    def __len__(self):
        return len(self._data)

    def __getitem__(self, rows):
        part = self._data.iloc[rows]
        return (DataFrame if part.ndim == 2 else Series)(part)

    iloc = property(lambda self: self)
    shape = property(lambda self: self._data.shape)
    ndim = property(lambda self: self._data.ndim)

    def to_pandas(self):
        return self._data.copy()


class Series(_Frame):
    __module__ = "cudf.core.series"


class DataFrame(_Frame):
    __module__ = "cudf.core.dataframe"
    columns = property(lambda self: self._data.columns)

    @property
    def dtypes(self):
        """An integer column with nulls still has a plain NumPy type."""
        return pd.Series([getattr(dtype, "numpy_dtype", dtype) for dtype in self._data.dtypes])

    def head(self, n):
        return self[:n]

    def astype(self, dtype):
        return DataFrame(self._data.astype(dtype))

    def to_cupy(self, dtype=None, na_value=None):
        # Nulls are filled in each column's own type, before any cast.
        for own, has_nulls in zip(self.dtypes, self._data.isna().any(), strict=True):
            if has_nulls and own.kind != "f":
                raise TypeError(f"Cannot safely cast non-equivalent float to {own}")
        return cupy.asarray(np.asfortranarray(self._data.to_numpy(dtype, na_value=na_value)))
