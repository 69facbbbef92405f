"""Deferred updates. Most cases use one pool and one capacity, so that they share their kernels."""

import random

import numpy as np
from pytest import mark

import geru
from geru_conformance._arrays import LAYOUTS
from geru_conformance._deferred import ALL, Followed, deferred
from geru_conformance._programs import Decoding, Program
from geru_conformance._rig import TYPES
from geru_conformance._tokens import Tokens, whole_numbers

pytestmark = [mark.clause("deferred"), mark.usefixtures("on_the_backend")]

POOL, CAPACITY = (3, 5, 7), 4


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
    d.assign((0, 1), rig.random((5, 7)))  # so that only a part of that slot is due
    sweep(d, CAPACITY + 1)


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


def test_operands_may_change_once_the_call_has_returned(rig):
    d = pool(rig, 0)
    for _ in range(CAPACITY + 1):
        x, y, alpha, beta = (rig.random(shape) for shape in [(3, 5), (3, 7), 3, 3])
        d.update(x, y, alpha, beta=beta)
        for operand in (x, y, alpha, beta):
            operand.native[...] = np.nan
        d.read_lines()
    d.flush()


@mark.edges
def test_deferred_operands_that_are_views_of_the_matrix(rig):
    """They are what `A` holds before the call, even in the call that folds."""
    d = pool(rig, 0)
    for _ in range(CAPACITY + 1):
        d.update(d.A[..., 1], d.A[:, 2], d.A[:, 0, 0], beta=d.A[:, 1, 1])
    d.multiply(d.A[0, 0])
    d.assign(0, d.A[1])
    d.flush()


def test_a_sweep_of_sherman_morrison(rig):
    """Each update takes its vectors from reads. It adds 1 to an element on the diagonal of the inverse."""
    matrix = 8 * np.eye(7) + rig.generator.uniform(-0.5, 0.5, (7, 7))
    G = rig.array(np.linalg.inv(matrix))
    with deferred(rig, G, CAPACITY) as D:
        for i in range(7):
            geru.geru(D, D[:, i], D[i, :], -1 / (1 + float(D[i, i])))
    np.testing.assert_allclose(G.read(), np.linalg.inv(matrix + np.eye(7)), atol=1e-6, rtol=0)


def nans(rig, shape, dtype="float32"):
    return rig.array(np.full(shape, np.nan), dtype)


@mark.parametrize("before", range(CAPACITY))
@mark.parametrize("as_array", [False, True], ids=["number", "array"])
def test_a_zero_alpha_defers_no_nan(rig, as_array, before):
    d = pool(rig, before)
    alpha, beta = (rig.array([0, 1, -0.0]), rig.array([1, 1, 0.5])) if as_array else (0.0, 0.5)
    d.update(nans(rig, (3, 5)), rig.array(np.full((3, 7), np.inf)), alpha, beta=beta)
    d.read_lines()
    d.multiply_on_both_sides()
    d.flush()
    assert np.isfinite(d.A.read()[::2]).all()


@mark.parametrize("before", range(CAPACITY))
@mark.parametrize(("dtype", "as_array"), [("float32", False), ("float32", True), ("complex64", False)])
def test_a_zero_beta_clears_the_matrix_and_the_pending_updates(rig, dtype, as_array, before):
    d = Followed(rig, nans(rig, POOL, dtype), CAPACITY)
    for _ in range(before):
        d.update(nans(rig, (3, 5), dtype), nans(rig, (3, 7), dtype), beta=np.nan)
    alpha, beta = (rig.array([1, 1, 0]), rig.array([0, 1, -0.0])) if as_array else (1.0, 0.0)
    d.update_at_random(1, alpha, beta=beta)
    d.read_lines()
    d.multiply_on_both_sides()
    sweep(d, 1)
    assert np.isfinite(d.A.read()[::2]).all()


def test_a_pending_nan_spoils_only_its_own_row_and_column(rig):
    d = pool(rig, 1)
    x, y = np.ones((3, 5)), np.zeros((3, 7))
    x[0, -1], y[1, 0] = np.nan, np.inf
    d.update(rig.array(x), rig.array(y))
    sweep(d, 1)
    assert np.isfinite(d.A.read()).sum() == 3 * 5 * 7 - 7 - 5


@mark.parametrize("folded", [False, True], ids=["dropped", "folded"])
def test_nothing_is_left_of_the_updates_of_a_replaced_slot(rig, folded):
    """Its part of the buffer is full of NaN, past the count."""
    d = pool(rig, 0)
    for _ in range(CAPACITY - 1 + folded):
        d.update(nans(rig, (3, 5)), nans(rig, (3, 7)), beta=np.nan)
    d.assign(1, rig.random((5, 7)))
    for _ in range(2):
        d.read_lines()
        d.multiply_on_both_sides()
        d.update_at_random()
    d.flush()
    assert np.isfinite(d.A.read()[1]).all()


