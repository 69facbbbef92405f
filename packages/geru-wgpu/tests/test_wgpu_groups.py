"""Several small matrices in one block, each with a group of threads of its own."""

import re

import pytest
from pytest import mark

import geru
from geru_conformance._rig import Rig
from geru_wgpu._place import WgpuPlace

#: No count of groups divides it, so the last block has some past the end.
ENTRIES = 37


@pytest.fixture(params=["every feature", "no subgroups", "small bindings"])
def rig(request, rig_on):
    if request.param == "every feature":
        return Rig("wgpu", WgpuPlace(), may_refuse=False)
    if request.param == "no subgroups":
        return rig_on("standard")
    return rig_on("small bindings", {"max-storage-buffer-binding-size": 4096})


def is_grouped(plan):
    return re.search(r"\d+ groups of", plan.source()) is not None


@mark.parametrize(
    ("m", "n", "dtype", "layout"), [(8, 8, "float32", "row"), (5, 7, "float16", "row"), (6, 12, "float32", "column")]
)
def test_a_step(rig, m, n, dtype, layout):
    S, x, y = rig.operands((ENTRIES, m, n), dtype, layout)
    assert is_grouped(rig.call(geru.plan, S, x, y, probe=y, query=y, op=geru.step))
    rig.step(S, x, y, probe=y, query=y)


def test_each_group_has_its_own_slot_or_is_padding(rig):
    S, x, y = rig.random((2 * ENTRIES, 4, 8)), rig.random((ENTRIES, 4)), rig.random((ENTRIES, 8))
    index = rig.array([-1 if k % 5 == 2 else 2 * k for k in reversed(range(ENTRIES))], "int32")
    for store in (None, rig.array([-1 if k % 7 == 3 else 2 * k + 1 for k in range(ENTRIES)], "int64")):
        assert is_grouped(rig.call(geru.plan, S, x, y, query=y, index=index, store=store, op=geru.step))
        rig.step(S, x, y, query=y, index=index, store=store)


def test_an_update_with_sums(rig):
    (A, x, y), sums = rig.operands((ENTRIES, 4, 16)), rig.output((ENTRIES, 4))
    assert is_grouped(rig.call(geru.plan, A, x, y, epilogue=geru.Epilogue().reduce("sum", sums.native)))
    rig.update(A, x, y, steps=[("reduce", "sum", sums)])
