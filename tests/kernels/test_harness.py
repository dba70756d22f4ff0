"""The harness catches what it claims to."""

import subprocess

import numpy as np
import pytest

from mumi_gpu.kernels.devices import gpu, launching
from tests.harness import races
from tests.harness.emulator import KernelFault
from tests.helpers import assert_same_state, fit, snapshot

DOUBLE = """
extern "C" __global__ void twice(long long n, float* values) {
    if (threadIdx.x < n) values[threadIdx.x] *= 2;
}"""
# Each has a kernel file, some of its text, what replaces that, and the complaint.
FAULTS = {
    "wrong comparison": ("walk", "key > first", "key + 9999999 > first", "not equal"),
    "missing bounds check": ("walk", "if (cell >= args.n_threads) return;", "", "out-of-bounds"),
    "missing barrier": (
        "walk",
        "__syncthreads();\n    return Row",
        "return Row",
        "a race on shared memory",
    ),
    "divergent barrier": (
        "walk",
        "    __syncthreads();\n    return Row",
        "if (own) __syncthreads();\nreturn Row",
        "different barriers",
    ),
    "shared memory overrun": (
        "walk",
        "tile[feature * blockDim.x + place]",
        "tile[(feature + 1) * blockDim.x + place]",
        "out-of-bounds",
    ),
    "a plain add for an atomic in global memory": (
        "leaf_index",
        "atomicAdd(args.cursors + args.leaves[cell], n_entries + is_padded)",
        "args.cursors[args.leaves[cell]] += n_entries + is_padded",
        "a race on cursors",
    ),
    "a plain add for an atomic in shared memory": (
        "edit",
        "atomicAdd(n_children, n_own)",
        "(*n_children += n_own) - n_own",
        "a race on shared memory",
    ),
    "a plain add by one thread of each block": (
        "grow",
        "atomicAdd(args.next_queue.n_nodes, 1)",
        "(*args.next_queue.n_nodes)++",
        "a race on next_queue.n_nodes",
    ),
}
TICKETS = """
extern "C" __global__ void take_tickets(int* n_taken, int* takers) {
    takers[atomicAdd(n_taken, 1)] = blockIdx.x * blockDim.x + threadIdx.x;
}"""


def _compare_devices(X, y):
    models = [fit(X, y, name, n_estimators=4) for name in ("cpu", "gpu")]
    for model in models:
        model.unlearn(X[0], y[0])
    np.testing.assert_array_equal(*(model.predict_proba(X) for model in models))
    assert_same_state(*map(snapshot, models))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(emulated, monkeypatch, small, fault):
    _compare_devices(*small)
    (faulty_file, old, new, complaint), sound = FAULTS[fault], launching.kernel_source
    assert old in sound(faulty_file)

    def planted(file, **macros):
        source = sound(file, **macros)
        return source.replace(old, new) if file == faulty_file else source

    monkeypatch.setattr(launching, "kernel_source", planted)
    gpu.card_of.cache_clear()
    with pytest.raises((KernelFault, AssertionError), match=complaint):
        _compare_devices(*small)


def test_blocks_and_threads_run_in_a_new_order_each_time(emulated):
    orders = []
    for _ in range(2):
        takers = emulated.empty(16 * 32, np.int32)
        emulated.RawKernel(TICKETS, "take_tickets")(
            (16,), (32,), (emulated.zeros(1, np.int32), takers)
        )
        orders.append(takers.get().reshape(16, 32))
    for order in (orders[0][:, 0] // 32, orders[0][0] % 32):
        assert set(np.sign(np.diff(order))) == {-1, 1}
    assert not np.array_equal(*orders)


def test_a_race_is_allowed_only_in_the_way_that_is_listed(emulated, monkeypatch):
    source = 'extern "C" __global__ void flag(int* cell) { BODY; }'
    allowed = races.Allowed({"write/write"}, "Every writer stores 1.")

    def launch(body):
        kernel = emulated.RawKernel(source.replace("BODY", body), "flag")
        kernel((2,), (1,), (emulated.zeros(1, np.int32),))

    with pytest.raises(KernelFault, match="write/write"):
        launch("*cell = 1")
    monkeypatch.setitem(races.ALLOWED, ("flag", "argument 0"), allowed)
    launch("*cell = 1")
    with pytest.raises(KernelFault, match=r"\(read/write\)"):
        launch("*cell += 1")


def test_the_stand_in_holds_memory_while_any_view_lives(emulated):
    before = emulated.memory.used
    view = emulated.zeros(1000, np.uint8)[:10].reshape(2, 5)
    assert emulated.memory.used == before + 1000
    copy = view.copy()
    del view
    assert emulated.memory.used == before + copy.nbytes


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
