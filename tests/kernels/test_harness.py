"""The harness catches what it claims to, and every kernel variant compiles for real cards."""

import subprocess

import numpy as np
import pytest

from bench.registers import all_variants, compile_variant
from mumi_gpu.kernels.devices import gpu
from tests.harness.emulator import KernelFault
from tests.helpers import assert_same_state, fit, snapshot

DOUBLE = """
extern "C" __global__ void twice(long long n, float* values) {
    if (threadIdx.x < n) values[threadIdx.x] *= 2;
}"""
FAULTS = {
    "wrong comparison": ("key > first", "key + 9999999 > first"),
    "missing bounds check": ("if (cell >= n_cells) return;", ""),
    "missing barrier": ("__syncthreads();\n    return Row", "return Row"),
    "divergent barrier": (
        "    __syncthreads();\n    return Row",
        "if (own) __syncthreads();\nreturn Row",
    ),
    "shared memory overrun": (
        "tile[feature * blockDim.x + place]",
        "tile[(feature + 1) * blockDim.x + place]",
    ),
}


def _compare_devices(X, y):
    models = [fit(X, y, name) for name in ("cpu", "gpu")]
    assert_same_state(*map(snapshot, models))
    np.testing.assert_array_equal(*(model.predict_proba(X) for model in models))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(emulated, monkeypatch, small, fault):
    _compare_devices(*small)
    sound = gpu.kernel_source
    assert FAULTS[fault][0] in sound("walk")
    monkeypatch.setattr(
        gpu, "kernel_source", lambda *a, **k: sound(*a, **k).replace(*FAULTS[fault])
    )
    gpu.card_of.cache_clear()
    with pytest.raises((KernelFault, AssertionError)):
        _compare_devices(*small)


def test_the_stand_in_refuses_what_cupy_would_misread(emulated):
    kernel, values = emulated.RawKernel(DOUBLE, "twice"), emulated.ones(4, np.float32)
    kernel((1,), (8,), (np.int64(4), values))
    assert values.tolist() == [2] * 4
    for arguments, message in [
        ((4, values), "must be long long"),
        ((np.int32(4), values), "must be long long"),
        ((np.int64(4), emulated.ones(4)), "must be float"),
        ((np.int64(2), values[::2]), "strided"),
        ((np.int64(1), np.ones(1, np.float32)), "host array"),
        ((values,), "takes 2 arguments"),
    ]:
        with pytest.raises(TypeError, match=message):
            kernel((1,), (8,), arguments)
    with pytest.raises(KernelFault, match="out-of-bounds"):
        kernel((1,), (8,), (np.int64(5), values))
    for mix in (
        lambda: values + np.ones(4),
        lambda: np.ones(4) + values,
        lambda: np.asarray(values),
    ):
        with pytest.raises(TypeError):
            mix()


def test_a_sum_or_a_function_that_a_card_would_round_its_own_way_fails(emulated):
    source = 'extern "C" __global__ void add(double* sum, double value) { BODY; }'
    add = emulated.RawKernel(source.replace("BODY", "atomicAdd(sum, value)"), "add")
    add((1,), (8,), (emulated.ones(1), np.float64(0.25)))
    with pytest.raises(KernelFault, match="depends on its order"):
        add((1,), (8,), (emulated.ones(1), np.float64(0.1)))
    with pytest.raises(subprocess.CalledProcessError):
        emulated.RawKernel(source.replace("BODY", "*sum = log2(value)"), "add")((1,), (1,), ())


def test_the_stand_in_counts_hidden_waits(emulated):
    values = emulated.arange(4)
    for call, n_waits in (
        (lambda: values[1:] + values[0], 0),
        (lambda: bool(values[0]), 1),
        (lambda: int(values.sum()), 1),
        (lambda: values[values > 1], 1),
        (lambda: emulated.bincount(values), 2),
    ):
        emulated.counts.clear()
        call()
        assert emulated.counts["waits"] == n_waits


def test_the_stand_in_sees_a_race_between_streams(emulated):
    first, second, early = emulated.Stream(), emulated.Stream(), emulated.ones(2)
    with first, pytest.raises(emulated.StreamRace):
        early + 1
    emulated.cuda.get_current_stream().synchronize()
    with first:
        late = early + 1
    with second, pytest.raises(emulated.StreamRace):
        late + 1


def test_the_stand_in_offers_nothing_that_cupy_lacks():
    real = pytest.importorskip("cupy", reason="CuPy is not installed")
    from tests.harness import cupy as stand_in

    assert all(hasattr(real, name) for name in stand_in.FUNCTIONS)
    assert all(hasattr(real.ndarray, name) for name in stand_in.METHODS + stand_in.PROPERTIES)
    assert all(hasattr(real.cuda, name) for name in vars(stand_in.cuda))
    assert all(hasattr(real.cuda.runtime, name) for name in vars(stand_in.cuda.runtime))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("file", "variant"), all_variants(), ids=str)
def test_kernels_compile_without_spills(file, variant, architecture):
    pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed")
    kernels = compile_variant(file, variant, architecture)
    assert len(kernels) == gpu.kernel_source(file).count("__global__")
    assert [kernel for kernel in kernels if kernel.spilled_bytes or kernel.stack_bytes] == []
