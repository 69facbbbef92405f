"""Offsets beyond 32 bits and grids beyond 65,535 blocks. These run where the memory is there."""

import numpy as np
import pytest
from pytest import mark

import geru

pytestmark = [mark.clause("large"), mark.slow, mark.xdist_group("large")]


def room(rig, dtype, shape, strides=None):
    """An array that is neither filled nor mirrored on the host. Strides are in elements."""
    size = np.dtype(dtype).itemsize
    strides = strides or [int(np.prod(shape[k + 1 :])) for k in range(len(shape))]
    needed = (1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))) * size
    if rig.place.free_bytes() < 2 * needed:
        pytest.skip(f"needs {2 * needed / 2**30:.1f} GiB of free memory")
    return rig.place.view(rig.place.allocate(needed), dtype, shape, tuple(s * size for s in strides), 0)


def pattern(rig, length, period):
    return rig.array(np.tile(np.arange(1, period + 1, dtype=np.float16), length // period + 1)[:length], "float16")


def has_the_bits(rig, array, expected):
    """NumPy is slow to compare float16 as numbers."""
    return (rig.place.download(array).view(np.uint16) == expected.view(np.uint16)).all()


@mark.parametrize("transposed", [False, True])
def test_strides_that_reach_past_2_to_the_31(rig, transposed):
    A = room(rig, "float16", (3, 2), (2**30, 1))
    A, x, y = (A.T, [1, 2], [3, 4, 5]) if transposed else (A, [3, 4, 5], [1, 2])
    A[...] = 1
    sums = rig.output(len(x))
    rig.call(geru.geru, A, rig.array(x, "float16"), rig.array(y, "float16"))
    assert (rig.place.download(A) == 1 + np.outer(x, y)).all()
    rig.call(geru.geru, A, rig.array(x), rig.array(y), epilogue=geru.Epilogue().reduce("sum", sums.native))
    assert (sums.read() == (1 + 2 * np.outer(x, y)).sum(1)).all()


@mark.parametrize("stride", [2**30, 2**31 + 8])
def test_a_product_that_reaches_past_2_to_the_31(rig, stride):
    """The factors lie beside the matrix, and one of them takes that stride along k."""
    whole = room(rig, "float16", (2 + (stride < 2**31), 32), (stride, 1))
    whole[...] = 2
    rig.call(geru.rank_k, whole[:, :8], whole[:, 8:10], whole[:2, 16:24].T)
    assert (rig.place.download(whole) == [10] * 8 + [2] * 24).all()


@mark.parametrize("shape", [(2**26, 1), (1, 2**26)], ids=str)
def test_one_very_long_axis(rig, shape):
    A, x, y = room(rig, "float16", shape), pattern(rig, shape[0], 7), pattern(rig, shape[1], 5)
    A[...] = 1
    rig.call(geru.geru, A, x, y)
    longer = max(x, y, key=lambda vector: vector.host.size)
    assert has_the_bits(rig, A, longer.host.reshape(shape) + 1)


@mark.parametrize("transposed", [False, True])
def test_more_than_2_to_the_31_elements(rig, transposed):
    rig.only(rig.place.kind != "cpu" or not transposed, "a GPU, to be quick")
    A = room(rig, "float16", (32_771, 65_537))
    A = A.T if transposed else A
    x, y = pattern(rig, A.shape[0], 7), pattern(rig, A.shape[1], 5)
    A[...] = 1
    rig.call(geru.geru, A, x, y)
    for k in range(7):
        assert has_the_bits(rig, A[k::7], (k + 1) * y.host + 1)
    largest = rig.output(A.shape[0])
    rig.call(geru.geru, A, x, y, epilogue=geru.Epilogue().reduce("max", largest.native))
    assert (largest.read() == 1 + 10 * x.host).all()


def test_rows_of_2_to_the_24(rig):
    A, y = room(rig, "float32", (2, 2**24)), pattern(rig, 2**24, 4)
    A[...] = -2.5
    sums, least = rig.output(2), rig.output(2)
    epilogue = geru.Epilogue().reduce("mean", sums.native).reduce("min", least.native)
    rig.call(geru.geru, A, rig.array([1, 3]), y, epilogue=epilogue)
    np.testing.assert_allclose(sums.read(), [0, 5], atol=1e-3)
    assert least.read().tolist() == [-1.5, 0.5]


def test_a_pool_past_2_to_the_31(rig):
    S = room(rig, "float16", (5, 8, 16), (2**29 + 8, 16, 1))
    S[...] = 1
    x, y = rig.array([np.arange(8)] * 2), rig.array([np.ones(16)] * 2)
    o = rig.call(geru.step, S, x, y, query=y, index=rig.array([4, 0], "int32"))
    expected = np.ones((5, 8, 16))
    expected[[4, 0]] += np.arange(8)[:, None]
    assert (rig.place.download(S) == expected).all()
    assert (rig.place.download(o) == expected[[4, 0]].sum(-1)).all()