def test_a_flush_leaves_the_bits_of_a_matrix_with_nothing_pending(rig):
    d = pool(rig)
    d.assign(1, rig.array(np.resize([-0.0, np.inf, 1e-45, np.nan, 1], (5, 7))))
    before = d.A.read()[1].tobytes()
    d.flush()
    assert d.A.read()[1].tobytes() == before


LINES = [
    np.s_[1, 2],
    np.s_[-1, -5, :],
    np.s_[2, :, -7],
    np.s_[0, 4, 6],
    np.s_[:, 0],
    np.s_[:, :, 6],
    np.s_[:, 1, 1],
    np.s_[1, ..., 3],
    np.s_[np.int64(1), np.int32(2), ...],
    np.s_[1:, 2],
    np.s_[0, 1:4, 2],
    np.s_[..., 2, ::3],
    np.s_[:, 2:2, 1],
]


@mark.edges
@mark.parametrize("updates", [0, 2])
def test_a_line_folds_nothing_and_is_a_new_array(rig, updates):
    d = pool(rig, updates)
    for _ in range(2):
        for key in LINES:
            if (result := d.read(key)).ndim:
                result[...] = 99
        d.multiply(rig.random(7))[...] = 99
        d.multiply(rig.random(5), is_on_the_right=False)[...] = 99
    d.flush()


def test_a_line_keeps_what_it_held(rig):
    d = pool(rig)
    row = d.read(np.s_[:, 1])
    held = rig.place.download(row)
    d.read(np.s_[:, 2])
    sweep(d, CAPACITY)
    assert (rig.place.download(row) == held).all()


@mark.parametrize(
    "key", [..., 1, np.s_[:, 1:3, ::2], np.s_[None, 1, 2], [2, 0], np.s_[:, [0, 4], [1, 6]], "index"], ids=str
)
def test_any_other_key(rig, key):
    d = pool(rig)
    d.read(rig.array([2, 2, 0], "int64") if key == "index" else key, may_flush=True)[...] = 99
    sweep(d, 1)


def test_a_product_with_a_matrix(rig):
    d, identity = pool(rig), rig.array(np.eye(7))
    right = rig.place.download(d.D @ identity.native)
    d.flush()
    assert (right == d.A.read()).all()
    d.update_at_random()
    left = rig.place.download(identity.native[:5, :5] @ d.D)
    d.flush()
    assert (left == d.A.read()).all()


@mark.parametrize("slots", [1, -1, np.s_[1:], np.s_[::2, :, :], np.s_[0, ...], [2, 0], "index", "mask", ...], ids=str)
def test_assigning_slots_touches_no_other(rig, slots):
    d = pool(rig)
    key = on_host = slots
    if slots in ("index", "mask"):
        key = rig.array([2, 0], "int64") if slots == "index" else rig.array([True, False, True], "bool")
        on_host = key.host
    d.assign(key, rig.random(d.value[on_host].shape))
    sweep(d, CAPACITY + 1)
    d.update_at_random()
    d.assign(key, 2.0)
    sweep(d, 1)


@mark.parametrize(
    "key", [np.s_[1, 2], np.s_[..., 3], np.s_[0, 0, 0], np.s_[:, 1:3, ::2], np.s_[[0, 1], [2, 3]]], ids=str
)
def test_assigning_a_part_of_a_matrix(rig, key):
    d = pool(rig)
    d.assign(key, rig.random(d.value[key].shape), may_flush=True)
    sweep(d, 2)


@mark.parametrize("index", [1, [2, 0], [], [1, 1], [-1, 3, 1], "int32", "int64"], ids=str)
def test_flushing_slots_touches_no_other(rig, index):
    d = pool(rig)
    d.flush(rig.array([-1, 2, 7], index) if isinstance(index, str) else index)
    d.read_lines()
    d.multiply_on_both_sides()
    sweep(d, 2 * CAPACITY)


@mark.parametrize(("dtype", "beta"), [("bfloat16", 1 - 2**-10), ("float16", 1 - 2**-13)])
def test_a_16_bit_matrix_goes_on_decaying(rig, dtype, beta):
    """One update takes away a quarter of an ulp, which rounding would give back."""
    d = Followed(rig, rig.array(np.ones(POOL), dtype), CAPACITY)
    d.update_at_random(CAPACITY - 1, 0.0, beta=beta)
    assert (rig.place.download(d.read(np.s_[..., 0])) < 1).all()
    d.update_at_random(2 * CAPACITY + 1, 0.0, beta=beta)
    assert (d.A.read().astype(float) == 1 - 3 * CAPACITY * (1 - beta)).all()


