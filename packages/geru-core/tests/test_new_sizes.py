"""An entry serves many sizes, and must check and launch at each just as an entry made for that size does."""

import random
import weakref
from contextlib import closing
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import geru
from geru._api.plan import Request
from geru._base.symbolic import Trace
from geru._runtime import dispatch, overlap, registry, tuned
from geru._runtime.choice import choose
from geru._runtime.entry import Tracer
from tests.kernels import array
from tests.recorder import Recorder
from tests.sample import sample


@pytest.fixture
def backend(monkeypatch):
    installed = registry.Installed("recorder", "1", Recorder())
    monkeypatch.setattr(registry, "working", lambda: (installed,))
    dispatch.forget_calls()
    yield installed.backend
    dispatch.forget_calls()


@pytest.fixture
def traces(monkeypatch):
    """For each entry that is made, whether it is exact."""
    seen, entry = [], Tracer.entry

    def noting(tracer, operands):
        made = entry(tracer, operands)
        seen.append(tracer.is_exact)
        return made

    monkeypatch.setattr(Tracer, "entry", noting)
    dispatch.forget_calls()
    return seen


def exactly(recipe, backend, operands):
    """`dispatch.call`, with a new exact entry."""
    adapter = dispatch.adapter_of(recipe, operands)
    with closing(Trace()) as trace:
        tracer = Tracer(trace=trace, adapter=adapter, recipe=recipe, choose=lambda p: choose(p, backend), is_exact=True)
        return tracer.entry(operands)(*operands)


def calls(dtype, whole, sizes):
    """Each makes a call on the corner of the same arrays."""
    A, x, y, totals, index = whole
    b, m, n = sizes
    A, x, y, totals = A[:b, :m, :n], x[:b, :m], y[:b, :n], totals[:b, :m]
    yield lambda: geru.geru(A, x, y, 0.5)
    yield lambda: geru.gerc(A[0], x[0], y[0], beta=x[0, :1].reshape(()))
    yield lambda: geru.step(A, x, y[:1], probe=y, query=y, out=totals)
    yield lambda: geru.step(whole[0][: b + 1, :m, :n], x, y, query=y, out=totals, index=index[:b])
    yield lambda: geru.rank_k(A, whole[1][:, :m].T, whole[2][:, :n].T)
    yield lambda: geru.scan(A[0], x, y, probe=y, query=y, out=totals)
    if dtype != "complex64":
        key, decay = geru.lazy(y).l2norm(), (geru.lazy(x)[..., None] * y[0]).exp()
        yield lambda: geru.step(A, x, key, decay=decay, query=key, gate=x[0], out=totals, store=False)
        yield lambda: geru.geru(A, x, y, epilogue=geru.Epilogue().bias(y[0]).reduce("mean", totals))


TYPES_AND_LAYOUTS = list(product(["float16", "float32", "complex64"], ["row", "column", "reversed", "contiguous"]))


@pytest.mark.parametrize(("dtype", "layout"), sample(TYPES_AND_LAYOUTS, seed=0))
def test_the_launches_are_those_of_an_exact_entry(backend, traces, monkeypatch, dtype, layout):
    def launches_of(call):
        call()
        found = [(spec, args, operands[:1]) for spec, args, operands in backend.launches]
        backend.launches.clear()
        return found[-1:], [launch[:2] for launch in found]  # the others may begin with a workspace

    memory = array(5, 2048, 2048, dtype=dtype)
    A = {"row": memory, "column": memory.mT, "reversed": memory[:, ::-1, ::-1], "contiguous": memory}[layout]
    vectors = *(array(5, 2048, dtype=dtype) for _ in range(3)), np.arange(5, dtype="int32")
    generator, made = random.Random(0), 0
    for _ in range(12):
        first = generator.choice([1, 2, 4]), *generator.choices([1, 7, 64, 120, 1000, 1536, 2031], k=2)
        for growth in (0, 1, 8, 16):  # near sizes often pass the same guards
            _, m, n = sizes = tuple(size + growth * (size > 4) for size in first)
            A = memory.reshape(-1)[: 5 * m * n].reshape(5, m, n) if layout == "contiguous" else A
            for call in calls(dtype, (A, *vectors), sizes):
                general = launches_of(call)
                with monkeypatch.context() as patch:
                    patch.setattr(geru._api.calls, "call", exactly)
                    exact = launches_of(call)
                assert general[1] == exact[1]
                assert general[0] == exact[0] or len(general[1]) > 1
                made += 1
    assert len(traces) - made < 0.75 * made, "the comparison would be of first calls with first calls"


