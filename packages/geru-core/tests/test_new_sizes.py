"""A new size of a known kind skips validation and choice, and must come to the very same launch."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import geru
from geru._api.plan import Request
from geru._runtime import dispatch, overlap, registry, tuned
from tests.recorder import Recorder
from tests.variants import array


@pytest.fixture
def backend(monkeypatch):
    installed = registry.Installed("recorder", "1", Recorder())
    monkeypatch.setattr(registry, "working", lambda: (installed,))
    monkeypatch.setattr(dispatch, "shared_calls", dispatch.Calls(10_000))
    return installed.backend


@pytest.fixture
def validations(monkeypatch):
    seen, validate = [], dispatch.validate
    monkeypatch.setattr(dispatch, "validate", lambda *what: seen.append(what[0]) or validate(*what))
    return seen


def calls(dtype, whole, sizes):
    """Each makes a call on the corner of the same arrays."""
    A, x, y, totals, index = whole
    b, m, n = sizes
    A, x, y, totals = A[:b, :m, :n], x[:b, :m], y[:b, :n], totals[:b, :m]
    yield lambda: geru.geru(A, x, y, 0.5)
    yield lambda: geru.gerc(A[0], x[0], y[0], beta=x[0, :1].reshape(()))
    yield lambda: geru.step(A, x, y[:1], probe=y, query=y, out=totals)
    yield lambda: geru.step(whole[0][: b + 1, :m, :n], x, y, query=y, out=totals, index=index[:b])
    if dtype != "complex64":
        key, decay = geru.lazy(y).l2norm(), (geru.lazy(x)[..., None] * y[0]).exp()
        yield lambda: geru.step(A, x, key, decay=decay, query=key, gate=x[0], out=totals, store=False)
        yield lambda: geru.geru(A, x, y, epilogue=geru.Epilogue().bias(y[0]).reduce("mean", totals))


@pytest.mark.parametrize("layout", ["row", "column", "reversed"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_the_launch_is_that_of_a_first_call(backend, validations, monkeypatch, dtype, layout):
    A = array(5, 2048, 2048, dtype=dtype)
    A = {"row": A, "column": A.mT, "reversed": A[:, ::-1, ::-1]}[layout]
    whole = A, *(array(5, 2048, dtype=dtype) for _ in range(3)), np.arange(5, dtype="int32")
    generator, made = random.Random(0), 0
    for _ in range(60):
        sizes = (
            generator.choice([1, 2, 3, 4, 4]),
            *generator.choices([1, 7, 9, 64, 120, 128, 1000, 2044, 2047, 2048], k=2),
        )
        for call in calls(dtype, whole, sizes):
            call()
            warm = [(variant, geometry, operands[:6]) for variant, geometry, operands in backend.launches[:1]]
            backend.launches.clear()
            with monkeypatch.context() as patch:
                patch.setattr(dispatch, "shared_calls", dispatch.Calls(1))
                call()
            assert warm == [(variant, geometry, operands[:6]) for variant, geometry, operands in backend.launches[:1]]
            backend.launches.clear()
            made += 1
    assert made < len(validations) < 1.7 * made, "the comparison would be of first calls with first calls"


@pytest.mark.parametrize("new", [np.zeros, torch.zeros], ids=["numpy", "torch"])
def test_a_factorisation_validates_a_few_times_and_solves_for_no_overlap(backend, validations, monkeypatch, new):
    monkeypatch.setattr(overlap, "_may_share", lambda *what: pytest.fail("the quick proof did not do"))
    for A in (new((600, 600)), new((600, 600)).T):
        for k in range(599):
            geru.geru(A[k + 1 :, k + 1 :], A[k + 1 :, k], A[k, k + 1 :], -1.0)
    assert len(backend.launches) == 2 * 599
    assert len(validations) < 40


def test_a_new_size_is_still_checked(validations):
    memory, x = np.zeros((8, 8)), np.ones(64)
    wide = np.lib.stride_tricks.as_strided(memory, (4, 10), memory.strides)
    geru.geru(wide[:, :7], x[:4], x[:7])
    geru.geru(wide[:, :8], x[:4], x[:8])
    assert len(validations) == 1
    for A, vectors, message in [
        (wide, (x[:4], x[:10]), "overlap itself"),
        (wide[:, :6], (x[:4], x[:7]), "^y has shape"),
        (wide[:, :5], (x[:1], x[:5]), "^x has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            geru.geru(A, *vectors)
    assert memory.sum() == 4 * 7 + 4 * 8


def test_a_vector_that_comes_to_overlap_at_a_new_size_is_read_first():
    A, y = np.ones((4, 8)), np.arange(8.0)
    for n in (4, 5, 7):
        expected = geru.reference.geru(A[:, :n], A[:, 6], y[:n])
        assert (geru.geru(A[:, :n], A[:, 6], y[:n]) == expected).all()


def test_each_size_gets_the_config_of_its_own_bucket(backend):
    A, v = array(512, 512), array(512)
    config = {"walk": "flat", "threads": 64, "unroll": 4}
    tuned.save(registry.working()[0], Request(geru.geru, (A[:200, :200], v[:200], v[:200]), {}).problem, config, 1.0)
    for n in (400, 240, 220, 100, 200, 300):
        geru.geru(A[:n, :n], v[:n], v[:n])
    assert [variant.threads == 64 for variant, _, _ in backend.launches] == [False, True, True, False, True, False]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.data())
def test_the_quick_proof_is_never_wrong(data):
    whole = np.zeros((3, 7, 6), np.float32).transpose(data.draw(st.permutations(range(3))))
    A = whole[tuple(data.draw(st.slices(n)) for n in whole.shape)]
    source = whole.view(np.float16) if whole.flags.c_contiguous else whole
    row = source[tuple(data.draw(st.integers(0, n - 1)) for n in source.shape[:1])]
    x = data.draw(st.sampled_from([row[0], row[:, -1], row.diagonal(), row[-1, ::-1]]))[: A.shape[1]]
    A = A[:, : len(x)]
    problem = Request(geru.geru, (A, x, np.zeros(A.shape[2])), {}).problem
    watch, shapes = overlap.Watch(problem), [operand and operand.shape for operand in problem.operands]
    if A.size and watch.interleave(watch.pairs[0], shapes, x.ctypes.data - A.ctypes.data):
        assert not np.shares_memory(A, x)


@pytest.mark.parametrize("sizes", [(6, 5, 4, 7, 3), (8, 7, 6, 5, 7, 4)], ids=str)
def test_views_that_shrink_and_grow_are_judged_at_their_own_size(sizes):
    A, y = np.arange(32.0).reshape(4, 8), np.arange(8.0)
    for n in sizes * 2:
        expected = geru.reference.geru(A[:, :n], A[:, 6], y[:n], 0.5)
        assert (geru.geru(A[:, :n], A[:, 6], y[:n], 0.5) == expected).all()


def test_an_overlap_at_a_larger_size_is_no_error_at_a_smaller_one():
    A, v = np.zeros((2, 16)), np.ones(8)
    for n, start in [(8, 8), (7, 8), (4, 4), (4, 4)]:
        geru.geru(A[:, :n], v[:2], v[:n], out=A[:, start : start + n])
    assert A[0].tolist() == [0] * 4 + [1] * 12
