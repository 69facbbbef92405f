"""A deferred matrix on this backend: the widths of its vectors, its share of the buffer, and what it compiles."""

import numpy as np
import pytest

import geru
from geru_numba import _machine
from tests.plugins import python

pytestmark = pytest.mark.usefixtures("shared_kernels")

SWEEP = """
import hashlib, sys, numpy as np, geru
A = np.random.default_rng(0).standard_normal((101, 2 * 263)).view(complex)
with geru.use("numba"), geru.Deferred(A, 12) as D:
    for i in range(22):
        geru.gerc(D, D[:, i], D[i, :], 0.01j, beta=0.9)
print(hashlib.sha256(A).hexdigest(), "numba" in sys.modules)
"""


def sweep(folder, **env):
    done = python(folder, "-c", SWEEP, **env)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def random(dtype, *shape):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_the_bits_do_not_depend_on_the_width_of_a_step(dtype):
    """These sizes need every width. Reversed, an element falls in another, and its operands are strided."""
    A, x, y = random(dtype, 87, 151), random(dtype, 17, 87), random(dtype, 17, 151)

    def history(step):
        matrix, seen = A[::step, ::step].copy(), []
        with geru.use("numba"), geru.Deferred(matrix, 10) as D:
            for t in range(17):
                geru.gerc(D, x[t, ::step], y[t, ::step], 0.3, beta=0.9)
                seen += D[0 if step == 1 else -1][::step], D[:, 0 if step == 1 else -1][::step]
        return [array.tobytes() for array in (*seen, matrix[::step, ::step])]

    assert history(1) == history(-1)


def test_every_lane_gets_its_count_and_another_backend_may_go_on():
    A, x, y = np.zeros((2, 87, 151)), np.arange(87.0), np.arange(151.0)
    D = geru.Deferred(A, 4)
    for t in range(1, 12):
        geru.geru(D, x, y, backend="numba" if t % 3 else "numpy")
        for counts in (D._buffer.arrays.row_counts, D._buffer.arrays.column_counts):
            assert (counts == t % 4).all()
        with geru.use("numpy" if t % 3 else "numba"):
            assert (D[:, -1] == t * x[-1] * y).all()


@pytest.mark.parametrize("decay_shape", [(1, 1), (70, 1), (1, 8300)], ids=str)
def test_a_step_is_exact_where_only_some_blocks_take_the_shortcut(decay_shape):
    """The matrix has many blocks, two chunks, and work for two threads. A zero decay clears one block's NaN."""
    draw = np.random.default_rng(0).integers
    S = draw(-2, 3, (70, 8300)).astype("float32")
    plain = S.copy()
    with geru.use("numba"), geru.Deferred(S, 3) as D:
        for t in range(7):
            x, y, query = (draw(-2, 3, size).astype("float32") for size in (70, 8300, 8300))
            decay = draw(-1, 2, decay_shape).astype("float32") if t % 3 else np.ones(decay_shape, "float32")
            if t in (0, 3):
                D[-1, -1] = plain[-1, -1] = np.nan
            if t in (1, 5):
                decay[-1, -1] = 0
            expected = geru.step(plain, x, y, decay=decay, query=query, backend="numpy")
            np.testing.assert_array_equal(geru.step(D, x, y, decay=decay, query=query), expected)
    assert (plain == S).all()


def test_a_fold_of_dropped_tokens_keeps_a_negative_zero():
    S, ones = np.full((5, 7), -0.0, "float32"), np.ones(7, "float32")
    with geru.use("numba"), geru.Deferred(S, 3) as D:
        for _ in range(3):
            geru.step(D, ones[:5], ones, 0.0, query=ones)
        assert np.signbit(S).all()


def test_a_new_size_compiles_nothing():
    def use(m, n):
        with geru.use("numba"), geru.Deferred(np.ones((m, n)), 3) as D:
            for _ in range(5):
                geru.geru(D, D[:, 1], D[1, :], 0.1)
                D @ np.ones(n)

    use(20, 30)
    loaded = set(_machine._loaded)
    use(77, 41)
    assert set(_machine._loaded) == loaded


def test_a_second_process_does_not_import_numba(tmp_path):
    (first, was_imported), (second, is_imported) = (
        sweep(tmp_path, GERU_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2)
    )
    assert (first, was_imported, is_imported) == (second, "True", "False")


@pytest.mark.skipif(not _machine.IS_X86, reason="it names features of x86")
def test_a_processor_with_narrow_vectors_gives_the_same_bits(tmp_path):
    assert sweep(tmp_path, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="+fma")[0] == sweep(tmp_path)[0]