@pytest.mark.parametrize("new", [np.empty, torch.empty], ids=["numpy", "torch"])
@pytest.mark.parametrize("is_transposed", [False, True], ids=["row-major", "column-major"])
def test_factorisations_of_any_size_share_a_few_entries_and_kernels(backend, traces, new, is_transposed):
    for size in (2048, 700, 901, 1302):
        A = new((size, size)).T if is_transposed else new((size, size))
        for k in range(1, size):
            geru.geru(A[k:, k:], A[k:, k - 1], A[k - 1, k:], -1.0)
    assert len(backend.launches) == 2047 + 699 + 900 + 1301, "no vector needs a copy"
    assert len({spec for spec, _, _ in backend.launches}) <= 3
    assert len(traces) <= 8


def test_small_matrices_of_any_width_share_one_entry(backend, traces):
    for n in range(2, 3000):
        geru.geru(array(64, n), array(64), array(n))
    assert traces == [False]


def test_a_shape_that_comes_often_gets_an_exact_entry(backend, traces):
    for _ in range(200):
        for n in (5, 6, 7):
            geru.geru(array(4, n), array(4), array(n))
    assert traces == [False, True, True, True]


def test_a_backend_without_symbolic_sizes_is_compiled_for_each_shape(backend, traces):
    backend.symbolic_sizes = False
    for n in (5, 6, 5, 6):
        geru.geru(array(4, n), array(4), array(n))
    assert traces == [True, True]
    assert [args.bounds for _, args, _ in backend.launches] == [(20,), (24,)] * 2


@pytest.mark.parametrize("name", ["numpy", "numba"])
def test_an_entry_keeps_no_array(name):
    dispatch.forget_calls()
    arrays = [np.ones(shape) for shape in [(3, 4), 3, 4]]
    geru.step(*arrays, query=arrays[2], backend=name)
    references = list(map(weakref.ref, arrays))
    arrays.clear()
    assert [reference() for reference in references] == [None] * 3


def test_a_new_size_is_still_checked(traces):
    memory, x = np.zeros((8, 8)), np.ones(64)
    wide = np.lib.stride_tricks.as_strided(memory, (4, 10), memory.strides)
    geru.geru(wide[:, :6], x[:4], x[:6])
    geru.geru(wide[:, :7], x[:4], x[:7])
    assert traces == [False]
    for A, vectors, message in [
        (wide, (x[:4], x[:10]), "overlap itself"),
        (wide[:, :6], (x[:4], x[:7]), "^y has shape"),
        (wide[:, :5], (x[:1], x[:5]), "^x has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            geru.geru(A, *vectors)
    assert memory.sum() == 4 * 6 + 4 * 7


def test_a_row_and_a_column_of_the_target_cost_a_copy_each(backend, traces, monkeypatch):
    copies, adapter = [], registry.adapter_named("numpy")
    monkeypatch.setattr(adapter, "copy", lambda vector: copies.append(vector.shape) or vector.copy())
    A = array(9, 8)
    geru.geru(A, A[:, 1], A[1])
    copies.clear()
    for k in range(2, 8):
        geru.geru(A, A[:, k], A[k])
    assert (copies, traces) == ([(9,), (8,)] * 6, [False])


def test_a_vector_that_comes_to_overlap_at_a_new_size_is_read_first():
    A, y = np.ones((4, 8)), np.arange(8.0)
    for n in (4, 5, 7):
        expected = geru.reference.geru(A[:, :n], A[:, 6], y[:n])
        assert (geru.geru(A[:, :n], A[:, 6], y[:n]) == expected).all()


def test_each_size_gets_the_config_of_its_own_bucket(backend):
    A, v = array(512, 512), array(512)
    config = {"family": "ger", "kernel": "flat", "threads": 64, "rows_per_thread": 4}
    tuned.save(registry.working()[0], Request(geru.geru, (A[:200, :200], v[:200], v[:200]), {}).problem, config, 1.0)
    for n in (400, 240, 220, 100, 200, 300):
        geru.geru(A[:n, :n], v[:n], v[:n])
    assert [spec.threads == 64 for spec, _, _ in backend.launches] == [False, True, True, False, True, False]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.data())
def test_the_closed_form_test_is_never_wrong(data):
    whole = np.zeros((3, 7, 6), np.float32).transpose(data.draw(st.permutations(range(3))))
    A = whole[tuple(data.draw(st.slices(n)) for n in whole.shape)]
    source = whole.view(np.float16) if whole.flags.c_contiguous else whole
    row = source[tuple(data.draw(st.integers(0, n - 1)) for n in source.shape[:1])]
    x = data.draw(st.sampled_from([row[0], row[:, -1], row.diagonal(), row[-1, ::-1]]))[: A.shape[1]]
    A = A[:, : len(x)]
    problem = Request(geru.geru, (A, x, np.zeros(A.shape[2])), {}).problem
    if A.size and not overlap.may_overlap(problem.x, problem.a, x.ctypes.data - A.ctypes.data):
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
