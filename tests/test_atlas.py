"""All of the atlas that needs no GPU, on CPU tensors of a tiny size."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from pytest import mark

from asv_bench.atlas import eager, report
from asv_bench.atlas.check import WrongResult, check
from asv_bench.atlas.draw import EPILOGUES, OPERATIONS, draw
from asv_bench.atlas.measure import Bench
from asv_bench.atlas.traffic import sectors, traffic
from asv_bench.suite.operands import Layout, Operand, memory_of
from asv_bench.suite.ordinary import StepCall, UpdateCall
from asv_bench.suite.table import EXAMPLES

CALLS = draw(seed=0, count=300)
TINY = [call.shrunk(12) for call in CALLS]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_seed_decides_the_calls_after_the_examples():
    assert CALLS[:9] == EXAMPLES
    assert draw(0, 50) == CALLS[:50]
    assert not set(draw(1, 50)[9:]) & set(CALLS)


def test_the_calls_are_large_and_of_every_kind():
    assert len({call.name for call in CALLS}) == 300
    assert min(call.size for call in CALLS[9:]) >= 128 << 20
    assert {call.op for call in CALLS} == set(OPERATIONS)
    assert {call.epilogue for call in CALLS if isinstance(call, UpdateCall)} == set(EPILOGUES)


def test_every_call_passes_the_check():
    for call in TINY:
        check(call, functools.partial(call.run, "torch"), call.arrays("cpu"))


def test_eager_torch_does_the_same_work():
    for call in TINY:
        ours = call.arrays("cpu")
        theirs = {name: array.clone() for name, array in ours.items()}
        call.run("torch", **ours)
        eager.run(call, **theirs)
        for name, array in ours.items():
            expected, got = (
                own.float().cdouble() if own.itemsize == 1 else own.cdouble() for own in (array, theirs[name])
            )
            assert (got - expected).norm() <= 0.1 * expected.norm(), (call.name, name)


@mark.parametrize("error", [0.25, math.nan])
def test_one_wrong_element_in_any_output_fails_the_check(error):
    def run_wrongly(call, name, **arrays):
        call.run("torch", **arrays)
        last = arrays[name][(-1,) * arrays[name].ndim]
        last.copy_(torch.tensor(last.item() + error * (1 + abs(last.item()))))

    for call in TINY[:60]:
        for name in [name for name, operand in call.operands().items() if operand.is_written]:
            with pytest.raises(WrongResult, match=rf"^{name}\[.*should be"):
                check(call, functools.partial(run_wrongly, call, name), call.arrays("cpu"))


def test_a_write_to_the_padding_fails_the_check():
    call = UpdateCall("geru", (3, 5), layout=Layout(padding=1))

    def run_too_far(**arrays):
        call.run("torch", **arrays)
        memory_of(arrays["A"])[5] = 0

    with pytest.raises(WrongResult, match="between the elements of A"):
        check(call, run_too_far, call.arrays("cpu"))


@mark.parametrize(
    ("layout", "strides"),
    [
        (Layout(), (15, 5, 1)),
        (Layout("column", padding=1), (20, 1, 4)),
        (Layout("batch"), (1, 10, 2)),
        (Layout(stride=2, offset=3), (30, 10, 2)),
    ],
)
def test_tensors_have_their_layout(layout, strides):
    tensor = Operand((2, 3, 5), "float32", layout, own_axes=2).random("cpu")
    assert (tensor.stride(), tensor.storage_offset()) == (strides, layout.offset)


@mark.parametrize(
    ("operand", "count"),
    [
        (Operand((16,), "float32"), 2),
        (Operand((16,), "float32", Layout(offset=1)), 3),  # bytes 4 to 67
        (Operand((16,), "float32", Layout(stride=2)), 4),
        (Operand((5,), "complex128", Layout(stride=3)), 5),  # 48 bytes apart, so each has its own
        (Operand((1000, 96), "bfloat16", Layout(padding=4), 2), 6250),  # gaps of 8 bytes spare none of 200,000
        (Operand((1000, 8), "float32", Layout(padding=8), 2), 1000),  # every other one
        (Operand((4, 3), "float32", Layout(padding=11), 2), 5),  # rows at 0, 56, 112 and 168: the second straddles
    ],
)
def test_sectors_worked_out_by_hand(operand, count):
    assert sectors(operand) == count


def test_sectors_agree_with_a_list_of_every_address():
    layouts = itertools.starmap(Layout, itertools.product(["row", "column", "batch"], [0, 3, 21], [0, 5], [1, 3]))
    for layout, dtype in itertools.product(layouts, ["float16", "complex128"]):
        operand = Operand((3, 37, 5), dtype, layout, own_axes=2)
        addresses = (layout.offset + np.indices(operand.shape).T @ operand.strides) * np.dtype(dtype).itemsize
        assert sectors(operand) == len(np.unique(addresses // 32))


def test_traffic_counts_each_read_and_each_write():
    assert traffic(UpdateCall("geru", (8, 16))) == 2 * 512 + 32 + 64
    assert traffic(UpdateCall("geru", (8, 16), out=Layout(), epilogue=("quantize",))) == 512 + 128 + 32 + 64
    assert traffic(StepCall("step", (8, 16), probe="y", has_query=True)) == 2 * 512 + 2 * 32 + 2 * 64


def test_a_failure_is_recorded_and_the_rest_are_reported():
    bench = Bench("cpu", roof=1120, timer=lambda run, sets: 1.25)
    calls = [UpdateCall("geru", (8, 16)), UpdateCall("syr", (8, 16)), UpdateCall("geru", (8, 16), out=Layout())]
    results = {"card": "a CPU", "roof": bench.roof, "seed": 0, "count": 3, "backends": ["torch"]}
    results["cases"] = [bench.measure(call, ["torch"]) for call in calls]

    (failure,) = report.failures(results)
    assert failure.startswith("torch failed on syr 8×16")
    text = report.text(results, worst=1)
    assert "0.80  geru 8×16 float32 row-major\n" in text
    assert "| torch | 2 | 0.80 | 0.80 |" in text