@mark.parametrize("dtype", ["float32", "float64"])
def test_many_deferred_updates_are_within_the_bound_of_a_scan(rig, dtype):
    """The other cases start again from each fold. Here the error adds up over all of them."""
    tokens = 10 * CAPACITY + 1
    S, x, y = rig.random(POOL, dtype), rig.random((tokens, 3, 5), dtype), rig.random((tokens, 3, 7), dtype)

    def one_by_one(S_native, x, y, alpha, out, decay):
        with deferred(rig, S, CAPACITY) as D:
            for token in range(tokens):
                geru.geru(D, x[token], y[token], alpha, beta=decay)

    rig.scan(S, x, y, 0.1, decay=0.97, via=one_by_one)


@mark.parametrize("dtype", ["float32", "bfloat16"])
@mark.parametrize("matrix", [(5, 7), (129, 261)], ids=str)
def test_a_deferred_matrix_has_the_same_bits_in_any_batch(rig, matrix, dtype):
    """In the pool, its neighbours are flushed and replaced, so that they fold at other times."""
    rig.needs_promise("batch-invariance")
    (m, n), updates = matrix, 3 * CAPACITY - 1
    S, x, y = (rig.random(shape, dtype) for shape in [(3, m, n), (updates, 3, m), (updates, 3, n)])

    def history(slots, own, is_staggered):
        A, seen = rig.array(S.host[slots], dtype), []
        with deferred(rig, A, CAPACITY) as D:
            for t in range(updates):
                geru.geru(D, x.native[t, slots], y.native[t, slots], 0.3, beta=0.9)
                if is_staggered and t == 0:
                    D.flush([0])
                if is_staggered and t == 2:
                    D[2] = 1.0
                if t == CAPACITY + 1:
                    D.flush([own])
                arrays = D[:, 1], D[..., 2], D[:, 3, 4], A.native
                seen.append([rig.place.download(array)[own].tobytes() for array in arrays])
        return seen, A.read()[own].tobytes()

    alone = history(slice(1, 2), 0, is_staggered=False)
    assert history(ALL, 1, is_staggered=False) == alone
    assert history(ALL, 1, is_staggered=True) == alone


@mark.parametrize("dtype", ["float32", "complex64"])
@mark.parametrize("own", [1, 3, 9])
def test_a_flush_gives_the_same_bits_beside_a_fuller_buffer(rig, own, dtype):
    rig.needs_promise("batch-invariance")
    state, x, y = (rig.random(shape, dtype).native for shape in [(129, 261), (own, 3, 129), (own, 3, 261)])

    def flushed(others):
        A = rig.random((3, 129, 261), dtype)
        with deferred(rig, A, 64) as D:
            for _ in range(others):
                geru.geru(D, x[0], y[0])
            D[1] = state
            for t in range(own):
                geru.geru(D, x[t], y[t], 0.3, beta=0.9)
        return A.read()[1].tobytes()

    assert flushed(0) == flushed(2) == flushed(50)


OTHER_CALLS = {
    "syr": lambda M, v, out: geru.syr(M, v),
    "syr with a query": lambda M, v, out: geru.syr(M, v, query=v),
    "rank_k": lambda M, v, out: geru.rank_k(M, v[:, None], v[:, None]),
    "step with a full decay": lambda M, v, out: geru.step(M, v, v, decay=v[:, None] + v, query=v),
    "epilogue": lambda M, v, out: geru.geru(M, v, v, epilogue=geru.Epilogue().relu()),
    "out": lambda M, v, out: geru.geru(M, v, v, out=out),
    "itself as out": lambda M, v, out: geru.geru(M, v, v, out=M),
}


@mark.parametrize("name", OTHER_CALLS)
def test_any_other_call_sees_the_value(rig, name):
    A, v, w = whole_numbers(rig, 7, 7), whole_numbers(rig, 7).native, whole_numbers(rig, 7).native

    def outcome(M):
        out = rig.output((7, 7)).native
        geru.geru(M, v, w)
        result = OTHER_CALLS[name](M, v, out)
        geru.geru(M, w, v)
        return result is M, None if result is M or result is None else rig.place.download(result).tolist()

    plain = rig.array(A.host)
    with deferred(rig, A, CAPACITY) as D:
        assert outcome(D) == outcome(plain.native)
    assert (A.read() == plain.read()).all()


