"""Odd shapes in calls so large that a backend may give them kernels of their own."""

import math

import numpy as np
from pytest import mark, param

import geru
from geru_conformance._arrays import Layout
from geru_conformance._lazy import Lazy as L

pytestmark = [mark.clause("layouts"), mark.slow]

#: Core counts a call as large from this size of the matrix on.
LARGE_BYTES = 8 << 20
BATCH_INNERMOST = Layout(order=(-3,), offset=1)
COLUMN = Layout(order=(-2, -1), offset=1)


def batch_of(matrix, dtype, entries=()):
    """The shape of a large batch with those first axes. Its count is odd, so that its last block has room to spare."""
    return *entries, math.ceil(LARGE_BYTES / math.prod((*entries, *matrix)) / np.dtype(dtype).itemsize) | 1, *matrix


def delta_rule(rig, batch, m, n, dtype):
    key, query = (rig.random((*batch, n), dtype, scale=n**-0.5) for _ in range(2))
    arguments = {"x": rig.random((*batch, m), dtype), "y": key, "alpha": rig.random(batch), "probe": key}
    return arguments | {"decay": rig.random((*batch, 1, n)), "query": query}


STATES = [
    param((7, 9), "float32", "offset", marks=mark.edges, id="tiny"),
    param((45, 83), "float16", "row", marks=mark.edges, id="odd"),
    param((43, 37), "bfloat16", COLUMN, id="column-major"),
    param((21, 601), "float32", "view", id="view"),
    param((5, 3), "complex128", "column", id="complex"),
    param((9, 16), "float16", "offset", marks=mark.edges, id="whole vectors, misaligned"),
    param((3, 3001), "float32", "view", id="long"),
    param((9, 39), "float32", BATCH_INNERMOST, marks=mark.edges, id="batch innermost"),
]


@mark.clause("step")
@mark.parametrize(("matrix", "dtype", "layout"), STATES)
def test_large_odd_steps(rig, matrix, dtype, layout):
    shape = batch_of(matrix, dtype)
    rig.step(rig.random(shape, dtype, layout), **delta_rule(rig, shape[:1], *matrix, dtype))


@mark.clause("scan")
@mark.parametrize(("matrix", "dtype", "layout"), STATES)
def test_scans(rig, matrix, dtype, layout):
    shape = batch_of(matrix, dtype, (3,))
    rig.scan(rig.random(shape, dtype, layout), **delta_rule(rig, (2, *shape[:2]), *matrix, dtype))


@mark.clause("step")
def test_a_misaligned_state_with_an_aligned_decay_for_each_element(rig):
    shape = batch_of((9, 16), "float32")
    arguments = delta_rule(rig, shape[:1], 9, 16, "float32") | {"decay": rig.random(shape)}
    rig.step(rig.random(shape, layout="offset"), **arguments)


@mark.parametrize(
    "tokens", [param((), id="step", marks=mark.clause("store")), param((2,), id="scan", marks=mark.clause("scan"))]
)
@mark.parametrize("matrix", [(7, 9), (45, 83)], ids=str)
def test_a_pool_with_padding(rig, matrix, tokens):
    """Every third entry is padding, and has NaN for `x`. The others write to other slots, or outside the pool."""
    entries, heads, m, n = batch_of(matrix, "float32", (7,))
    index = np.where(np.arange(entries) % 3 == 1, -1, rig.generator.permutation(entries))
    store = np.broadcast_to(entries + np.arange(entries), (*tokens, entries))
    arguments = delta_rule(rig, (*tokens, entries, heads), m, n, "float32")
    arguments["x"].host[..., index < 0, :, :] = np.nan
    arguments["x"].memory.push()
    arguments |= {"index": rig.array(index, "int32"), "store": rig.array(store, "int64"), "skip": 1.5}
    rig.step(rig.random((2 * entries - 1, heads, m, n)), **arguments, op="scan" if tokens else "step")


