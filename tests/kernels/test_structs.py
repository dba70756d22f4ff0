"""A kernel's arguments go by name, and are checked against its one description."""

import numpy as np
import pytest

from bench.machine_code import all_kernels
from mumi_gpu.kernels import Cpu, Gpu
from mumi_gpu.kernels.devices import transfers
from mumi_gpu.kernels.devices.structs import Struct
from mumi_gpu.kernels.rows import DRAW_ROWS


def test_a_struct_is_declared_with_the_sizes_that_it_names():
    struct = Struct("Vote", soft="bool", keys="const Key[n_rows, _]", shares="double[n_rows]")
    assert " ".join(struct.declaration().split()) == (
        "struct Vote { bool soft; const Key* keys; double* shares; i64 n_rows; }; "
        "static_assert(sizeof(Vote) == 32);"
    )
    assert struct.width_macros() == {"KEY_BYTES"}
    with pytest.raises(ValueError, match="does not declare"):
        Struct("Vote", keys="short[]")


@pytest.mark.parametrize("kernel", all_kernels(), ids=lambda kernel: kernel.name)
def test_every_argument_of_a_numba_kernel_is_described(kernel):
    assert set(kernel.parameters) <= kernel.struct.fields.keys()


def test_wrong_arguments_are_refused_before_any_launch(emulated):
    right = {
        "seeds": emulated.ones(2, np.uint64),
        "row_keys": emulated.ones(4, np.uint64),
        "rates": emulated.ones(4),
        "misses": emulated.ones(4),
        "draws": emulated.empty((2, 4), np.int32),
    }
    for wrong, message in [
        ({"seeds": right["row_keys"], "row_keys": right["seeds"]}, "has n_rows = 4"),
        ({"rates": emulated.ones(4, np.float32)}, "must hold double"),
        ({"rates": emulated.ones(8)[::2]}, "strided"),
        ({"rates": np.ones(4)}, "host array"),
        ({"chances": right["rates"]}, "takes"),
    ]:
        with pytest.raises(TypeError, match=message):
            Gpu().run(DRAW_ROWS, (2, 4, 0), **right | wrong)
    assert not emulated.launches
    Gpu().run(DRAW_ROWS, (2, 4, 0), **dict(reversed(right.items())))
    assert not right["draws"].get().any()


def test_arrays_of_any_kind_cross_together(cupy):
    arrays = [np.arange(3, dtype=np.int8), np.eye(3)[:, 1], np.zeros((0, 2)), np.ones((2, 3), bool)]
    for device in (Cpu(), Gpu()):
        sent = device.upload(*arrays)
        assert all(array.flags.c_contiguous for array in sent)
        for found, expected in zip(device.fetch(*device.upload(*sent)), arrays, strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_counters_start_at_zero_and_outlast_their_board(cupy, monkeypatch):
    monkeypatch.setattr(transfers, "_BOARD_BYTES", 256)
    device, counters = Gpu(), []
    monkeypatch.setattr(device.card, "counters", transfers.CounterBoard(cupy))
    for number in range(40):
        counters.append(device.counters(1 + number % 9, (np.int32, np.uint64)[number % 2]))
        counters[-1] += number
        for some in (counters[-2:], counters):
            values = [set(each.tolist()) for each in device.fetch(*some)]
            assert values == [{n} for n in range(number + 1 - len(some), number + 1)]