#: What torch raises for shapes that do not match is a RuntimeError.
MISMATCH = (ValueError, RuntimeError)
BAD_CALLS = {
    "short x": (ValueError, "^x has shape", lambda r, D, x, y: geru.geru(D, x[:, 1:], y)),
    "another batch": (ValueError, "^y has shape", lambda r, D, x, y: geru.geru(D, x, y[1:])),
    "list as y": (TypeError, "^y must be.*not list", lambda r, D, x, y: geru.geru(D, x, [1.0] * 7)),
    "integer x": (TypeError, "^x has type", lambda r, D, x, y: geru.geru(D, r.random(5, "int32").native, y)),
    "complex alpha": (TypeError, "^alpha is complex", lambda r, D, x, y: geru.geru(D, x, y, 1j)),
    "None as beta": (TypeError, "^beta must be", lambda r, D, x, y: geru.geru(D, x, y, beta=None)),
    "long alpha": (ValueError, "^alpha has shape", lambda r, D, x, y: geru.geru(D, x, y, y[0])),
    "bad out": (ValueError, "^out has shape", lambda r, D, x, y: geru.geru(D, x, y, out=y)),
    "unknown backend": (ValueError, "nonesuch", lambda r, D, x, y: geru.geru(D, x, y, backend="nonesuch")),
    "not square": (ValueError, "square", lambda r, D, x, y: geru.syr(D, x)),
    "short query": (ValueError, "^query has shape", lambda r, D, x, y: geru.step(D, x, y, query=x)),
    "row past the end": (IndexError, ".", lambda r, D, x, y: D[..., 5, :]),
    "column before the start": (IndexError, ".", lambda r, D, x, y: D[..., -8]),
    "too many axes": (IndexError, ".", lambda r, D, x, y: D[0, 0, 0, 0]),
    "short vector": (MISMATCH, ".", lambda r, D, x, y: D @ x[0]),
    "long vector": (MISMATCH, ".", lambda r, D, x, y: y[0] @ D),
    "slot past the end": (IndexError, ".", lambda r, D, x, y: D.__setitem__(3, 0.0)),
    "state of another shape": (MISMATCH, ".", lambda r, D, x, y: D.__setitem__(1, y)),
    "row of another shape": (MISMATCH, ".", lambda r, D, x, y: D.__setitem__((1, 1), x[0])),
    "real index": (TypeError, "^index has", lambda r, D, x, y: D.flush(x[0])),
}


@mark.parametrize("name", BAD_CALLS)
def test_bad_input_leaves_the_updates_pending(rig, name):
    """The call comes at each count, and after good calls like it."""
    error, match, call = BAD_CALLS[name]
    d, x, y = pool(rig, 0), rig.random((3, 5)), rig.random((3, 7))
    for _ in range(CAPACITY + 1):
        with d.refuses(error, match):
            call(rig, d.D, x.native, y.native)
        d.update(x, y)
        d.read_lines()
    d.flush()


@mark.parametrize(("lazy", "bit"), [("A", "conj"), ("A", "neg"), ("operands", "conj"), ("operands", "neg")])
def test_lazy_bits_deferred(rig, lazy, bit):
    rig.only(rig.place.library == "torch", "torch")
    A, x, y, v, state = (rig.random(shape, "complex64") for shape in [POOL, (3, 5), (3, 7), 7, (5, 7)])
    for array in [A] if lazy == "A" else [x, y, v, state]:
        array.set_lazy_bit(bit)
    d = Followed(rig, A, CAPACITY)
    for _ in range(CAPACITY + 1):
        d.update(x, y, 0.5j, beta=0.5 - 0.5j, op="gerc")
    d.read_lines()
    d.multiply(v)
    d.assign(1, state)
    d.flush()


