"""`syr`, `her`, `syr2` and `her2`. The covering set has them in every layout, and with every kind of operand."""

import itertools

import numpy as np
from pytest import mark

import geru
from geru_conformance._rig import COMPLEX_TYPES, OF_ONE_VECTOR, SYMMETRIC, TYPES

pytestmark = mark.clause("symmetric")


def mirrored(op, matrix):
    return np.swapaxes(matrix.conj() if op.startswith("her") else matrix, -1, -2)


def test_known_symmetric_results(rig):
    x = rig.array([1 + 2j, 3], "complex64")
    for op, expected in [(geru.syr, [[-6 + 8j, 6 + 12j], [6 + 12j, 18]]), (geru.her, [[10, 6 + 12j], [6 - 12j, 18]])]:
        A = rig.array(np.zeros((2, 2)), "complex64")
        assert rig.call(op, A, x, 2) is A.native
        assert (A.read() == expected).all()


def test_known_results_of_rank_2(rig):
    x, y = rig.array([1 + 2j, 3], "complex64"), rig.array([1, 1j], "complex64")
    for op, expected in [(geru.syr2, [[-4 + 2j, -1 + 1j], [-1 + 1j, -6]]), (geru.her2, [[-4, 1 - 1j], [1 + 1j, 6]])]:
        A = rig.array(np.zeros((2, 2)), "complex64")
        assert rig.call(op, A, x, y, 1j) is A.native
        assert (A.read() == expected).all()


def test_known_results_of_a_query(rig):
    x, query = rig.array([1 + 2j, 3], "complex64"), rig.array([1, 1j], "complex64")
    for op, expected in [(geru.syr, [-8 + 7j, 3 + 16j]), (geru.her, [3j, 3 + 4j])]:
        result = rig.call(op, rig.array(np.eye(2), "complex64"), x, query=query)
        assert rig.place.download(result).tolist() == expected


def with_each_type(symmetric, hermitian):
    return [*((symmetric, dtype) for dtype in TYPES), *((hermitian, dtype) for dtype in COMPLEX_TYPES)]


def symmetric_matrix(rig, op, n, dtype, layout="row"):
    re, im = rig.generator.standard_normal((2, n, n))
    half = re + 1j * im if dtype in COMPLEX_TYPES else re
    return rig.array(half + mirrored(op, half), dtype, layout)


@mark.parametrize("layout", ["row", "column view"])
@mark.parametrize(("op", "dtype"), with_each_type("syr", "her") + with_each_type("syr2", "her2"))
def test_symmetry_is_kept_exactly(rig, op, dtype, layout):
    alpha = -0.7 + 0.3j if dtype in COMPLEX_TYPES and op != "her" else -0.7
    beta = 0.9 - 0.2j if dtype in COMPLEX_TYPES and op.startswith("syr") else 1.1
    for n in (7, 75):  # so that an element and its mirror image fall in a loop's body and in its tail
        A, x = symmetric_matrix(rig, op, n, dtype, layout), rig.random(n, dtype)
        rig.update(A, x, x if op in OF_ONE_VECTOR else rig.random(n, dtype), alpha, beta=beta, op=op)
        assert (A.host == mirrored(op, A.host)).all()


@mark.layouts
@mark.parametrize(("op", "dtype"), [("syr2", "float32"), ("her2", "complex64")])
def test_symmetry_is_kept_with_vectors_inside_the_matrix(rig, op, dtype):
    A = symmetric_matrix(rig, op, 75, dtype)
    rig.update(A, A[:, 0], A[-1], -0.7, beta=1.1, op=op)
    assert (A.host == mirrored(op, A.host)).all()


@mark.parametrize(
    ("op", "dtype", "layout", "n"),
    [("syr", "float32", "row", 75), ("her", "complex64", "column view", 75), ("syr", "float32", "row", 1025)],
)
def test_a_query_keeps_symmetry_and_may_lie_in_the_matrix(rig, op, dtype, layout, n):
    A, x = symmetric_matrix(rig, op, n, dtype, layout), rig.random(n, dtype)
    rig.update(A, x, x, -0.7, beta=1.1, query=A[1], op=op)
    assert (A.host == mirrored(op, A.host)).all()


@mark.parametrize("shape", [(0, 0), (0, 3, 3), (1, 1), (2, 1, 1)], ids=str)
def test_symmetric_updates_of_no_element_or_one(rig, shape):
    A, x, y = rig.operands(shape)
    rig.update(A, x, y, op="syr2")
    rig.update(A, x, x, query=y, op="syr")


def test_a_query_reads_the_matrix_before_it_is_rounded(rig):
    A, out = rig.array(np.ones((2, 2)), "float16"), rig.output((2, 2), "float16")
    result = rig.call(geru.syr, A, rig.array([1, 1]), 2.0**-12, query=rig.array([1, 1]), out=out)
    assert rig.place.download(result).tolist() == [2 + 2.0**-11] * 2
    assert (out.read() == 1).all()


@mark.parametrize(
    ("op", "dtype"), [("syr", "float32"), ("her", "complex64"), ("syr2", "float32"), ("her2", "complex64")]
)
def test_a_zero_scalar_drops_its_symmetric_term(rig, op, dtype):
    specials = [np.nan, np.inf, -np.inf, 1, 0, -2]
    for alpha, beta in itertools.product([0.0, 2.0], [0.0, 1.0]):
        x = rig.array(specials[::-1], dtype)
        y = x if op in OF_ONE_VECTOR else rig.array(np.roll(specials, 1), dtype)
        rig.update(rig.array(np.tile(specials, (6, 1)), dtype), x, y, alpha, beta=beta, op=op)


def test_what_a_zero_scalar_drops_stays_out_of_a_query(rig):
    for of_matrix, of_x, alpha, beta in [(np.nan, 1, 2.0, 0.0), (1, np.nan, 0.0, 2.0)]:
        A, x = rig.array(np.full((75, 75), of_matrix)), rig.array(np.full(75, of_x))
        rig.update(A, x, x, alpha, beta=beta, query=rig.random(75), op="syr")


@mark.parametrize("is_array", [False, True], ids=["number", "array"])
@mark.parametrize(
    ("op", "dtype"),
    [("syr", "float32"), ("syr", "float64"), ("syr", "complex64"), ("her", "complex128"), ("syr2", "float32")],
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
            rig.call(getattr(geru, op), A, *[vector] * (1 if op in OF_ONE_VECTOR else 2))


def test_her_refuses_complex_scalars(rig):
    A, x, _ = rig.operands((3, 3), "complex64")
    for name, value in itertools.product(["alpha", "beta"], [1 + 0j, rig.random((), "complex64")]):
        with rig.raises(TypeError, f"{name} is complex.*must be real.*pass {name}.real", A):
            rig.call(geru.her, A, x, **{name: value})


def test_her2_refuses_a_complex_beta(rig):
    A, x, y = rig.operands((3, 3), "complex64")
    for beta in (1 + 0j, rig.random((), "complex64")):
        with rig.raises(TypeError, "beta is complex.*must be real.*pass beta.real", A):
            rig.call(geru.her2, A, x, y, beta=beta)


def test_a_wrong_second_vector_is_named(rig):
    A, x, _ = rig.operands((3, 3))
    for error, complaint, vector in [
        (ValueError, r"has shape \(4,\)", rig.random(4)),
        (TypeError, "is complex64", rig.random(3, "complex64")),
    ]:
        with rig.raises(error, f"^y {complaint}", A):
            rig.call(geru.syr2, A, x, vector)
        with rig.raises(error, f"^query {complaint}", A):
            rig.call(geru.syr, A, x, query=vector)
