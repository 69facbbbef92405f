"""What a step does besides the recurrence: its skip and gate, where it stores, and a decay for each element."""

import pickle

import numpy as np
from pytest import mark

import geru
from geru_conformance._rig import TYPES

pytestmark = mark.clause("skip-and-gate")

LAYOUTS_AND_SIZES = [(layout, size) for layout in ("row", "column", "view") for size in [(5, 3), (64, 128), (9, 1025)]]


def vectors(rig, shape, dtype="float32"):
    *batch, m, n = shape
    return {"x": rig.random((*batch, m), dtype)} | {k: rig.random((*batch, n), dtype) for k in ("y", "probe", "query")}


def test_a_known_skip_and_gate(rig):
    S, ones = rig.array([[1, 2], [3, 4]]), rig.array([1, 1])
    o = rig.call(geru.step, S, ones, ones, query=ones, skip=rig.array([10, 20]), gate=-2)
    assert rig.place.download(o).tolist() == [-30, -58]
    assert S.read().tolist() == [[2, 3], [4, 5]]


@mark.edges
@mark.parametrize(("layout", "matrix"), [*LAYOUTS_AND_SIZES, ("row", (4, 0))], ids=str)
def test_each_shape_of_skip_and_gate(rig, layout, matrix):
    m, S, arguments = matrix[0], rig.random((2, *matrix), layout=layout), vectors(rig, (2, *matrix))
    rig.step(S, **arguments, alpha=0.01, skip=rig.random((2, m), layout="stepped"), gate=rig.random((2, 1)))
    rig.step(S, **arguments, alpha=0.01, skip=rig.random(()), gate=rig.random(m, "float16"))


@mark.parametrize("dtype", TYPES)
def test_numbers_and_arrays_in_each_type(rig, dtype):
    number, arguments = 0.5 - 2j if dtype.startswith("complex") else -1.5, vectors(rig, (2, 8, 16), dtype)
    rig.step(rig.random((2, 8, 16), dtype), **arguments, skip=number, gate=rig.random((2, 8), dtype))
    rig.step(rig.random((2, 8, 16), dtype), **arguments, alpha=number, gate=number * 2)


def test_a_zero_gate_drops_nothing(rig):
    S, ones = rig.array([[np.inf], [1]]), rig.array([1])
    o = rig.call(geru.step, S, rig.array([0, 0]), ones, query=ones, gate=0.0)
    np.testing.assert_array_equal(rig.place.download(o), [np.nan, 0])


@mark.parametrize(("layout", "matrix"), LAYOUTS_AND_SIZES, ids=str)
def test_padding_outputs_zeros_whatever_skip_and_gate_hold(rig, layout, matrix):
    S, gate = rig.random((2, *matrix), layout=layout), rig.array([[np.nan], [2], [np.inf]])
    rig.step(S, **vectors(rig, (3, *matrix)), skip=1.0, gate=gate, index=rig.array([-1, 1, 2], "int32"))


@mark.clause("step")
@mark.edges
@mark.parametrize(("layout", "matrix"), LAYOUTS_AND_SIZES, ids=str)
def test_a_decay_for_each_element(rig, layout, matrix):
    S, arguments = rig.random((2, *matrix), layout=layout), vectors(rig, (2, *matrix))
    rig.step(S, **arguments, alpha=0.01, decay=rig.random(matrix, "float16"))
    rig.step(S, **arguments, alpha=0.01, decay=S)


@mark.clause("store")
@mark.edges
@mark.parametrize(("layout", "matrix"), LAYOUTS_AND_SIZES, ids=str)
def test_storing_in_other_slots(rig, layout, matrix):
    # Two entries read one slot. Then come one that stays, two that are not stored, and padding that names a slot.
    index, store = rig.array([1, 1, 2, 1, 4, -1], "int32"), rig.array([0, 5, 2, -1, 2**32, 3], "int64", "stepped")
    rig.step(rig.random((6, *matrix), layout=layout), **vectors(rig, (6, *matrix)), index=index, store=store)