@mark.parametrize("flushes", [False, True], ids=["updates", "with a flush"])
@mark.parametrize("calls", [1, CAPACITY - 1, CAPACITY + 2])
def test_a_graph_of_deferred_calls(rig, calls, flushes):
    """Each replay begins at another count, which the host cannot know."""
    rig.needs("graphs")
    A, x, y, slot = (
        whole_numbers(rig, *POOL),
        whole_numbers(rig, 3, 5),
        whole_numbers(rig, 3, 7),
        rig.array([1], "int64"),
    )
    D, value, row = deferred(rig, A, CAPACITY), A.host.astype(float), rig.output((3, 7))

    def work():
        for _ in range(calls):
            geru.geru(D, x.native, y.native, beta=-1.0)
        row.native[...] = D[:, 2]
        if flushes:
            D.flush(slot.native)

    def after(updates):
        for _ in range(updates):
            value[...] = geru.reference.geru(value, x.host, y.host, beta=-1.0)
        return value

    for _ in range(CAPACITY):
        work()
    after(CAPACITY * calls)
    D.flush()
    replay = rig.place.capture(work)
    for turn in range(9):
        x.host[...] = rig.generator.integers(-3, 4, (3, 5))
        x.memory.push()
        replay()
        assert (row.read() == after(calls)[:, 2]).all()
        assert not flushes or (A.read()[1] == value[1]).all()
        if turn % 2:
            geru.geru(D, x.native, y.native, beta=-1.0)
            assert (rig.place.download(D[..., 3]) == after(1)[..., 3]).all()
        if turn == 3:
            D[0] = value[0] = 1.0
        if turn in (5, 8):
            D.flush()
            assert (A.read() == value).all()


def test_a_graph_of_reads_sees_later_updates(rig):
    rig.needs("graphs")
    d, row = pool(rig, 0), rig.output((3, 7))

    def work():
        row.native[...] = d.D[:, 2]

    work()
    replay = rig.place.capture(work)
    for _ in range(CAPACITY + 1):
        d.update_at_random()
        replay()
        assert (row.read() == rig.place.download(d.read(np.s_[:, 2]))).all()


def test_deferred_work_queues_on_the_current_stream(rig):
    rig.needs("streams")
    A, x, y = rig.array(np.zeros(POOL)), rig.array(np.ones((3, 5))), rig.array(np.ones((3, 7)))
    D = deferred(rig, A, CAPACITY)

    def work():
        geru.geru(D, x.native, y.native)
        row = D[:, 2]
        D.flush()
        return row

    work()
    rig.place.stall()
    rig.place.synchronize()
    with rig.place.side_stream():
        rig.place.stall()
        x.native[...] = 2  # an update that did not wait for this would add 1
        row = work()
    rig.place.synchronize()
    assert (rig.place.download(row) == 3).all()
    assert (A.read() == 3).all()


def test_no_deferred_call_synchronises(rig):
    rig.only(rig.place.name == "torch-cuda", "torch's sync debug mode")
    D, index = deferred(rig, rig.random(POOL), CAPACITY), rig.array([1], "int64").native
    x, y, alpha, states = (rig.random(shape).native for shape in [(3, 5), (3, 7), 3, (1, 5, 7)])
    calls = {
        "update": lambda: geru.geru(D, x, y, alpha, beta=alpha),
        "reads": lambda: (D[:, 1], D[..., 1], D[0, 1, 2]),
        "products": lambda: (D @ y[0], x[0] @ D),
        "assign a slot": lambda: D.__setitem__(1, states[0]),
        "assign slots": lambda: D.__setitem__(index, states),
        "flush a slot": lambda: D.flush(1),
        "flush a list of slots": lambda: D.flush([0, 2]),
        "flush slots": lambda: D.flush(index),
        "flush": D.flush,
    }
    for mode in ("default", "error"):
        with rig.place.sync_debug_mode(mode):
            for name, call in calls.items():
                print(name)  # shown if it fails
                for _ in range(CAPACITY + 1):
                    geru.geru(D, x, y)
                    call()


@mark.parametrize("number", range(5))
@mark.parametrize("shape", [POOL, POOL[1:]], ids=str)
def test_a_random_deferred_program(rig, shape, number):
    """`--fuzz` runs such programs, and those with steps and drafts, on the other types, layouts and capacities."""
    Program(Followed(rig, rig.random(shape), CAPACITY), random.Random(number)).run(80)


def test_fuzz_a_deferred_program(rig, seed):
    generator, rig.generator = random.Random(seed), np.random.default_rng(seed)
    batch = [generator.randint(1, 3) for _ in range(generator.randint(0, 2))]
    shape = (*batch, *(generator.choice([1, 2, 5, 16, 33, 130]) for _ in range(2)))
    dtype, layout = generator.choice(TYPES), generator.choice(list(LAYOUTS))
    capacity = generator.choice([1, 2, 3, 8, 17, 64, None])
    decay, is_packed = generator.choice([None, "matrix", "column", "row"]), generator.choice([False, True])
    print(shape, dtype, layout, capacity, decay, is_packed)  # shown if it fails
    d = Followed(rig, rig.random(shape, dtype, layout), capacity)
    (Decoding(d, generator, Tokens(rig, shape, dtype, decay), is_packed) if decay else Program(d, generator)).run(60)
