"""Shapes and layouts that are slow unless a backend treats them specially, and so may have code of their own."""

import numpy as np
from pytest import mark

import geru
from geru_conformance._arrays import Layout
from geru_conformance._lazy import Lazy as L

pytestmark = mark.clause("layouts")


@mark.edges
@mark.parametrize(
    ("shape", "dtype"),
    [
        ((136, 144), "bfloat16"),
        ((2, 70, 131), "float16"),
        ((72, 132), "float32"),
        ((67, 35), "complex64"),
        ((35, 40), "complex128"),
        ((700, 7), "float32"),
        ((3, 1100), "float16"),
    ],
    ids=str,
)
@mark.layouts
def test_out_lies_the_other_way(rig, shape, dtype):
    rig.update(*rig.operands(shape, dtype, "column"), 0.5, out=rig.output(shape, dtype))


@mark.edges
@mark.parametrize("layout", ["batch first", Layout(order=(-2, -1), steps=(-2, 1))], ids=["batch first", "backwards"])
@mark.layouts
def test_a_lies_along_another_axis_than_out(rig, layout):
    shape = (40, 35, 37)
    A, x, y = rig.operands(shape, layout=layout)
    rig.update(A, x, y, out=rig.output(shape))
    rig.update(rig.array(np.full(shape, np.nan), layout=layout), x, y, beta=0.0, out=rig.output(shape))


@mark.clause("epilogue")
@mark.edges
@mark.parametrize("reduces", [False, True], ids=["alone", "summed"])
@mark.parametrize(("own", "other"), [("row", "column"), ("column", "row")])
@mark.layouts
def test_three_operands_lie_the_other_way(rig, own, other, reduces):
    shape = (76, 1300) if reduces else (76, 130)
    steps = [("residual", rig.random(shape, "float64", other)), ("scale", rig.random(shape, "float16", other))]
    steps += [("reduce", "sum", rig.output(shape[0]))] * reduces
    rig.update(*rig.operands(shape, layout=other), out=rig.output(shape, layout=own), steps=steps)


@mark.edges
@mark.parametrize("dtype", ["float16", "float32"])
@mark.parametrize(("columns", "padding"), [(96, 4), (95, 6), (50, 2), (13, 2), (6, 4), (300, 3)])
@mark.layouts
def test_narrow_views(rig, columns, padding, dtype):
    A, x, y = rig.operands((250, columns), dtype, Layout(padding=padding))
    rig.update(A, x, y, 0.5)
    rig.update(A, x, y, 0.5, steps=[("reduce", "max", rig.output(250))])


@mark.edges
@mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
@mark.parametrize("shape", [(70, 1021), (2, 19, 4093)], ids=str)
@mark.layouts
def test_long_rows_that_start_anywhere_in_a_cache_line(rig, shape, dtype):
    rig.update(*rig.operands(shape, dtype, Layout(padding=2, offset=3)), 0.5)


@mark.slow
@mark.parametrize("dtype", ["bfloat16", "complex64"])
def test_a_large_matrix_with_scattered_vectors(rig, dtype):
    shape = (1031, 64, 65)
    rig.update(*rig.operands(shape, dtype, "batch first"), 0.5j if dtype == "complex64" else 0.5, op="gerc")


@mark.clause("reduce")
@mark.slow
def test_long_sums_with_scattered_vectors(rig):
    m, n = 24, 90_001
    y, bias = rig.random(n, layout=Layout(steps=(5,))), rig.random(n, "float16", Layout(steps=(-3,)))
    rig.update(rig.random((m, n)), rig.random(m), y, steps=[("bias", bias), ("reduce", "mean", rig.output(m))])


def plain(rig, shape, dtype):
    *batch, m, n = shape
    vectors = {name: rig.random((*batch, n), dtype, scale=n**-0.5) for name in ("y", "probe", "query")}
    return vectors | {"x": rig.random((*batch, m), dtype), "alpha": rig.random(batch), "decay": 0.5}


def layer(arrays):
    """With two norms, a gate on the decay, and a result that is more than a sum."""
    x, key, query, decay = arrays
    key, decay = L(key).l2norm(), L(decay).sigmoid()
    return {"x": x, "y": key, "decay": decay, "probe": key, "query": L(query).l2norm(), "skip": x, "gate": L(x).silu()}


def arrays_of_a_layer(rig, entries, m, n):
    return [rig.random((entries, *size)) for size in [(m,), (n,), (n,), (1, 1)]]


@mark.clause("step")
@mark.edges
@mark.parametrize("layout", ["row", "column"])
@mark.parametrize(
    ("matrix", "dtype"),
    [((8, 8), "float32"), ((3, 5), "complex128"), ((33, 17), "float16"), ((6, 12), "bfloat16")],
    ids=str,
)
def test_steps_on_many_small_matrices(rig, matrix, dtype, layout):
    shape = (37, 3, *matrix)
    rig.step(rig.random(shape, dtype, layout), **plain(rig, shape, dtype))


