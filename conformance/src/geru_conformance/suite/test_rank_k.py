"""`rank_k`. The covering set has it in every layout, and with every kind of operand and epilogue."""

import itertools

import numpy as np
from pytest import mark

import geru
from geru_conformance._rig import REAL_TYPES, TYPES

pytestmark = mark.clause("rank-k")


def check(rig, shape, k, dtype="float32", layout="row", layouts=("row", "row"), factors=None, **options):
    X, Y = rig.factors(shape, k, factors or dtype, layouts)
    rig.update(rig.random(shape, dtype, layout), X, Y, 0.5, op="rank_k", **options)


@mark.parametrize("layout", ["row", "column"])
def test_known_products(rig, layout):
    X, Y = rig.array([[1, 1j], [0, 2]], "complex64"), rig.array([[1j, 1], [2, 0], [0, 1j]], "complex64")
    for conjugate, expected in [(False, [[2j, 2, -1], [2, 0, 2j]]), (True, [[0, 2, 1], [2, 0, -2j]])]:
        A = rig.array(np.ones((2, 3)), "complex64", layout)
        assert rig.call(geru.rank_k, A, X, Y, 2, conjugate=conjugate) is A.native
        assert (A.read() == 1 + 2 * np.array(expected)).all()


@mark.edges
@mark.parametrize("dtype", TYPES)
@mark.parametrize("depths", [(0, 1, 2, 3), (9, 16), (56, 64), (264,)], ids=str)
def test_every_depth_and_type_over_several_tiles(rig, dtype, depths):
    for k in depths:
        check(rig, (136, 264), k, dtype, beta=-0.5)


@mark.edges
@mark.parametrize("layouts", list(itertools.product(["row", "column"], repeat=2)), ids=" and ".join)
@mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_row_and_column_major_factors(rig, dtype, layouts):
    check(rig, (2, 72, 136), 24, dtype, "row", layouts)
    check(rig, (2, 67, 131), 24, dtype, "column view", layouts)


@mark.parametrize("k", [16, 128])
@mark.parametrize("factors", ["float16", "bfloat16"])
def test_narrow_factors_lose_nothing_in_a_wide_matrix(rig, factors, k):
    check(rig, (80, 144), k, "float32", factors=factors)


@mark.edges
@mark.parametrize("shape", [(300, 7, 9), (300, 24, 32), (33_000, 8), (3, 33_001)], ids=str)
@mark.parametrize(("dtype", "k"), [("float16", 8), ("float32", 3), ("float64", 8)])
def test_many_tiny_narrow_and_flat_matrices(rig, shape, dtype, k):
    check(rig, shape, k, dtype)


@mark.slow
@mark.edges
@mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_matrix_so_large_that_a_block_takes_several_tiles(rig, dtype):
    shape, period = (4200, 4104), 35  # repeated rows keep the reference cheap, and no tile is a multiple of them
    X, Y = rig.factors((period, shape[1]), 24, dtype)
    few = rig.array(np.zeros((period, shape[1])), dtype)
    rig.update(few, X, Y, op="rank_k")
    A = rig.array(np.zeros(shape), dtype)
    rig.call(geru.rank_k, A, rig.array(np.resize(X.host, (shape[0], 24)), dtype), Y)
    error = abs(A.read().reshape(-1, *few.host.shape).astype("float32") - few.host.astype("float32"))
    assert (error <= 1e-3 + abs(few.host.astype("float32")) * (2**-7 if dtype == "bfloat16" else 0)).all()


@mark.slow
@mark.parametrize("layout", ["row", "column"])
def test_sums_along_the_rows_of_a_large_product(rig, layout):
    shape = (2, 2100, 2048)
    steps = [("bias", rig.random((2100, 1))), ("reduce", "mean", rig.output(shape[:-1]))]
    check(rig, shape, 3, layout=layout, steps=steps)


@mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 4)], ids=str)
def test_empty_matrices(rig, shape):
    check(rig, shape, 4)
    check(rig, shape, 4, steps=[("reduce", "sum", rig.output(shape[:-1]))])


@mark.parametrize("k", [2, 8, 40])
def test_float32_keeps_its_accuracy_over_the_whole_range(rig, k):
    """Positive terms with every bit in use, so that the errors of a narrower type would add up."""
    for scale in (1, 2.0**-100, 2.0**126):
        X, Y = (rig.array(rig.generator.uniform(1, 2, (48, k)) * size) for size in (scale, max(1 / scale, 2.0**-100)))
        rig.update(rig.array(np.zeros((48, 48))), X, Y, op="rank_k")


@mark.parametrize("setting", ["matmul precision", "autocast"])
def test_torchs_settings_do_not_narrow_float32(rig, setting):
    rig.only(rig.place.library == "torch", "torch")
    import torch

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium" if setting == "matmul precision" else before)
    try:
        with torch.autocast(rig.place.kind, enabled=setting == "autocast"):
            check(rig, (128, 128), 32)
    finally:
        torch.set_float32_matmul_precision(before)


