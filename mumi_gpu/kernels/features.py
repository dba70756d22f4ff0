"""What its leaves tell about a training row."""

import numpy as np

from mumi_gpu.kernels.cpu import features as cpu
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel

POOL_LEAF_FEATURES = Kernel(
    cpu.pool_leaf_features, lambda args: (len(args.leaves), args.counts.shape[1])
)
RUN_NETWORK = Kernel(cpu.run_network)
SUM_BY_CLASS = Kernel(cpu.sum_by_class, lambda args: args.values.shape[1:])


def pool_leaf_features(
    device: Device, counts: Array, leaves: Array, labels: Array, rates: Array, draw_weights: Array
) -> Array:
    """Average statistics of each row's leaves, starting with its hard and its soft vote.

    The rows' `rates` and `draw_weights` are on the host, whose ``exp`` and ``log`` serve both
    devices.
    """
    (n_trees, n_rows), rates = leaves.shape, np.maximum(rates, 1e-3)
    draws = np.empty((n_rows, 3))
    missed = draws[:, 1] = np.exp(-rates)
    draws[:, 0], draws[:, 2] = draw_weights * rates / (1 - missed), np.log(rates)
    pooled = device.xp.empty((n_rows, cpu.N_LEAF_FEATURES))
    args = counts, leaves, labels, device.to_device(draws), pooled
    device.run(POOL_LEAF_FEATURES, (n_rows, 1, 10 * n_trees * counts.shape[1]), *args)
    return pooled


def run_network(device: Device, pooled: Array, labels: Array, *layers: Array) -> Array:
    """Run two ReLU layers and a linear one.

    `layers` are the first's weights, its offsets for each class, and the other two, which end in
    their offsets.
    """
    outputs = device.xp.empty(len(pooled))
    device.run(RUN_NETWORK, (len(pooled), 1, 400), pooled, labels, *layers, outputs)
    return outputs


def sum_by_class(device: Device, values: Array, labels: Array, n_classes: int) -> Array:
    """Return each class's column sums on the host. Fixed point makes them exact in any order."""
    sums = device.xp.zeros((n_classes, values.shape[1]), np.int64)
    device.run(SUM_BY_CLASS, (values.shape[1], len(values), 1), values, labels, sums)
    return device.to_host(sums) / cpu.FIXED_POINT
