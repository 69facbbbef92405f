"""Epilogues: their steps, reductions and quantization."""

import ml_dtypes
import numpy as np
import pytest
from pytest import mark

import geru
from geru_conformance._rig import QUANTIZED, REAL_TYPES, chain

pytestmark = mark.clause("epilogue")

ACTIVATIONS = [
    ("relu",),
    ("gelu", "none"),
    ("gelu", "tanh"),
    ("silu",),
    ("tanh",),
    ("clamp", -0.5, None),
    ("clamp", -1, 2),
]


def exactly(rig, values, dtype):
    """Operands whose update gives just these values, as one row."""
    return rig.array([values], dtype), rig.array([0], dtype), rig.array(np.zeros(len(values)), dtype), 0.0


@mark.parametrize("dtype", ["float32", "float64"])
@mark.parametrize("step", ACTIVATIONS, ids=str)
def test_activations_over_their_whole_range(rig, step, dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e4, 400), np.linspace(0, 12, 393), [88, 89, 104, 750, 1e30, np.inf]])
    rig.update(*exactly(rig, np.concatenate([sizes, -sizes, [np.nan, np.nan]]), dtype), steps=[step])


@mark.parametrize("step", ACTIVATIONS[1:4], ids=str)
def test_gates_give_zero_at_minus_infinity(rig, step):
    A, *rest = exactly(rig, [-np.inf, -1e4, 1e4, np.inf], "float32")
    rig.call(geru.geru, A, *rest, epilogue=chain([step]))
    assert A.read().tolist() == [[0, 0, 1e4, np.inf]]


@mark.edges
@mark.parametrize("layout", ["row", "column", "view", "reversed"])
@mark.parametrize("shape", [(2, 24, 256), (2, 37, 531), (2, 50, 7)], ids=str)
@mark.layouts
def test_operands_broadcast(rig, shape, layout):
    _, m, n = shape
    steps = [
        ("bias", rig.random(n, "float16")),
        ("scale", rig.random((m, 1), "float64")),
        ("residual", rig.random(shape, layout=layout)),
        ("scale", rig.random((2, 1, 1))),
        ("residual", rig.random((m, n), "float16", "column")),
        ("bias", rig.random(())),
        ("scale", 0.3),
    ]
    rig.update(*rig.operands(shape, layout=layout), 0.5, beta=0.25, steps=steps)


@mark.parametrize("dtype", REAL_TYPES)
def test_steps_run_in_order_on_the_unrounded_value(rig, dtype):
    steps = [("bias", 1000.0), ("bias", -1000.0), ("relu",), ("bias", -0.5), ("scale", -2.0)]
    rig.update(*rig.operands((16, 128), dtype), steps=steps)


def test_the_longest_chain(rig):
    rig.update(*rig.operands((5, 12)), steps=[("scale", 0.9), ("bias", 0.1), ("clamp", -2, 2), ("relu",)] * 8)


@mark.clause("reduce")
@mark.edges
@mark.parametrize("layout", ["row", "column", "view"])
@mark.parametrize(
    "shape",
    [
        (1, 1),
        (300, 1),
        (35, 7),
        (2, 3, 16, 128),
        (21, 1000),
        (40, 1032),
        (3, 9001),
        (8, 20_000),
        (16, 8192),
        (512, 2048),
    ],
    ids=str,
)
def test_reductions(rig, shape, layout):
    # Elements past an edge would hold the bias, or 0: either would show in one of these.
    steps = [("reduce", "mean", rig.output(shape[:-1])), ("bias", -50.0), ("reduce", "max", rig.output(shape[:-1]))]
    steps += [("bias", 100.0), ("reduce", "min", rig.output(shape[:-1], layout="stepped"))]
    rig.update(*rig.operands(shape, layout=layout), steps=[*steps, ("reduce", "sum", rig.output(shape[:-1]))])


@mark.clause("reduce")
@mark.parametrize(
    ("dtype", "of_out"),
    [("float16", "float64"), ("bfloat16", "bfloat16"), ("float64", "float16"), ("float64", "float64")],
)
@mark.parametrize("layout", ["row", "column", "batch first"])
def test_reductions_of_each_type(rig, dtype, of_out, layout):
    for shape in [(3, 40, 64), (2, 8, 5000)]:
        steps = [("reduce", op, rig.output(shape[:-1], of_out)) for op in ("mean", "max")]
        rig.update(*rig.operands(shape, dtype, layout), steps=steps)


@mark.clause("reduce")
@mark.parametrize("dtype", ["float32", "float64"])
@mark.parametrize("n", [70, 9000])
def test_nan_propagates_along_its_row_alone(rig, n, dtype):
    values = np.ones((5, n))
    values[0, 0] = values[1, -1] = np.nan
    values[2, 3], values[3] = np.inf, -np.inf
    steps = [("reduce", op, rig.output(5)) for op in ("sum", "max", "min")]
    rig.update(rig.array(values, dtype), rig.random(5, dtype), rig.random(n, dtype), steps=steps)


@mark.clause("reduce")
def test_empty_rows_and_no_rows(rig):
    for shape in [(2, 5, 0), (0, 5)]:
        rig.update(*rig.operands(shape), steps=[("reduce", op, rig.output(shape[:-1])) for op in ("sum", "mean")])


