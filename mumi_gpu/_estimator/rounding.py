"""Find held rows by value, although a step such as PCA has rounded them in another way.

Taking another person's row would be far worse than finding none. So a held row must be within
rounding in every column, and no other may be anywhere near.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from mumi_gpu._data.store import RowStore
from mumi_gpu._data.tables import Encoded
from mumi_gpu._model import Model
from mumi_gpu._model.request import Request
from mumi_gpu.kernels import Array, Device, HostArray
from mumi_gpu.kernels.core.keys import decode

# A column may move by this share of its spread. One large column would otherwise hide the others.
_SPREAD_SHARE = 1e-4
_SPREAD_SAMPLE = 1024
# Any other row must be this many times further away than rounding reaches.
_ISOLATION = 1000


class Rounding(NamedTuple):
    """How far a sum of many products can move when it is added up in another order."""

    share: float  # of the row's largest value
    noise: float  # what a column that holds nothing but rounding error may move by


SINGLE = Rounding(share=2e-5, noise=1e-5)
DOUBLE = Rounding(share=1e-12, noise=1e-9)


def as_held(model: Model, asked: Request, rounding: Rounding) -> HostArray:
    """Return the rows' values, or for an unknown row those of a held one that is all but equal."""
    store = model.rows
    values = decode(Device.to_host(asked.rows.compared))
    remaining = np.flatnonzero(store.host_labels() >= 0)
    firsts = np.concatenate(store.source.map_blocks(partial(_column, 0)))[remaining]
    order = remaining[firsts.argsort()]
    firsts.sort()
    sample = _values(store, remaining[:: len(remaining) // _SPREAD_SAMPLE + 1])
    spreads = np.ma.masked_invalid(sample.astype(np.float64)).std(axis=0).filled(0)
    most = np.maximum(_SPREAD_SHARE * spreads, rounding.noise)

    for position in np.flatnonzero(asked.numbers < 0):
        row = values[position]
        error = np.minimum(rounding.share * np.abs(row).max(), most)
        last_digit = np.spacing(np.abs(row))
        reach = _ISOLATION * error + last_digit
        start = firsts.searchsorted(row[0] - reach[0], "left")
        stop = firsts.searchsorted(row[0] + reach[0], "right")
        near = order[start:stop]
        near = near[store.host_outcomes(near).codes == asked.outcomes.codes[position]]
        if not len(near):
            continue
        candidates = _values(store, near)
        candidates = candidates[(np.abs(candidates - row) <= reach).all(axis=1)]
        # Copies of one row may themselves have been rounded in different ways.
        if len(candidates) and (np.abs(candidates - row) <= error + last_digit).all():
            values[position] = candidates[0]
    return values


def _values(store: RowStore, numbers: HostArray) -> HostArray:
    return decode(Device.to_host(store.source.take(numbers).compared))


def _column(feature: int, device: Device, rows: Encoded) -> Array:
    return decode(device.to_host(rows.compared[:, feature]))
