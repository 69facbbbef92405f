"""Lazy operands."""

import pickle

import numpy as np
from pytest import mark

import geru
from geru_conformance._arrays import Layout
from geru_conformance._bounds import Arithmetic
from geru_conformance._lazy import Lazy as L
from geru_conformance._rig import REAL_TYPES

pytestmark = mark.clause("lazy")


def delta_rule(arrays, decay_per_key=False):
    """A Gated DeltaNet or KDA layer, from its raw projections."""
    q, k, v, a, b, A_log, dt_bias = arrays
    key, rate = L(k).l2norm(), -L(A_log).exp()
    if decay_per_key:
        decay = (rate[..., None] * (L(a) + dt_bias).softplus()).exp()[..., None, :]
    else:
        decay = (rate * (L(a) + dt_bias).softplus()).exp()[..., None, None]
    return {"x": v, "y": key, "alpha": L(b).sigmoid(), "decay": decay, "probe": key, "query": L(q).l2norm() * 0.3}


def projections(rig, shape, dtype="float32", decay_per_key=False):
    *batch, m, n = shape
    gate = (*batch, n) if decay_per_key else tuple(batch)
    vectors = [rig.random(size, dtype) for size in [(*batch, n), (*batch, n), (*batch, m), gate, batch]]
    return [*vectors, rig.random(batch[1:]), rig.random(gate[1:])]


def mamba(rig, shape, dt_shape, A_shape):
    *batch, m, n = shape
    x, dt = L(rig.random((*batch, m), "float16")), (L(rig.random(dt_shape)) + rig.random(dt_shape[1:])).softplus()
    B, C = (rig.random((*batch, n), "float16") for _ in range(2))
    decay = (dt[..., None] * -L(rig.random(A_shape)).exp()).exp()
    gate = L(rig.random((*batch, m), "float16")).silu()
    return {"x": x * dt, "y": B, "decay": decay, "query": C, "skip": x * rig.random(dt_shape[1:]), "gate": gate}


def test_a_known_lazy_result(rig):
    S, key = rig.array([[1, 2], [3, 4]]), L(rig.array([3, 4])).l2norm(0)
    x, half = 1 - L(rig.array([-4, -9])), L(rig.array(0)).sigmoid()
    o = rig.call(geru.step, S, x, key, half * 2, decay=half, query=key * 5)
    np.testing.assert_allclose(S.read(), [[3.5, 5], [7.5, 10]], rtol=1e-6)
    np.testing.assert_allclose(rig.place.download(o), [30.5, 62.5], rtol=1e-6)


@mark.edges
@mark.parametrize("layout", ["row", "column", "view"])
@mark.parametrize("matrix", [(1, 1), (4, 0), (5, 3), (128, 128), (40, 200), (9, 1025)], ids=str)
def test_the_delta_rule_from_raw_projections(rig, matrix, layout):
    for decay_per_key in (False, True):
        arguments = delta_rule(projections(rig, (3, 2, *matrix), "float16", decay_per_key), decay_per_key)
        rig.step(rig.random((4, 2, *matrix), layout=layout), **arguments, index=rig.array([3, -1, 0], "int32"))


@mark.edges
@mark.parametrize("layout", ["row", "column"])
def test_mamba_from_raw_projections(rig, layout):
    index = rig.array([1, 7, 0], "int64")
    for n in (64, 1030):
        one_decay_for_each_head = mamba(rig, (3, 2, 24, n), (3, 2, 1), (2, 1, 1))
        rig.step(rig.random((2, 2, 24, n), layout=layout), **one_decay_for_each_head, index=index)
    one_for_each_element = mamba(rig, (3, 200, 16), (3, 200), (200, 16))
    rig.step(rig.random((2, 200, 16), layout=layout), **one_for_each_element, index=index)


@mark.parametrize("dtype", REAL_TYPES)
def test_lazy_values_of_each_type(rig, dtype):
    for of_leaves in (dtype, "float64"):
        arguments = delta_rule(projections(rig, (2, 2, 8, 32), of_leaves))
        rig.step(rig.random((2, 2, 8, 32), dtype), **arguments | {"x": L(arguments["x"])})


@mark.parametrize("dtype", ["float32", "float64"])
@mark.parametrize("method", ["exp", "sigmoid", "softplus", "silu", "tanh"])
def test_each_method_over_its_whole_range(rig, method, dtype):
    sizes = np.concatenate([np.geomspace(1e-9, 85, 400), np.linspace(0, 3, 100)])
    extremes = [-1e4, -1e30, -np.inf, np.nan] + [1e4, 1e30, np.inf] * (method != "exp")
    v = rig.array([*sizes, *-sizes, *extremes], dtype)
    # The state becomes the value itself, so it is held to that value's own bound.
    S, value = rig.array(np.zeros((len(v.host), 1)), dtype), getattr(L(v), method)()
    rig.call(geru.step, S, value, rig.array([1], dtype))
    value.bounded(Arithmetic(S.host.dtype)).check(S.read()[:, 0], method)