@mark.clause("store")
@mark.parametrize("dtype", TYPES)
def test_a_known_store_in_each_type(rig, dtype):
    S, v = rig.array(np.arange(3)[:, None, None] * np.ones((2, 2)), dtype), rig.array([[1, 1]], dtype)
    rig.call(geru.step, S, v, v, index=rig.array([2], "int64"), store=rig.array([1], "int64"))
    assert S.read().astype(complex).sum((1, 2)).tolist() == [0, 12, 8]


@mark.clause("store")
@mark.edges
@mark.parametrize(("layout", "matrix"), LAYOUTS_AND_SIZES, ids=str)
def test_storing_nowhere(rig, layout, matrix):
    S, arguments = rig.random((3, *matrix), layout=layout), vectors(rig, (3, *matrix))
    for _ in range(2):
        rig.step(S, **arguments, store=False)
        rig.step(S, **arguments, store=False, index=rig.array([2, 2, 3], "int32"))
        rig.step(S, **arguments | {"query": None}, store=False)


@mark.clause("store")
def test_a_state_that_is_not_stored_may_be_read_only_and_overlap_itself(rig):
    S = rig.random((8, 16)).view(lambda host: np.broadcast_to(host, (3, 8, 16)))
    if isinstance(S.native, np.ndarray):
        S.native.flags.writeable = False
    rig.step(S, **vectors(rig, (3, 8, 16)), store=False)


@mark.clause("store")
def test_a_plan_keeps_its_numbers_and_that_it_stores_nowhere(rig):
    S, arguments = rig.random((2, 8, 16)), vectors(rig, (2, 8, 16))
    planned = rig.call(geru.plan, S, **arguments, skip=2, gate=0.5, store=False, op=geru.step)
    for plan in (planned, pickle.loads(pickle.dumps(planned))):

        def omitting(*args, skip, store, plan=plan, **kwargs):
            return plan(*args, **kwargs)

        rig.step(S, **arguments, skip=2, gate=-3.0, store=False, via=omitting)


#: For a state of shape (2, 6, 8): the error, words of its message, and the arguments to add.
BAD = {
    "skip without query": (ValueError, "skip .* query", lambda r, S: {"skip": 1.0}),
    "gate without query": (ValueError, "gate .* query", lambda r, S: {"gate": r(6)}),
    "a gate for each column": (ValueError, "gate has shape", lambda r, S: {"gate": r(8), "query": r(8)}),
    "a complex skip": (TypeError, "skip is complex", lambda r, S: {"skip": 1j, "query": r(8)}),
    "store without index": (ValueError, "needs index", lambda r, S: {"store": r(2, "int32")}),
    "store=True": (TypeError, "store must be", lambda r, S: {"store": True, "index": r(2, "int32")}),
    "store=0": (TypeError, "store must be", lambda r, S: {"store": 0}),
    "a floating store": (TypeError, "store has type", lambda r, S: {"store": r(2), "index": r(2, "int32")}),
    "a longer store": (ValueError, "store has shape", lambda r, S: {"store": r(3, "int32"), "index": r(2, "int32")}),
    "out inside the state": (ValueError, "overlaps", lambda r, S: {"store": False, "query": r(8), "out": S[..., 0]}),
    "a decay inside the state": (ValueError, "decay overlaps", lambda r, S: {"decay": S[1]}),
    "the pool as its decay": (ValueError, "decay overlaps", lambda r, S: {"decay": S, "index": r(2, "int32")}),
}


@mark.clause("errors")
@mark.parametrize("name", BAD)
def test_bad_arguments(rig, name):
    error, words, changes = BAD[name]
    S, x, y = rig.operands((2, 6, 8))
    with rig.raises(error, words, S):
        rig.call(geru.step, S, x, y, **changes(rig.random, S))
