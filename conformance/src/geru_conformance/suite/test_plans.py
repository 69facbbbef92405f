"""Naming a backend, plans and tuning."""

import gc
import weakref

import numpy as np
import pytest
from pytest import mark

import geru

pytestmark = mark.clause("plans")


@mark.clause("choice")
@mark.required
def test_ways_to_name_the_backend(rig, monkeypatch):
    operands = [array.native for array in rig.operands((2, 3))]
    assert geru.backends()[rig.backend].available
    assert geru.plan(*operands, backend=rig.backend).backend == rig.backend
    monkeypatch.setenv("GERU_BACKEND", "no-such-backend")
    with geru.use(rig.backend):
        assert geru.plan(*operands).backend == rig.backend
    with pytest.raises(ValueError, match="no-such-backend"):
        geru.geru(*operands)
    monkeypatch.setenv("GERU_BACKEND", rig.backend)
    assert geru.plan(*operands).backend == rig.backend


@mark.required
def test_planning_changes_nothing_and_remembers_numbers(rig):
    A, x, y = rig.array(np.zeros((2, 3))), rig.array([1, 2]), rig.array([3, 4, 5])
    with rig.checking([A, x, y]):
        plan = rig.call(geru.plan, A, x, y, 0.5)
    assert plan(A.native, x.native, y.native) is A.native
    assert (A.read() == [[1.5, 2, 2.5], [3, 4, 5]]).all()
    assert plan.source().strip()
    rig.update(*rig.operands((2, 3)), -3.0, via=plan)


@mark.required
def test_a_plan_keeps_no_arrays(rig):
    operands = [array.native for array in rig.operands((2, 3))]
    plan = rig.call(geru.plan, *operands)
    plan(*operands)
    references = [weakref.ref(operand) for operand in operands]
    del operands
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@mark.required
def test_arrays_that_do_not_fit_are_refused(rig):
    plan = rig.call(geru.plan, *rig.operands((8, 8)))
    for case in [
        ((8, 12),),
        ((8, 8), "float64" if rig.place.has("float64") else "float16"),
        ((8, 8), "float32", "column"),
    ]:
        operands = rig.operands(*case)
        with rig.raises(ValueError, "in the plan", *operands):
            plan(*(operand.native for operand in operands))


def test_a_plan_follows_arrays_to_another_alignment(rig):
    plan = rig.call(geru.plan, *rig.operands((8, 256)))
    rig.update(rig.random((8, 256), layout="offset"), rig.random(8), rig.random(256, layout="offset"), via=plan)


def test_plans_of_an_epilogue_and_of_a_step(rig):
    A, x, y = rig.operands((2, 8, 16))
    plan = rig.call(geru.plan, A, x, y, epilogue=geru.Epilogue().scale(2.0).relu())
    rig.update(A, x, y, steps=[("scale", -3.0), ("relu",)], via=plan)
    with rig.raises(ValueError, "in the plan", A):
        plan(A.native, x.native, y.native)
    plan = rig.call(geru.plan, A, x, y, op=geru.step, decay=0.5, query=y)
    rig.step(A, x, y, decay=0.5, query=y, via=lambda *args, decay, **kwargs: plan(*args, **kwargs))


@mark.required
def test_tuning_leaves_the_arrays_alone(rig):
    A, x, y = rig.operands((3, 24))
    with rig.checking([A, x, y]):
        plan = rig.call(geru.tune, A, x, y, progress=False)
    assert plan.backend == rig.backend
    rig.update(A, x, y, via=plan)
    rig.update(A, x, y)


@mark.slow
@mark.parametrize("op", ["step", "epilogue"])
def test_tuning_the_other_calls(rig, op):
    A, x, y = rig.operands((3, 2, 24))
    rest = {"op": geru.step, "query": y, "index": rig.array([2, 0, -1], "int32", "stepped")}
    if op == "epilogue":
        rest = {"epilogue": geru.Epilogue().bias(y[0, :].native).reduce("sum", x.native)}
    with rig.checking([A, x, y]):
        assert rig.call(geru.tune, A, x, y, progress=False, **rest).backend == rig.backend