def test_operators_take_numbers_and_arrays_on_either_side(rig):
    S, x, y = rig.operands((2, 6, 8))
    w = rig.random(6)
    rig.step(S, (w - L(x)) * 2 + (3 - w * L(x)) - (w + -L(x)) * (1 + L(w) - w - 0.5), (2 * L(y)).clamp(None, 1))


def test_nothing_is_rounded_to_the_stored_types(rig):
    S, one = rig.array(np.zeros((1, 1)), "float16"), rig.array([1], "float16")
    o = rig.call(geru.step, S, L(one) + 2.0**-20 - one, L(one) * 2.0**20, query=one)
    assert rig.place.download(o).tolist() == S.read()[0].tolist() == [1]


def test_indexing_moves_a_value_to_other_axes(rig):
    S, v = rig.random((3, 3, 3, 3)), L(rig.random(3)).tanh()
    decay = v[..., None, :] * v[..., :, None] + v[..., None, None, None]
    rig.step(S, v[..., None, :] * v[..., None], v[..., :, None, None] + v, v[..., None] - v, decay=decay, query=v)


def test_l2norm_sums_along_the_values_own_last_axis(rig):
    S, x, y = rig.operands((2, 6, 40))
    single, repeated = rig.random((2, 1)), rig.random((2, 1)).view(lambda host: np.broadcast_to(host, (2, 40)))
    rig.step(S, x, L(single).l2norm(0.5) * y, probe=L(repeated).l2norm(), query=(L(single) + y).l2norm().tanh())
    rig.step(S, x, L(rig.array(np.zeros(40))).l2norm())


def test_lazy_zeros_drop_their_terms(rig):
    nans, zero = np.full((2, 4, 8), np.nan), L(rig.array([-np.inf, -1e4])).exp()
    S, y = rig.array(nans), rig.random(8)
    rig.call(geru.step, S, L(rig.array(nans[..., 0])), y, zero, decay=zero[..., None, None])
    assert not S.read().any()


def test_a_value_reads_its_arrays_at_each_call(rig):
    S, arrays = rig.random((2, 2, 8, 16)), projections(rig, (2, 2, 8, 16))
    arguments = delta_rule(arrays)
    for _ in range(3):
        rig.step(S, **arguments)
        for array in arrays:
            array.host[...] = rig.generator.standard_normal(array.host.shape)
            array.memory.push()


def test_leaves_inside_the_outputs_count_as_read_first(rig):
    S, out = rig.random((2, 40, 300)), rig.random((2, 40))
    key = L(S[:, 0]).l2norm()
    rig.step(S, L(out) * 2, key, probe=key, query=key, skip=L(S[..., 3]) * out, decay=L(S).sigmoid(), out=out)


def test_a_plan_takes_other_arrays_and_numbers(rig):
    S, x, y = rig.operands((2, 6, 8))
    planned = rig.call(geru.plan, S, L(x) * 2, L(y).l2norm(), query=y, op=geru.step)
    for plan in (planned, pickle.loads(pickle.dumps(planned))):
        S, x, y = rig.operands((2, 6, 8))
        rig.step(S, L(x) * -0.5, L(y).l2norm(3.0), query=y, via=plan)
    with rig.raises(ValueError, "another plan", S):
        plan(S.native, (L(x) + 2).native, L(y).l2norm().native, query=y.native)


@mark.parametrize("share", range(3))
@mark.parametrize("layout", ["row", "column"])
def test_lazy_values_in_every_tuning_config(rig, layout, share):
    S, arguments = rig.random((2, 1, 128, 128), "float16", layout), delta_rule(projections(rig, (2, 1, 128, 128)))
    for config in rig.share(rig.call(geru.plan, S, op=geru.step, **arguments).configs, share):
        rig.step(S, **arguments, via=rig.call(geru.plan, S, op=geru.step, config=config, **arguments))


def test_the_most_operations_and_arrays(rig):
    S, x, y = rig.operands((2, 6, 8))
    value = L(x)
    for k in range(64):
        value = value + rig.random(6) if k < 15 else value * 0.99
    rig.step(S, value, y)


