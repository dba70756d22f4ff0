"""Find held rows by value, although a step such as PCA has rounded them in another way."""

from functools import partial

import numpy as np

from mumi_gpu._data.tables import Encoded
from mumi_gpu._model import Model
from mumi_gpu._model.request import Request
from mumi_gpu.kernels import Array, Device, HostArray
from mumi_gpu.kernels.core.keys import decode

# As a share of a row's largest value. It allows for sums of many products in float32.
_TOLERANCE = 2e-5


def as_held(model: Model, asked: Request) -> HostArray:
    """Return the rows' values, or for an unknown row those of a held one that is all but equal."""
    store = model.rows
    values = decode(Device.to_host(asked.rows.compared))
    firsts = np.concatenate(store.source.map_blocks(partial(_column, 0)))
    order = firsts.argsort()
    firsts = firsts[order]
    for position in np.flatnonzero(asked.numbers < 0):
        row = values[position]
        reach = _TOLERANCE * np.abs(row).max()
        near = order[slice(*firsts.searchsorted([row[0] - reach, row[0] + 2 * reach]))]
        near = near[store.host_labels()[near] >= 0]
        near = near[store.host_outcomes(near).codes == asked.outcomes.codes[position]]
        if not len(near):
            continue
        candidates = decode(Device.to_host(store.source.take(near).compared))
        gaps = np.abs(candidates - row).max(axis=1)
        if gaps.min() <= reach:
            values[position] = candidates[gaps.argmin()]
    return values


def _column(feature: int, device: Device, rows: Encoded) -> Array:
    return decode(device.to_host(rows.compared[:, feature]))