@mark.parametrize("k", [3, 12, 20])
@mark.parametrize("dtype", TYPES)
def test_a_non_finite_factor_spoils_its_own_line_and_no_other(rig, dtype, k):
    (X, Y), spoiled = rig.factors((40, 72), k, dtype), np.zeros((40, 72), bool)
    for value, line in [(np.inf, 1), (-np.inf, 17), (np.nan, 39)]:
        X.host[line, line % k] = Y.host[line + 1, k - 1] = value
        spoiled[line] = spoiled[:, line + 1] = True
    for factor in (X, Y):
        factor.memory.push()
    A = rig.random((40, 72), dtype)
    rig.update(A, X, Y, 0.0, op="rank_k")
    rig.call(geru.rank_k, A, X, Y)
    assert (np.isfinite(A.read()) != spoiled).all()


@mark.parametrize("dtype", REAL_TYPES[1:3])
def test_a_zero_beta_and_a_k_of_zero_drop_their_terms(rig, dtype):
    rig.update(rig.array(np.full((8, 16), np.nan), dtype), *rig.factors((8, 16), 16, dtype), beta=0.0, op="rank_k")
    rig.update(rig.random((8, 16), dtype), *rig.factors((8, 16), 0, dtype), np.inf, beta=2.0, op="rank_k")


def test_the_result_is_rounded_once(rig):
    """Each term alone is too small to move the matrix."""
    A, X = rig.array(np.full((16, 16), 4096), "float16"), rig.array(np.ones((16, 300)), "float16")
    rig.call(geru.rank_k, A, X, X)
    assert (A.read() == 4396).all()


@mark.parametrize("k", [4, 32])
def test_factors_inside_the_target_count_as_read_first(rig, k):
    A = rig.random((200, 264))
    rig.update(A, A[:, :k], A[:k].view(np.transpose), -0.1, op="rank_k")
    rig.update(A[k:, k:], A[k:, :k], A[:k, k:].view(np.transpose), -0.1, op="rank_k")


@mark.slow
@mark.parametrize("third", range(3))
@mark.parametrize(("dtype", "k"), [("bfloat16", 32), ("float64", 4)])
def test_every_config(rig, dtype, k, third):
    operands = rig.random((136, 264), dtype), *rig.factors((136, 264), k, dtype)
    for config in rig.share(list(rig.call(geru.plan, *operands, op=geru.rank_k).configs), third):
        rig.update(*operands, op="rank_k", via=rig.call(geru.plan, *operands, op=geru.rank_k, config=config))


def test_a_plan_keeps_its_numbers_and_its_conjugate(rig):
    A, (X, Y) = rig.random((5, 6), "complex64"), rig.factors((5, 6), 2, "complex64")
    plan = rig.call(geru.plan, A, X, Y, 2j, op=geru.rank_k, conjugate=True)
    rig.update(A, X, Y, 2j, op="rank_k", conjugate=True, via=lambda A, X, Y, *_, **__: plan(A, X, Y))
    with rig.raises(ValueError, "in the plan", A):
        plan(A.native, *(factor.native for factor in rig.factors((5, 6), 3, "complex64")))


def test_a_graph_reads_its_factors_when_it_is_replayed(rig):
    rig.needs("graphs")
    A, (X, Y) = rig.random((136, 264)), rig.factors((136, 264), 16)
    rig.update(A, X, Y, op="rank_k")
    replay = rig.place.capture(lambda: rig.call(geru.rank_k, A, X, Y))
    X.host[...] *= 2
    X.memory.push()
    rig.update(A, X, Y, op="rank_k", via=lambda A, *_, **__: (replay(), A)[1])


@mark.clause("errors")
def test_bad_factors_are_refused(rig):
    A, (X, Y) = rig.random((3, 4)), rig.factors((3, 4), 2)
    for error, match, factors in [
        (ValueError, "their last axes must be the same k", (X, rig.random((4, 5)))),
        (ValueError, r"Y has shape \(2, 4\).*pass Y\.mT", (X, rig.random((2, 4)))),
        (ValueError, r"X has shape \(3,\).*pass X\[:, None\]", (rig.random(3), Y)),
        (ValueError, r"X has shape \(2, 3, 2\)", (rig.random((2, 3, 2)), Y)),
        (TypeError, "Y is complex64", (X, rig.random((4, 2), "complex64"))),
    ]:
        with rig.raises(error, match, A):
            rig.call(geru.rank_k, A, *factors)
    with rig.raises(TypeError, "conjugate must be True or False", A):
        rig.call(geru.rank_k, A, X, Y, conjugate="yes")