@mark.clause("batch-invariance")
@mark.parametrize("order", [(), (-2, -1)], ids=["row", "column"])
@mark.parametrize("matrix", [(32, 128), (7, 45), (4, 1100)], ids=str)
def test_a_lazy_entry_has_the_same_bits_in_any_batch(rig, matrix, order):
    rig.needs_promise("batch-invariance")
    S, arrays = rig.random((5, 2, *matrix), layout=Layout(order)), projections(rig, (5, 2, *matrix))
    o = rig.place.download(rig.call(geru.step, S, **delta_rule(arrays)))
    for offset in (0, 1):
        part = rig.array(S.host[3:4], layout=Layout(order, offset=offset))
        own = [rig.array(array.host[3:4], layout=Layout(offset=offset)) for array in arrays[:5]]
        assert (
            rig.place.download(rig.call(geru.step, part, **delta_rule(own + arrays[5:]))).tobytes() == o[3:4].tobytes()
        )
        assert part.read().tobytes() == S.read()[3:4].tobytes()


@mark.clause("batch-invariance")
@mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_entry_has_the_same_bits_in_a_batch_that_fills_the_card(rig, dtype):
    """Alone, it is shared among more blocks."""
    rig.needs_promise("batch-invariance")
    rig.only(rig.place.kind != "cpu", "a GPU")
    S, arrays = rig.random((150, 2, 128, 128), dtype, "column"), projections(rig, (150, 2, 128, 128))
    part, own = rig.array(S.host[3:4], dtype, "column"), [rig.array(array.host[3:4]) for array in arrays[:5]]
    o = rig.place.download(rig.call(geru.step, S, **delta_rule(arrays)))
    assert rig.place.download(rig.call(geru.step, part, **delta_rule(own + arrays[5:]))).tobytes() == o[3:4].tobytes()
    assert part.read().tobytes() == S.read()[3:4].tobytes()


def _sum_of(values):
    total = next(values)
    for value in values:
        total = total + value
    return total


#: For a state of shape (2, 6, 8): the error, words of its message, and what replaces good arguments.
BAD = {
    "leaves that do not broadcast": (ValueError, "in x .* broadcast", lambda r: {"x": L(r(6)) * r(5)}),
    "the wrong length": (ValueError, "y has shape", lambda r: {"y": L(r(6)).exp()}),
    "one value for all rows": (ValueError, "x has shape", lambda r: {"x": L(r(2))[..., None]}),
    "too many axes": (ValueError, "alpha has shape", lambda r: {"alpha": L(r(2))[..., None]}),
    "a 1-D decay": (ValueError, "decay has one axis", lambda r: {"decay": L(r(8)).exp()}),
    "an integer array": (TypeError, "int32", lambda r: {"x": L(r(6, "int32"))}),
    "an integer operand": (TypeError, "of x has type int32", lambda r: {"x": L(r(6)) * r(6, "int32")}),
    "a complex array": (TypeError, "complex64", lambda r: {"x": L(r(6, "complex64"))}),
    "a complex operand": (TypeError, "complex64", lambda r: {"x": L(r(6)) * r(6, "complex64")}),
    "a complex number": (TypeError, "of y is complex", lambda r: {"y": L(r(8)) * 1j}),
    "a list": (TypeError, "list", lambda r: {"y": L(r(8)) * [1.0] * 8}),
    "a complex state": (TypeError, "real types", lambda r: {"S": r((2, 6, 8), "complex64"), "y": L(r(8))}),
    "a lazy state": (TypeError, "S must be", lambda r: {"S": L(r((2, 6, 8)))}),
    "a lazy out": (TypeError, "out must be", lambda r: {"out": L(r((2, 6))), "query": r(8)}),
    "l2norm in x": (ValueError, "x has an l2norm", lambda r: {"x": L(r(6)).l2norm() * 2}),
    "l2norm in decay": (ValueError, "decay has an l2norm", lambda r: {"decay": L(r((1, 8))).l2norm()}),
    "nested l2norm": (ValueError, "nest", lambda r: {"y": L(r(8)).l2norm().exp().l2norm()}),
    "indexed l2norm": (ValueError, "indexed", lambda r: {"y": L(r(8)).l2norm()[..., None, :]}),
    "a slice": (TypeError, "None and :", lambda r: {"y": L(r(9))[..., 1:]}),
    "too many colons": (ValueError, "colons", lambda r: {"y": L(r(8))[..., :, None, :]}),
    "65 operations": (ValueError, "64 operations", lambda r: {"y": _sum_of(iter([L(r(8)), *range(65)]))}),
    "17 arrays": (ValueError, "16 arrays", lambda r: {"y": _sum_of(L(r(8)) for _ in range(17))}),
}


@mark.clause("errors")
@mark.required
@mark.parametrize("name", BAD)
def test_bad_lazy_values(rig, name):
    error, words, changes = BAD[name]
    S, x, y = rig.operands((2, 6, 8))
    with rig.raises(error, words, S):
        rig.call(geru.step, **{"S": S, "x": x, "y": y} | changes(rig.random))