@mark.clause("batch-invariance")
@mark.parametrize(("matrix", "dtype", "layout"), [state for state in STATES if state.id != "complex"])
def test_the_same_bits_as_one_entry_alone(rig, matrix, dtype, layout):
    rig.needs_promise("batch-invariance")
    (entries, m, n), results = batch_of(matrix, dtype), []
    arrays = [rig.random((entries, size), dtype) for size in (m, n, n)]
    states = rig.random((entries, m, n), dtype).host
    for first in (0, entries - 1):
        S = rig.array(states, dtype, layout)
        x, key, query = (L(array.view(lambda host, first=first: host[first:])) for array in arrays)
        rest = {"decay": 0.5, "probe": key.l2norm(), "query": query}
        o = rig.call(geru.step, S.view(lambda host, first=first: host[first:]), x, key.l2norm(), **rest)
        results.append((rig.place.download(o)[-1].tobytes(), S.read()[-1].tobytes()))
    assert results[0] == results[1]


@mark.clause("batch-invariance")
def test_a_scan_has_the_same_bits_in_a_batch_that_fills_the_card(rig):
    rig.needs_promise("batch-invariance")
    (entries, m, n), results = batch_of((128, 128), "float32"), []
    arrays = [rig.random((2, entries, size), scale=n**-0.5) for size in (m, n, n)]
    states = rig.random((entries, m, n)).host
    for first in (0, entries - 1):
        S = rig.array(states[first:])
        x, key, query = (array.view(lambda host, first=first: host[:, first:]) for array in arrays)
        o = rig.call(geru.scan, S, x, key, decay=0.5, probe=key, query=query)
        results.append((rig.place.download(o)[:, -1].tobytes(), S.read()[-1].tobytes()))
    assert results[0] == results[1]


@mark.parametrize(
    ("matrix", "dtype", "layout", "other"),
    [
        param((23, 137), "float16", "offset", "row", marks=mark.edges),
        ((39, 21), "bfloat16", "column", "offset"),
        ((53, 17), "float32", "view", "column view"),
        ((1031, 1100), "complex64", "column view", "view"),
        ((1031, 1100), "float16", "view", "row"),
    ],
    ids=str,
)
def test_large_odd_updates(rig, matrix, dtype, layout, other):
    shape = batch_of(matrix, dtype)
    A, x, y = rig.operands(shape, dtype, layout)
    rig.update(A, x, y, 0.5)
    rig.update(A, x, y, 0.5, out=rig.output(shape, dtype, other))
    rig.update(rig.array(np.full(shape, np.nan), dtype, layout), x, y, beta=0.0, out=rig.output(shape, dtype, other))


@mark.clause("reduce")
@mark.parametrize("layout", ["offset", "column"])
@mark.parametrize("matrix", [(15, 13), (1301, 1701)], ids=str)
def test_sums(rig, matrix, layout):
    shape = batch_of(matrix, "float32")
    steps = [("residual", rig.random(shape, "float16")), ("reduce", "max", rig.output(shape[:-1])), ("quantize", 0.1)]
    rig.update(*rig.operands(shape, layout=layout), out=rig.output(shape, "int8", layout), steps=steps)


@mark.clause("reduce")
@mark.parametrize(("layout", "other"), [("row", "column"), ("column", "row")])
def test_sums_of_low_matrices_whose_out_lies_the_other_way(rig, layout, other):
    shape = batch_of((64, 256), "float32")
    steps = [("reduce", "sum", rig.output(shape[:-1]))]
    rig.update(*rig.operands(shape, layout=layout), out=rig.output(shape, "float32", other), steps=steps)


@mark.clause("rank-k")
@mark.parametrize(
    ("matrix", "k", "dtype", "layout"),
    [
        ((3, 7), 2, "float16", "column"),
        ((5, 13), 8, "float32", "view"),
        ((27, 27), 3, "complex64", "row"),
        ((64, 50), 5, "float64", BATCH_INNERMOST),
        ((1031, 2100), 4, "float32", "view"),
    ],
    ids=str,
)
def test_a_small_k(rig, matrix, k, dtype, layout):
    shape = batch_of(matrix, dtype)
    A, factors = rig.random(shape, dtype, layout), rig.factors(shape, k, dtype, ("column", "offset"))
    rig.update(A, *factors, 0.5, op="rank_k", conjugate=True)
    if dtype != "complex64":
        rig.update(A, *factors, 0.5, op="rank_k", steps=[("reduce", "mean", rig.output(shape[:-1], dtype))])