@mark.clause("reduce")
def test_reductions_repeat_bit_for_bit(rig):
    A, x, y = rig.operands((4, 100_000))
    out, sums, results = rig.output((4, 100_000)), rig.output(4), set()
    for _ in range(5):
        rig.call(geru.geru, A, x, y, out=out, epilogue=geru.Epilogue().reduce("sum", sums.native))
        results.add(sums.read().tobytes())
    assert len(results) == 1
    assert results != {sums.host.tobytes()}


@mark.clause("reduce")
@mark.parametrize("case", [((24, 5000), "row"), ((72, 1100), "column"), ((33, 200), "column")], ids=str)
@mark.parametrize("share", range(3))
def test_every_config_of_an_epilogue(rig, case, share):
    A, x, y = rig.operands(case[0], layout=case[1])
    steps = [("relu",), ("reduce", "sum", rig.output(case[0][0]))]
    for config in rig.share(rig.call(geru.plan, A, x, y, epilogue=chain(steps)).configs, share):
        rig.update(A, x, y, steps=steps, via=rig.call(geru.plan, A, x, y, epilogue=chain(steps), config=config))


@mark.clause("quantize")
@mark.parametrize("dtype", ["float32", "float64"])
@mark.parametrize("target", QUANTIZED)
def test_every_value_and_midpoint(rig, target, dtype):
    with np.errstate(all="ignore"):
        every = np.arange(256 ** np.dtype(target).itemsize).astype(f"u{np.dtype(target).itemsize}").view(target)
        grid = np.unique(every.astype(dtype)[np.isfinite(every.astype(dtype))])
    if target == "bfloat16":  # the spec allows an error of the smallest normal number
        grid = grid[abs(grid) >= 2.0**-100]
    middles = grid[:-1] / 2 + grid[1:] / 2
    near = [np.nextafter(middles, np.array(side, dtype)) for side in (-np.inf, np.inf)]
    beyond = np.array([3.4e38, -3.4e38, np.inf, -np.inf, np.nan, grid[-1] * 1.002], dtype)
    values = np.concatenate([grid, middles, *near, beyond])
    out = rig.output((1, len(values)), target)
    rig.call(geru.geru, *exactly(rig, values, dtype), out=out, epilogue=geru.Epilogue().quantize())
    with np.errstate(all="ignore"):
        got = out.read()[0].astype(np.float64)
        np.testing.assert_array_equal(got, geru.reference.quantize(values, 1, target))
        if dtype == "float32" and target != "int8":
            limit = float(ml_dtypes.finfo(target).max)
            np.testing.assert_array_equal(got, values.clip(-limit, limit).astype(target).astype(np.float64))


@mark.clause("quantize")
@mark.parametrize("scale", [3.0, 7.0, -11.0, 3 * 2.0**-140, 5 * 2.0**110])
def test_the_division_keeps_ties(rig, scale):
    ties = np.arange(-128, 127) + 0.5
    out = rig.output((1, len(ties)), "int8")
    rig.call(geru.geru, *exactly(rig, ties * scale, "float32"), out=out, epilogue=geru.Epilogue().quantize(scale))
    assert (out.read() == np.rint(ties)).all()


@mark.clause("quantize")
@mark.parametrize("dtype", ["float32", "float64"])
@mark.parametrize("target", QUANTIZED)
def test_a_zero_scale_keeps_zeros_and_saturates_the_rest(rig, target, dtype):
    A = rig.array([[0, 0, 0, 0], [0, 1e-30, -2, np.nan], [0, 1, -2, 4]], dtype)
    x, y, out = rig.array([0] * 3, dtype), rig.array([0] * 4, dtype), rig.output((3, 4), target)
    low, high, nan = geru.reference.quantize([-np.inf, np.inf, np.nan], 1, target)
    for scale, last in [(rig.array([[0], [0], [1]], dtype), [0, 1, -2, 4]), (0.0, [0, high, low, high])]:
        rig.call(geru.geru, A, x, y, out=out, epilogue=chain([("quantize", scale)]))
        np.testing.assert_array_equal(out.read().astype(np.float64), [[0] * 4, [0, high, low, nan], last])


@mark.clause("quantize")
@mark.edges
@mark.parametrize(("dtype", "target"), [("float32", "int8"), ("bfloat16", "float8_e4m3fn"), ("float32", "float16")])
@mark.parametrize("layout", ["row", "column", "view"])
@mark.parametrize("reduces", [False, True], ids=["alone", "after a max"])
@mark.layouts
def test_scales_and_layouts(rig, reduces, layout, dtype, target):
    for (m, n), of_scale in [((24, 1280), (24, 1)), ((35, 13), (1, 13))]:
        scale = rig.array(rig.generator.uniform(0.005, 0.05, of_scale))
        steps = [("gelu", "tanh"), *[("reduce", "max", rig.output(m))] * reduces, ("quantize", scale)]
        rig.update(*rig.operands((m, n), dtype, layout), steps=steps, out=rig.output((m, n), target, layout))


@mark.required
def test_the_builder(rig):
    e = geru.Epilogue().bias(1.0)
    assert e.relu().id != e.id == geru.Epilogue().bias(rig.random(3).native).id
    assert e.relu().silu().id != e.silu().relu().id
    for build, message in [
        (lambda: e.quantize().relu(), "last"),
        (lambda: e.clamp(2, 1), "low <= high"),
        (lambda: e.reduce("median", None), "unknown reduction"),
        (lambda: e.gelu("fast"), "approximate"),
        (lambda: chain([("relu",)] * 33), "32"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()
