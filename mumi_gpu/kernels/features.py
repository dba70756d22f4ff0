"""Estimate the vote that a training row would get from trees that never saw it."""

from mumi_gpu.kernels.core.arrays import DeviceArray
from mumi_gpu.kernels.cpu import features as cpu
from mumi_gpu.kernels.cpu.features import N_FEATURES
from mumi_gpu.kernels.devices.device import Device
from mumi_gpu.kernels.devices.kernel import Kernel

__all__ = ["N_FEATURES", "estimate_votes"]

ESTIMATE_VOTES = Kernel(
    cpu.estimate_votes,
    counts="const float[_, n_classes]",
    leaves="const int[n_trees, n_rows]",
    labels="const int[n_rows]",
    sizes="const double[n_rows]",
    misses="const double[n_rows]",
    coefficients="const double[n_classes, _]",
    soft="bool",
    pooled="double[n_rows, _]",
    estimates="double[n_rows]",
)


def estimate_votes(
    device: Device,
    counts: DeviceArray,
    leaves: DeviceArray,
    labels: DeviceArray,
    sizes: DeviceArray,
    misses: DeviceArray,
    coefficients: DeviceArray,
    soft: bool,
) -> tuple[DeviceArray, DeviceArray]:
    """Lower each row's vote for its class by its features times that class's `coefficients`.

    The last coefficient is a constant, which may add at most half as much again to that fall.
    A row adds about `sizes` to a leaf that drew it, and `misses` is its chance not to be drawn.
    Also returns, for each row, its hard vote, its soft vote and then `cpu.FEATURES`.
    """
    n_trees, n_rows = leaves.shape
    estimates = device.xp.empty(n_rows)
    pooled = device.xp.empty((n_rows, 2 + N_FEATURES))
    device.run(
        ESTIMATE_VOTES,
        (n_rows, 1, 6 * n_trees * counts.shape[1]),
        counts=counts,
        leaves=leaves,
        labels=labels,
        sizes=sizes,
        misses=misses,
        coefficients=coefficients,
        soft=soft,
        pooled=pooled,
        estimates=estimates,
    )
    return estimates, pooled