@mark.clause("step")
@mark.edges
@mark.parametrize("layout", ["row", "column"])
@mark.parametrize(
    ("shape", "dtype"), [((2, 5, 17_001), "float32"), ((36, 5000), "float16"), ((3, 9001), "complex128")], ids=str
)
def test_steps_on_a_few_long_rows(rig, shape, dtype, layout):
    S, arguments = rig.random(shape, dtype, layout), plain(rig, shape, dtype)
    rig.step(S, **arguments)
    rig.step(S, **arguments | {"probe": None, "query": None})


@mark.clause("step")
@mark.slow
@mark.parametrize("dtype", ["bfloat16", "float32"])
def test_steps_on_rows_of_over_a_mebibyte(rig, dtype):
    shape = (5, 524_301)
    rig.step(rig.random(shape, dtype), **plain(rig, shape, dtype))


@mark.clause("rank-k")
@mark.slow
@mark.parametrize(("shape", "k"), [((2051, 33, 32), 6), ((1024, 41, 57), 3)], ids=str)
def test_a_thin_product_into_a_large_batch_that_is_innermost(rig, shape, k):
    entries, m, n = shape
    A, X, Y = rig.random(shape, layout="batch first"), rig.random((entries, m, k)), rig.random((entries, n, k))
    rig.update(A, X, Y, op="rank_k")
    rig.update(A, X, Y, op="rank_k", steps=[("reduce", "sum", rig.output((entries, m)))])


@mark.clause("rank-k")
@mark.slow
@mark.parametrize(("shape", "dtype"), [((67_001, 9, 7), "bfloat16"), ((45, 131, 187), "complex64")], ids=str)
def test_two_terms_into_an_out_whose_batch_is_innermost(rig, shape, dtype):
    entries, m, n = shape
    X, Y = rig.random((entries, m, 2), dtype), rig.random((entries, n, 2), dtype)
    rig.update(rig.random(shape, dtype), X, Y, op="rank_k", out=rig.output(shape, dtype, "batch first"))


@mark.clause("rank-k")
@mark.slow
def test_two_terms_on_a_large_matrix_of_odd_width(rig):
    X, Y = rig.random((2047, 2), "float16"), rig.random((2051, 2), "float16")
    rig.update(rig.random((2047, 2051), "float16"), X, Y, op="rank_k")


@mark.clause("step")
@mark.edges
@mark.parametrize("shape", [(2, 51, 301), (2, 131, 1000)], ids=str)
def test_steps_down_the_columns_of_an_odd_16_bit_state(rig, shape):
    rig.step(rig.random(shape, "bfloat16", "column"), **plain(rig, shape, "bfloat16"))


@mark.clause("step")
@mark.edges
@mark.parametrize(
    ("shape", "dtype"), [((2, 19, 601), "float64"), ((2, 21, 333), "complex128"), ((2, 21, 555), "complex128")], ids=str
)
def test_steps_down_long_columns_of_wide_elements(rig, shape, dtype):
    S, arguments = rig.random(shape, dtype, "column"), plain(rig, shape, dtype)
    rig.step(S, **arguments)
    rig.step(S, **arguments | {"probe": None})


@mark.clause("lazy")
@mark.edges
@mark.parametrize("layout", ["row", "column"])
@mark.parametrize(("entries", "m", "n"), [(70, 4, 8), (4, 4, 20_000)])
def test_small_or_long_matrices_in_a_pool(rig, entries, m, n, layout):
    """Every third entry is padding. The others write to other slots, one of which is outside the pool."""
    index = np.where(np.arange(entries) % 3 == 1, -1, rig.generator.permutation(entries))
    slots = {"index": rig.array(index, "int32"), "store": rig.array(entries + np.arange(entries), "int64")}
    arrays = arrays_of_a_layer(rig, entries, m, n)
    for array in arrays:
        array.host[index < 0] = np.nan
        array.memory.push()
    rig.step(rig.random((2 * entries - 1, m, n), layout=layout), **layer(arrays), **slots)


@mark.clause("batch-invariance")
@mark.parametrize("order", [(), (-2, -1)], ids=["row", "column"])
@mark.parametrize(("entries", "m", "n"), [(70, 4, 8), (4, 4, 20_000)])
def test_small_or_long_matrices_have_the_same_bits_in_any_batch(rig, entries, m, n, order):
    rig.needs_promise("batch-invariance")
    S, arrays = rig.random((entries, m, n), layout=Layout(order)), arrays_of_a_layer(rig, entries, m, n)
    o = rig.place.download(rig.call(geru.step, S, **layer(arrays)))
    for offset in (0, 1):
        part = rig.array(S.host[-1:], layout=Layout(order, offset=offset))
        own = [rig.array(array.host[-1:], layout=Layout(offset=offset)) for array in arrays]
        assert rig.place.download(rig.call(geru.step, part, **layer(own))).tobytes() == o[-1:].tobytes()
        assert part.read().tobytes() == S.read()[-1:].tobytes()
