"""`syr` and `her`. The covering set has them in every layout, and with every kind of operand."""

import itertools

import numpy as np
from pytest import mark

import geru
from geru_conformance._rig import SYMMETRIC, TYPES

pytestmark = mark.clause("symmetric")


def mirrored(op, matrix):
    return np.swapaxes(matrix.conj() if op == "her" else matrix, -1, -2)


def test_known_symmetric_results(rig):
    x = rig.array([1 + 2j, 3], "complex64")
    for op, expected in [(geru.syr, [[-6 + 8j, 6 + 12j], [6 + 12j, 18]]), (geru.her, [[10, 6 + 12j], [6 - 12j, 18]])]:
        A = rig.array(np.zeros((2, 2)), "complex64")
        assert rig.call(op, A, x, 2) is A.native
        assert (A.read() == expected).all()


@mark.parametrize("layout", ["row", "column view"])
@mark.parametrize(("op", "dtype"), [*(("syr", dtype) for dtype in TYPES), ("her", "complex64"), ("her", "complex128")])
def test_symmetry_is_kept_exactly(rig, op, dtype, layout):
    is_complex = dtype.startswith("complex")
    alpha, beta = (-0.7 + 0.3j, 0.9 - 0.2j) if is_complex and op == "syr" else (-0.7, 1.1)
    for n in (7, 75):  # so that an element and its mirror image fall in a loop's body and in its tail
        re, im = rig.generator.standard_normal((2, n, n))
        half = re + 1j * im if is_complex else re
        A, x = rig.array(half + mirrored(op, half), dtype, layout), rig.random(n, dtype)
        rig.update(A, x, x, alpha, beta=beta, op=op)
        assert (A.host == mirrored(op, A.host)).all()


@mark.parametrize(("op", "dtype"), [("syr", "float32"), ("her", "complex64")])
def test_a_zero_scalar_drops_its_symmetric_term(rig, op, dtype):
    specials = [np.nan, np.inf, -np.inf, 1, 0, -2]
    for alpha, beta in itertools.product([0.0, 2.0], [0.0, 1.0]):
        x = rig.array(specials[::-1], dtype)
        rig.update(rig.array(np.tile(specials, (6, 1)), dtype), x, x, alpha, beta=beta, op=op)


@mark.parametrize("is_array", [False, True], ids=["number", "array"])
@mark.parametrize(
    ("op", "dtype"), [("syr", "float32"), ("syr", "float64"), ("syr", "complex64"), ("her", "complex128")]
)
def test_alpha_keeps_the_square_of_a_huge_or_tiny_vector_in_range(rig, op, dtype, is_array):
    real = np.finfo(dtype).dtype
    # For each case, the powers of ten of x and of alpha.
    powers = [(20, -30), (-25, 30), (37, -37), (-37, 38)] if real == "float32" else [(200, -300), (-250, 300)]
    for of_x, of_alpha in powers:
        values = np.array([1, -1.5, 0.7] if dtype == real else [1, -1.5j, 0.7 + 0.3j]) * 10.0**of_x
        A, x, alpha = rig.array(np.zeros((1, 3, 3)), dtype), rig.array(values, dtype), -(10.0**of_alpha)
        rig.update(A, x, x, rig.array([alpha], real) if is_array else alpha, op=op)
        assert (A.host == mirrored(op, A.host)).all()


@mark.parametrize("op", SYMMETRIC)
def test_the_matrix_must_be_square(rig, op):
    A, x, y = rig.operands((3, 4))
    for vector in (x, y):
        with rig.raises(ValueError, r"A has shape \(3, 4\); it must be square", A):
            rig.call(getattr(geru, op), A, vector)


def test_her_refuses_complex_scalars(rig):
    A, x, _ = rig.operands((3, 3), "complex64")
    for name, value in itertools.product(["alpha", "beta"], [1 + 0j, rig.random((), "complex64")]):
        with rig.raises(TypeError, f"{name} is complex.*must be real.*pass {name}.real", A):
            rig.call(geru.her, A, x, **{name: value})
