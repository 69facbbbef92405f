"""Scalars, precision, and the rules for zeros, NaN and Inf."""

import itertools

import numpy as np
from pytest import mark

import geru
from geru_conformance._rig import REAL_TYPES, TYPES

nan, inf = np.nan, np.inf


def result(rig, dtype, A, x, y, alpha=1.0, **rest):
    A = rig.array(A, dtype)
    rig.call(geru.geru, A, rig.array(x, dtype), rig.array(y, dtype), alpha, **rest)
    return A.read().astype(np.complex128 if dtype.startswith("complex") else np.float64)


@mark.clause("scalars")
@mark.parametrize("alpha", [2, True, np.float32(0.5), np.int64(-3), np.array(0.25), np.ma.array(4)], ids=repr)
def test_what_counts_as_a_number(rig, alpha):
    assert result(rig, "float32", [[1]], [2], [3], alpha) == 1 + 6 * float(alpha)


@mark.clause("scalars")
@mark.parametrize("dtype", TYPES)
def test_beta_as_a_number(rig, dtype):
    for beta in [0, -1.5, *[0.5 - 2j, 1 + 1j, 1j] * dtype.startswith("complex")]:
        rig.update(*rig.operands((20, 136), dtype), 0.5, beta=beta)


@mark.clause("scalars")
@mark.parametrize(
    ("dtype", "of_scalars"),
    [
        ("float16", "float32"),
        ("float32", "float64"),
        ("float64", "float16"),
        ("complex64", "complex64"),
        ("complex128", "float64"),
    ],
)
@mark.parametrize("matrix", [(3, 5), (8, 256)], ids=str)
@mark.layouts
def test_scalars_as_arrays(rig, matrix, dtype, of_scalars):
    for of_alpha, of_beta in [((), (2, 3)), ((2, 1), (3,))]:
        alpha, beta = rig.random(of_alpha, of_scalars), rig.random(of_beta, of_scalars, "stepped")
        rig.update(*rig.operands((2, 3, *matrix), dtype), alpha, beta=beta)


@mark.clause("precision")
def test_intermediates_are_wider_than_float16(rig):
    assert result(rig, "float16", [[0]], [1000], [2**-10], 128) == 125
    assert result(rig, "float16", [[0]], [2**-10], [1000], 128) == 125


@mark.clause("precision")
@mark.parametrize("dtype", ["float64", "complex128"])
def test_numbers_keep_double_precision(rig, dtype):
    assert result(rig, dtype, [[0]], [1], [1], 0.1) == 0.1
    assert result(rig, dtype, [[1]], [0], [0], beta=0.1) == 0.1
    assert result(rig, dtype, [[0]], [1], [1], 1e-300) == 1e-300


@mark.clause("precision")
@mark.parametrize(("dtype", "ulp"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_rounded_once_to_nearest_even(rig, dtype, ulp):
    A = [[1, 1 + ulp]]
    assert (result(rig, dtype, A, [1], [1, 1], ulp / 2) == [[1, 1 + 2 * ulp]]).all()
    # Rounding the product first would make a tie of each of these.
    assert (result(rig, dtype, A, [1], [1, 1], ulp / 2 * (1 + ulp / 4)) == [[1 + ulp, 1 + 2 * ulp]]).all()
    assert (result(rig, dtype, A, [1], [1, 1], ulp / 2 * (1 - ulp / 4)) == [[1, 1 + ulp]]).all()


@mark.clause("precision")
@mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_small_values_are_not_flushed_on_the_way_in(rig, dtype):
    small = 2.0**-20 if dtype == "float16" else 2.0**-130
    assert result(rig, dtype, [[0]], [small], [2.0**10], 2.0**10) == small * 2.0**20


@mark.clause("zeros")
@mark.parametrize("dtype", REAL_TYPES)
def test_a_zero_in_y_skips_nothing(rig, dtype):
    got = result(rig, dtype, np.zeros((2, 2)), [nan, 1], [0, 2])
    np.testing.assert_array_equal(got, [[nan, nan], [0, 2]])
    np.testing.assert_array_equal(result(rig, dtype, [[1, 1]], [0], [inf, 2]), [[nan, 1]])


@mark.clause("zeros")
@mark.parametrize("in_memory", [False, True], ids=["numbers", "arrays"])
@mark.parametrize("dtype", TYPES)
@mark.layouts
def test_a_zero_scalar_drops_its_term(rig, dtype, in_memory):
    specials = [nan, inf, -inf, 1, 0, -2]
    for alpha, beta in itertools.product([0.0, -0.0, 2.0], [0.0, 1.0]):
        A = rig.array(np.tile(specials, (6, 2)), dtype)
        x, y = rig.array(specials[::-1], dtype), rig.array(np.repeat(specials, 2), dtype)
        scalars = [rig.array([v], "float32") if in_memory else v for v in (alpha, beta)]
        rig.update(A[None] if in_memory else A, x, y, scalars[0], beta=scalars[1])


@mark.clause("zeros")
def test_zero_is_judged_in_the_arithmetic_type_and_for_each_matrix(rig):
    assert result(rig, "float32", [[1]], [nan], [1], 1e-60) == 1
    assert result(rig, "float32", [[nan]], [2], [1], beta=1e-60) == 2
    assert np.isnan(result(rig, "float64", [[1]], [nan], [1], 1e-60))
    A, alpha = rig.array(np.ones((3, 1, 2))), rig.array([0, 1e-60, 1], "float64")
    rig.update(A, rig.array([inf]), rig.array([1, 0]), alpha)


@mark.clause("zeros")
@mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_beta_of_one_leaves_an_infinite_part_alone(rig, dtype):
    assert result(rig, dtype, [[complex(inf, 1)]], [1j], [2]) == complex(inf, 3)
