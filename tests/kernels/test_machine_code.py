"""The kernels compile for real cards, round as the CPU does, and never spin."""

import pytest

from bench.machine_code import UNWANTED, all_variants, inspect
from mumi_gpu.kernels.devices.launching import OPTIONS, kernel_source
from tests.harness.emulator import kernel_names

pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed")
pytestmark = pytest.mark.slow

PLANTED = """
extern __shared__ double sums[];
extern "C" __global__ void planted(double* values, float* sizes) { BODY; }"""


def _faults(usages):
    return {(usage.kernel, name) for usage in usages for name in UNWANTED if getattr(usage, name)}


def _builds():
    """A file's first and last variants have every macro at its least and at its greatest value.

    The grower is nearest to running out of registers, so all its variants are built.
    `python -m bench.machine_code` checks every variant of every file.
    """
    variants = all_variants()
    firsts = list(dict(reversed(variants)).items())
    lasts = list(dict(variants).items())
    for_h100 = [each for each in variants if each in firsts + lasts or each[0] == "grow"]
    return [(*each, "sm_90") for each in for_h100] + [(*each, "sm_80") for each in firsts]


@pytest.mark.parametrize(("file", "variant", "architecture"), _builds(), ids=str)
def test_kernels_neither_spill_nor_fuse_nor_spin(file, variant, architecture):
    source = kernel_source(file, **variant)
    usages = inspect(source, architecture)
    assert {usage.kernel for usage in usages} == set(kernel_names(source))
    assert not _faults(usages)


@pytest.mark.parametrize(
    ("body", "options", "fault"),
    [
        ("values[0] = values[1] * values[2] + values[3]", ("--std=c++17",), "fused"),
        ("values[0] = fma(values[1], values[2], values[3])", OPTIONS, "fused"),
        ("values[0] = atomicAdd(sums + threadIdx.x, values[1])", OPTIONS, "spinning"),
        ("sizes[0] = fabsf(sizes[1])", OPTIONS, "flushing"),
    ],
)
def test_a_planted_instruction_is_found(body, options, fault):
    assert _faults(inspect(PLANTED.replace("BODY", body), "sm_90", options)) == {("planted", fault)}
