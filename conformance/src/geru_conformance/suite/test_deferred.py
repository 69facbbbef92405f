"""Deferred updates. Most cases use one pool and one capacity, so that they share their kernels."""

import numpy as np
import pytest
from pytest import mark

import geru
from geru_conformance._deferred import ALL, Followed, deferred
from geru_conformance._rig import TYPES

pytestmark = mark.clause("deferred")

POOL, CAPACITY = (3, 5, 7), 4


@pytest.fixture(autouse=True)
def on_the_backend(rig):
    """A read and a flush take no `backend`."""
    with geru.use(rig.backend):
        yield


def pool(rig, updates=2, dtype="float32", layout="row", buffer_dtype=None):
    """The usual pool, after some updates."""
    d = Followed(rig, rig.random(POOL, dtype, layout), CAPACITY, buffer_dtype)
    d.update_at_random(updates)
    return d


def sweep(d, updates, **arguments):
    for _ in range(updates):
        d.update_at_random(**arguments)
        d.read_lines()
    d.flush()


def test_a_known_deferred_result(rig):
    A, x, y = rig.array(np.zeros((2, 3))), rig.array([1, 2]), rig.array([3, 4, 5])
    with deferred(rig, A, CAPACITY) as D:
        assert (tuple(D.shape), D.dtype, D.capacity) == ((2, 3), A.native.dtype, CAPACITY)
        assert rig.call(geru.geru, D, x, y) is D
        assert rig.call(geru.ger, D, x, y, 2.0, beta=-1.0) is D
        assert rig.place.download(D[1, :]).tolist() == [6, 8, 10]
        assert rig.place.download(D[:, 2]).tolist() == [5, 10]
        assert rig.place.download(D[0, 1]) == 4
        assert rig.place.download(D @ y.native).tolist() == [50, 100]
        assert rig.place.download(x.native @ D).tolist() == [15, 20, 25]
        assert not A.read().any()
    assert A.read().tolist() == [[3, 4, 5], [6, 8, 10]]


@mark.parametrize("dtype", TYPES)
def test_each_type_deferred(rig, dtype):
    d = pool(rig, dtype=dtype)
    d.multiply_on_both_sides()
    sweep(d, CAPACITY + 1)


@mark.parametrize(("op", "dtype"), [("gerc", "complex64"), ("gerc", "float32"), ("ger", "float32")])
def test_each_update_deferred(rig, op, dtype):
    alpha, beta = (0.5 - 2j, 0.75j) if "complex" in dtype else (-2.0, 0.75)
    sweep(pool(rig, dtype=dtype), CAPACITY, op=op, alpha=alpha, beta=beta)


@mark.parametrize(
    "types",
    [("float32", "float16", "float64"), ("complex64", "float32", "complex128"), ("complex64", "complex64", "float16")],
    ids="-".join,
)
def test_mixed_types_deferred(rig, types):
    d = pool(rig, dtype=types[0])
    for _ in range(CAPACITY - 1):
        d.update(rig.random((3, 5), types[1]), rig.random((3, 7), types[2]), 0.3, op="gerc")
        d.read_lines()
    d.flush()


@mark.parametrize(("dtype", "buffer_dtype"), [("float32", "float16"), ("bfloat16", "bfloat16")])
def test_a_narrow_buffer(rig, dtype, buffer_dtype):
    d = pool(rig, dtype=dtype, buffer_dtype=buffer_dtype)
    d.multiply_on_both_sides()
    sweep(d, CAPACITY + 1)


@mark.edges
@mark.parametrize("layout", ["column", "view", "reversed", "batch first"])
def test_each_layout_deferred(rig, layout):
    d = pool(rig, layout=layout)
    d.update(rig.random((3, 5), layout=layout), rig.random((3, 7), layout=layout))
    d.multiply_on_both_sides()
    sweep(d, 2)


def test_deferred_batches_broadcast(rig):
    d = Followed(rig, rig.random((2, *POOL)), CAPACITY)
    for _ in range(CAPACITY + 2):
        d.update(rig.random((2, 1, 5)), rig.random(7), rig.random(3), beta=rig.random((2, 1)))
        d.read_lines()
    for key in [(1, 2, 3), (1, ALL, ALL, 3), (ALL, -1, 0, 0)]:
        d.read(key)
    d.flush([1])
    d.multiply_on_both_sides()
    sweep(d, 2)


@mark.edges
@mark.parametrize("capacity", [1, 2, 7, 64, None])
def test_each_capacity(rig, capacity):
    d = Followed(rig, rig.random(POOL), capacity)
    assert d.D.capacity == capacity or (capacity is None and 1 <= d.D.capacity <= 64)
    d.update_at_random(d.D.capacity - 1, beta=0.98)
    d.read_lines()
    d.multiply_on_both_sides()
    sweep(d, 3)


@mark.edges
@mark.parametrize(
    "shape", [(0, 5, 7), (3, 0, 7), (3, 5, 0), (1, 1, 1), (3, 1, 131), (3, 259, 1), (2, 129, 261)], ids=str
)
def test_each_size_deferred(rig, shape):
    d = Followed(rig, rig.random(shape), CAPACITY)
    sweep(d, CAPACITY + 1)
    d.update_at_random(2)
    d.multiply_on_both_sides()
    d.flush()
