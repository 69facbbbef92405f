"""Steps, scans and drafts on a deferred matrix. Most cases use one of a few pools, so that they share their kernels."""

import random

import numpy as np
from pytest import mark

import geru
from geru import reference
from geru_conformance._arrays import native, wide
from geru_conformance._deferred import Followed, deferred
from geru_conformance._lazy import Lazy
from geru_conformance._programs import Decoding
from geru_conformance._tokens import Tokens, put, whole_numbers

pytestmark = [mark.clause("deferred-steps"), mark.usefixtures("on_the_backend")]
drafts = mark.clause("drafts")

POOL, CAPACITY, EVERY = (3, 5, 7), 4, [0, 1, 2]
#: With 16-bit vectors, rows of this length suit tensor cores.
UNEVEN = (3, 50, 96)
#: A pool's shape, type and layout, the types of its vectors and its buffer, its capacity, and its kind of decay.
POOLS = {
    "small": (POOL, "float32", "row", "float32", None, CAPACITY, "matrix"),
    "by column": (POOL, "float32", "row", "float32", None, CAPACITY, "column"),
    "by row": (POOL, "float32", "row", "float32", None, CAPACITY, "row"),
    "16-bit vectors": (UNEVEN, "float32", "row", "bfloat16", None, CAPACITY, "matrix"),
    "16-bit buffer": (UNEVEN, "float32", "column", "bfloat16", "bfloat16", 16, "matrix"),
    "16-bit state": (UNEVEN, "bfloat16", "column", "bfloat16", None, 16, "matrix"),
    "all 16-bit": (UNEVEN, "bfloat16", "row", "bfloat16", "bfloat16", 17, "matrix"),
}
SMALL, NARROW = list(POOLS)[:3], list(POOLS)[3:]
#: One pool for each way in which a backend is likely to go.
BOTH = ["small", "16-bit vectors"]


def pool(rig, name="small", is_exact=False):
    """One of `POOLS`, and what makes its tokens. The bounds for 16-bit types are wide, but an exact pool has none."""
    shape, dtype, layout, of_vectors, of_buffer, capacity, decay = POOLS[name]
    A = whole_numbers(rig, *shape, dtype=dtype, layout=layout) if is_exact else rig.random(shape, dtype, layout)
    return Followed(rig, A, capacity, of_buffer, is_exact), Tokens(rig, shape, of_vectors, decay, is_exact)


def stagger(d, tokens, counts=(2, 0, 1)):
    """Give each slot that many tokens."""
    for t in range(max(counts)):
        d.scan(**tokens.scan(1, [slot if count > t else -1 for slot, count in enumerate(counts)]))


def accept(d, counts, slots=EVERY):
    d.accept(d.rig.array(counts, "int32"), d.rig.array(slots, "int32"))


def natives(arguments):
    return {name: native(value) for name, value in arguments.items()}


def values(arguments):
    return {name: value.host if name in ("index", "offsets") else wide(value) for name, value in arguments.items()}


@drafts
def test_a_known_result_with_drafts(rig):
    S, ones = rig.array([[8, 0]]), rig.array([1, 1])

    def outputs(*xs, **more):
        o = rig.call(geru.scan, D, rig.array([[x] for x in xs]), ones, decay=0.5, query=ones, **more)
        return rig.place.download(o).ravel().tolist()

    with deferred(rig, S, CAPACITY) as D:
        assert outputs(1) == [6]
        assert outputs(2, 3, 4, store=False) == [7, 9.5, 12.75]
        assert rig.place.download(D[0]).tolist() == [5, 1]
        assert D.accept(2) is None
        assert rig.place.download(D[0]).tolist() == [5.25, 4.25]
        assert S.read().tolist() == [[8, 0]]
    assert S.read().tolist() == [[5.25, 4.25]]


@mark.parametrize("name", SMALL)
def test_a_slot_folds_when_its_own_buffer_fills(rig, name):
    d, tokens = pool(rig, name)
    for slots in [[0, -1, 2], [2, 3, -1], *[[1, 2, 0]] * CAPACITY]:
        d.step(**tokens.step(slots))
        d.read_lines()
        d.multiply_on_both_sides()
    assert d.pending.tolist() == [1, 0, 2]
    d.flush()


@mark.parametrize("is_packed", [False, True], ids=["side by side", "packed"])
@mark.parametrize("count", [0, 1, 2, 3, CAPACITY, 2 * CAPACITY + 1])
def test_a_scan_folds_after_its_last_token(rig, count, is_packed):
    d, tokens = pool(rig)
    stagger(d, tokens)
    for slots in [[2, 0, 1], [1, -1, 0]]:
        d.scan(**tokens.packed([count, 1, count], slots) if is_packed else tokens.scan(count, slots))
        d.read_lines()
    d.flush()


#: The shape, type and layout of a state, whether its calls are scans, and what their arguments gain or lose.
VARIANTS = {
    "float16, a skip and a gate": (POOL, "float16", "row", False, lambda a: {"skip": a["x"], "gate": 0.5}),
    "float64, no probe or query": (POOL, "float64", "row", True, lambda a: {"probe": None, "query": None}),
    "complex64, its own probe": (POOL, "complex64", "row", True, lambda a: {"probe": a["query"], "alpha": 0.5j}),
    "complex128, no decay": (POOL, "complex128", "row", False, lambda a: {"decay": None}),
    "a view, and one key": (POOL, "float32", "view", False, lambda a: {"y": a["y"][0], "decay": -0.75}),
    "heads, reversed": ((2, *POOL), "float32", "reversed", True, lambda a: {}),
}


@mark.parametrize("name", VARIANTS)
def test_types_layouts_and_parts_with_no_index(rig, name):
    shape, dtype, layout, is_scan, changes = VARIANTS[name]
    d, tokens = Followed(rig, rig.random(shape, dtype, layout), CAPACITY), Tokens(rig, shape, dtype)
    for _ in range(CAPACITY + 1):
        arguments = tokens.scan(3) if is_scan else tokens.step()
        d.step("scan" if is_scan else "step", **arguments | changes(arguments))
    d.flush()


def test_lazy_operands_of_a_deferred_step(rig):
    d, tokens = pool(rig, "16-bit vectors")
    for _ in range(CAPACITY + 1):
        raw = tokens.step([2, -1, 0])
        key, x = Lazy(raw["y"]).l2norm(), Lazy(raw["x"])
        lazy = {"x": x * 0.5, "y": key, "probe": key, "query": Lazy(raw["query"]).l2norm() * 0.25, "gate": x.silu()}
        gates = {"alpha": Lazy(raw["alpha"]).sigmoid(), "decay": (-Lazy(raw["decay"]).softplus()).exp()}
        d.step(**raw | lazy | gates, out=rig.output(raw["x"].host.shape))
    d.flush()


@drafts
@mark.edges
@mark.parametrize(
    ("shape", "layout", "dtype", "decay"),
    [
        ((2, 261, 33), "row", "float32", "column"),
        ((2, 3, 1100), "row", "float32", "matrix"),
        ((2, 2, 300, 40), "column", "float16", "matrix"),
    ],
    ids=str,
)
def test_tall_and_wide_states_with_drafts(rig, shape, layout, dtype, decay):
    """Several blocks then work on one matrix, and each must see the count as it was before the call."""
    d = Followed(rig, whole_numbers(rig, *shape, layout=layout), CAPACITY, is_exact=True)
    tokens = Tokens(rig, shape, dtype, decay, are_whole=True)
    for counts in [[2, 0], [1, 3], [CAPACITY, 2], [1, 1]]:
        d.scan(**tokens.packed(counts, [1, 0]))
        d.scan(**tokens.packed([3, 2], [1, 0]), store=False)
        accept(d, [1, 1], [0, 1])
    d.flush()


@mark.parametrize("shape", [(0, 5, 7), (3, 0, 7), (3, 5, 0)], ids=str)
def test_an_empty_deferred_state(rig, shape):
    d, tokens = Followed(rig, rig.random(shape), CAPACITY), Tokens(rig, shape)
    d.scan(**tokens.scan(2, EVERY), store=False)
    d.accept(1)
    d.flush()


@mark.parametrize("is_exact", [False, True], ids=["random", "exact"])
@mark.parametrize("name", NARROW)
def test_16_bit_vectors_on_slots_at_different_counts(rig, name, is_exact):
    d, tokens = pool(rig, name, is_exact)
    stagger(d, tokens, (3, 0, 1))
    for count in (4, 1, 4, 4, 1, 19, 15, 4):
        d.scan(**tokens.scan(count, [2, 0, 1]))
    d.flush()


@drafts
@mark.edges
@mark.parametrize("name", NARROW)
def test_16_bit_vectors_up_to_the_capacity(rig, name):
    d, tokens = pool(rig, name, is_exact=True)
    capacity = d.D.capacity
    for counts in [[capacity - 1, 1, capacity], [1, capacity // 2, 0]]:
        d.scan(**tokens.scan(capacity - 1, [0, -1, 2]))
        d.scan(**tokens.scan(capacity, EVERY), store=False)
        accept(d, counts)
        d.scan(**tokens.scan(1, [-1, 1, 2]))
    d.flush()


@mark.edges
def test_packed_16_bit_vectors(rig):
    d, tokens = pool(rig, "16-bit vectors", is_exact=True)
    for counts in [[3, 0, 2], [0, 19, 1], [4, 1, 35], [1, 1, 1]]:
        d.scan(**tokens.packed(counts, [2, 0, 1]))
        d.step(**tokens.step([0, -1, 2]))
    d.flush()


@mark.parametrize("count", [1, 4])
def test_a_deferred_delta_rule_is_within_the_bound_on_the_norm(rig, count):
    """Bounds on absolute values say little after many tokens."""
    d, tokens = pool(rig, "16-bit vectors")
    state, largest, calls = wide(d.A), np.linalg.norm(wide(d.A), axis=(1, 2)), 24 // count
    for _ in range(calls):
        arguments = put(tokens.scan(count, EVERY), ..., alpha=1.5, decay=0.99)
        put(arguments, ..., y=0.99 * reference.l2norm(wide(arguments["y"])))
        geru.scan(d.D, **natives(arguments))
        for t in range(count):
            state, _ = reference.step(state, **{k: v[t] for k, v in values(arguments).items() if k != "index"})
            largest = np.maximum(largest, np.linalg.norm(state, axis=(1, 2)))
    d.D.flush()
    assert (np.linalg.norm(d.A.read() - state, axis=(1, 2)) <= calls * 2.0**-14 * largest).all()


def test_a_16_bit_state_goes_on_decaying(rig):
    """One token takes away a quarter of an ulp, which rounding would give back."""
    (d, tokens), decay = pool(rig, "16-bit state"), 1 - 2**-10
    d.assign(..., 1.0)
    for _ in range(48):
        d.scan(**put(tokens.scan(1, EVERY), ..., alpha=0, decay=decay))
    assert (d.A.read().astype(float) == 1 - 48 * (1 - decay)).all()


NAN = dict.fromkeys(("x", "y"), np.nan)


@mark.parametrize("name", [*BOTH, "by column"])
def test_a_zero_alpha_leaves_no_nan_pending(rig, name):
    d, tokens = pool(rig, name)
    for _ in range(CAPACITY):
        d.scan(**put(tokens.scan(2, EVERY), 1, alpha=0, x=np.inf, y=np.nan))
        d.step(**put(tokens.step(EVERY), 0, alpha=-0.0, **NAN))
        d.read_lines()
    d.flush()
    assert np.isfinite(d.A.read()).all()


@mark.parametrize("before", [0, 1, CAPACITY - 1])
@mark.parametrize("name", [*BOTH, "by column", "all 16-bit"])
def test_a_zero_decay_clears_the_state_and_the_pending_tokens(rig, name, before):
    """The last slot's decay is not zero. The zero is first in its call, then pending, and then folded."""
    d, tokens = pool(rig, name)
    d.assign(..., np.nan)
    d.scan(**put(tokens.scan(before, EVERY), ..., decay=np.nan, **NAN))
    d.scan(**put(tokens.scan(1, EVERY), np.s_[0, :2], decay=0))
    d.read_lines()
    for _ in range(d.D.capacity):
        d.scan(**tokens.scan(1, EVERY))
    assert np.isfinite(d.A.read().astype(float)).all((1, 2)).tolist() == [True, True, False]


@mark.parametrize(("name", "line"), [("by column", np.s_[..., 0]), ("by row", np.s_[..., -1, :])], ids=str)
def test_a_zero_decay_clears_its_own_line_alone(rig, name, line):
    d, tokens = pool(rig, name)
    d.step(**put(tokens.step(EVERY), ..., **NAN))
    d.step(**put(put(tokens.step(EVERY), ..., alpha=0), line, decay=0))
    d.read_lines()
    d.multiply_on_both_sides()
    d.flush()
    assert np.isfinite(d.A.read()).sum() == d.A.read()[line].size


@mark.edges
@mark.parametrize("before", range(CAPACITY))
def test_16_bit_steps_with_a_decay_for_each_column(rig, before):
    """A NaN is pending in one row, and one in the state. Zeros clear a part of each, and later the rest."""
    d = Followed(rig, rig.random(UNEVEN, "bfloat16"), CAPACITY)
    tokens = Tokens(rig, UNEVEN, "bfloat16", "column")
    d.assign((2, 0), np.nan, may_flush=True)
    for _ in range(before):
        d.step(**tokens.step([2, -1, 0]))
    d.step(**put(tokens.step(EVERY), (1, 49), x=np.nan))
    for columns in (np.s_[:40], np.s_[40:]):
        d.step(**put(put(tokens.step(EVERY), ..., alpha=0), (..., columns), decay=0))
        d.read(np.s_[:, 49])
        d.read(np.s_[:, 0])
    for _ in range(CAPACITY):
        d.step(**tokens.step(EVERY))
    d.flush()
    assert np.isfinite(d.A.read().astype(float)).all()


@mark.parametrize("name", BOTH)
def test_a_pending_nan_in_a_value_spoils_only_its_row(rig, name):
    d, tokens = pool(rig, name)
    d.step(**put(tokens.step(EVERY), (1, 2), x=np.nan))
    d.scan(**tokens.scan(2, EVERY))
    d.step(**tokens.step(EVERY))
    assert np.argwhere(~np.isfinite(d.A.read()).all(-1)).tolist() == [[1, 2]]


@mark.parametrize("name", BOTH)
def test_a_new_sequence_sees_nothing_of_the_one_before(rig, name):
    """Its part of the buffer is full of NaN, past the count."""
    d, tokens = pool(rig, name)
    d.scan(**put(tokens.scan(CAPACITY - 1, EVERY), ..., decay=np.nan, **NAN))
    d.assign(1, 1.0)
    for _ in range(CAPACITY):
        d.step(**tokens.step(EVERY))
    assert np.isfinite(d.A.read()[1]).all()


def test_the_operands_of_a_step_may_change_once_it_has_returned(rig):
    d, tokens = pool(rig)
    for store in (None, False):
        arguments = tokens.scan(1, EVERY)
        d.scan(**arguments, store=store)
        put(arguments, ..., alpha=np.nan, decay=np.nan, index=-1, **NAN)
    d.accept(1)
    d.flush()


@drafts
@mark.parametrize("name", POOLS)
def test_rounds_of_drafts(rig, name):
    """Rejected drafts are full of NaN. A slot with too little room for its drafts is folded first."""
    d, tokens = pool(rig, name, is_exact=name in NARROW)
    count = 2 if d.D.capacity == CAPACITY else 4
    for counts in [[0, 4, 2], [1, 4, 4], [4, 4, 3], [2, 3, 4], [3, 4, 1], [0, 1, 0], [4, 4, 4]]:
        is_rejected = np.arange(count)[:, None] >= counts
        d.scan(**put(tokens.scan(count, EVERY), is_rejected, alpha=np.nan, decay=np.nan, **NAN), store=False)
        accept(d, counts)
    d.flush()
    assert np.isfinite(d.A.read().astype(float)).all()


@drafts
@mark.parametrize("name", BOTH)
def test_packed_drafts_replace_only_those_of_their_own_slots(rig, name):
    """An entry with no tokens is like padding."""
    d, tokens = pool(rig, name, is_exact=True)
    stagger(d, tokens)
    d.scan(**tokens.packed([2, 3, 3], EVERY), store=False)
    d.scan(**tokens.packed([1, 0, 2], [1, 0, -1]), store=False)
    d.scan(**tokens.packed([0, 2, 0], [2, 3, 1]))
    d.accept(CAPACITY)
    assert d.pending.tolist() == [4, 1, 4]
    d.flush()


@drafts
@mark.parametrize("form", ["number", "0-d", "int32", "int64"])
def test_counts_are_cut_to_the_drafts_held_and_accepted_once(rig, form):
    d, tokens = pool(rig)
    for wild in [-(2**40), -1, 0, 1, 3, 2**32]:
        d.scan(**tokens.scan(2, EVERY), store=False)
        for count in (wild, 1):
            if form in ("number", "0-d"):
                d.accept(count if form == "number" else rig.array(count, "int64"))
            elif form == "int32":
                accept(d, np.clip([count, 2, 1], -(2**31), 2**31 - 1), [2, 3, 0])
            else:
                d.accept(rig.array([2, count, 1], "int64", "stepped"), rig.array([2**32, 1, -1], "int64"))
            d.read_lines()
    d.accept(1)
    d.flush()


@drafts
def test_a_number_with_an_index_and_a_vector_with_none(rig):
    d, tokens = pool(rig)
    d.scan(**tokens.scan(3, EVERY), store=False)
    d.accept(2, rig.array([1], "int32"))
    d.read_lines()
    d.accept(rig.array([1, 3, 3], "int32"))
    assert d.pending.tolist() == [1, 2, 3]
    d.flush()


def with_a_store(d, tokens):
    """Slot 0 is read, and slot 1 gets its new state."""
    d.step(**tokens.step([0, -1, 2]), store=d.rig.array([1, 0, -1], "int32"))


#: What may come between drafts and their accept, or after it, and which slots it writes.
OTHER_CALLS = {
    "lines": (lambda d, tokens: d.read_lines(), []),
    "products": (lambda d, tokens: d.multiply_on_both_sides(), []),
    "another key": (lambda d, tokens: d.read(1, may_flush=True), []),
    "a flush": (lambda d, tokens: d.flush(), []),
    "a flush of slots": (lambda d, tokens: d.flush([0, 1]), []),
    "a step that stores nothing": (lambda d, tokens: d.step(**tokens.step([1, 1, 0]), store=False), []),
    "no tokens": (lambda d, tokens: d.scan(**tokens.scan(0, EVERY)), []),
    "no drafts": (lambda d, tokens: d.scan(**tokens.scan(0, EVERY), store=False), []),
    "a step": (lambda d, tokens: d.step(**tokens.step([-1, 2, 3])), [2]),
    "a scan": (lambda d, tokens: d.scan(**tokens.scan(2, [0, -1, 2])), [0, 2]),
    "a store": (with_a_store, [1]),
    "an update": (lambda d, tokens: d.update_at_random(), EVERY),
    "an assignment": (lambda d, tokens: d.assign(0, 1.0), [0]),
    "an assignment of a row": (lambda d, tokens: d.assign((2, 1), 1.0, may_flush=True), [2]),
}


@drafts
@mark.parametrize("name", OTHER_CALLS)
@mark.parametrize("kind", SMALL[:2])
def test_only_a_write_to_their_slot_drops_drafts(rig, kind, name):
    (call, written), (d, tokens) = OTHER_CALLS[name], pool(rig, kind)
    stagger(d, tokens)
    d.scan(**tokens.scan(2, EVERY), store=False)
    call(d, tokens)
    before = d.pending.copy()
    d.accept(2)
    assert np.flatnonzero(d.pending == before).tolist() == written
    d.read_lines()
    d.flush()


@drafts
@mark.parametrize("name", OTHER_CALLS)
@mark.parametrize("kind", SMALL[:2])
def test_any_call_after_accepting_a_whole_buffer(rig, kind, name):
    d, tokens = pool(rig, kind)
    for _ in range(2):
        d.scan(**tokens.scan(CAPACITY, EVERY), store=False)
        accept(d, [CAPACITY, 1, CAPACITY])
        OTHER_CALLS[name][0](d, tokens)
        d.read_lines()
    d.flush()


@drafts
def test_drafts_outlive_the_fold_of_a_16_bit_state(rig):
    d, tokens = pool(rig, "16-bit state")
    stagger(d, tokens)
    d.scan(**tokens.scan(4, EVERY), store=False)
    d.flush()
    accept(d, [4, 2, 1])
    d.flush()


@drafts
def test_a_call_on_the_matrix_drops_drafts(rig):
    A, v = whole_numbers(rig, 3, 7, 7), whole_numbers(rig, 7)
    arguments = Tokens(rig, (3, 7, 7), are_whole=True).scan(2, EVERY)
    with deferred(rig, A, CAPACITY) as D:
        geru.scan(D, **natives(arguments), store=False)
        geru.syr(D, v.native)
        D.accept(2)
    assert (A.read() == reference.syr(A.host, v.host)).all()


@drafts
@mark.parametrize(("name", "other"), [("small", "element"), ("by column", "row")])
def test_a_decay_that_cannot_be_deferred(rig, name, other):
    d, tokens = pool(rig, name)
    others = Tokens(rig, POOL, decay=other)
    d.step(**tokens.step(EVERY))
    d.scan(**others.scan(2, [2, -1, 0]))
    d.step(**tokens.step(EVERY))
    if name == "small":
        d.scan(**others.scan(2, EVERY), store=False)
        for _ in range(2):
            assert d.refuses_to_accept
            d.accept(1)
            d.step(**tokens.step(EVERY))
        d.scan(**tokens.scan(2, [0, -1, 1]), store=False)
        d.accept(1)
    d.flush()


@drafts
def test_the_first_decay_for_each_column_keeps_what_is_pending(rig):
    (d, tokens), by_column = pool(rig), Tokens(rig, POOL, decay="column")
    d.update_at_random()
    d.scan(**tokens.scan(2, EVERY), store=False)
    d.step(**by_column.step([0, -1, 3]))
    d.accept(1)
    d.step(**tokens.step(EVERY))
    assert d.pending.tolist() == [3, 3, 3]
    d.flush()


@drafts
@mark.parametrize("name", BOTH)
def test_too_many_packed_drafts(rig, name):
    """On a device nothing reads the offsets before the kernel does."""
    d, tokens = pool(rig, name, is_exact=True)
    stagger(d, tokens)
    arguments = tokens.packed([CAPACITY + 2, 20, 1], EVERY)
    if rig.place.kind == "cpu":
        with d.refuses(ValueError, "capacity"):
            geru.scan(d.D, **natives(arguments), store=False)
        return d.flush()
    _, expected = reference.scan(d.value, **values(arguments))
    expected[1 + CAPACITY : 3 + CAPACITY] = expected[3 + 2 * CAPACITY : -2] = np.nan
    o = rig.place.download(geru.scan(d.D, **natives(arguments), store=False))
    np.testing.assert_array_equal(o.astype(float), expected.astype(o.dtype).astype(float))
    d.D.accept(99)
    d.D.flush()
    assert (d.A.read() == reference.accept(d.value, CAPACITY, **values(arguments))).all()


def scan_of(d, arguments, **changes):
    return geru.scan(d.D, **natives(arguments | changes))


def accepting(counts, index=None):
    """A pair stands for an array of those values and that type."""
    return lambda d, t: d.D.accept(*(d.rig.array(*v).native if type(v) is tuple else v for v in (counts, index)))


BAD_CALLS = {
    "a short key": (ValueError, "^y has shape", lambda d, t: scan_of(d, t.scan(2, EVERY), y=d.rig.random(6))),
    "drafts with a short query": (
        ValueError,
        "^query has shape",
        lambda d, t: scan_of(d, t.scan(CAPACITY, EVERY), query=d.rig.random(6), store=False),
    ),
    "a full decay and a short key": (
        ValueError,
        "^y has shape",
        lambda d, t: scan_of(d, t.scan(2, EVERY), y=d.rig.random(6), decay=d.rig.random((5, 7)), store=False),
    ),
    "a short store": (
        ValueError,
        "^store has shape",
        lambda d, t: scan_of(d, t.scan(2, EVERY), store=d.rig.array([0], "int32")),
    ),
    "too many drafts": (ValueError, "capacity", lambda d, t: scan_of(d, t.scan(CAPACITY + 1, EVERY), store=False)),
    "a slot twice": (ValueError, "slot", lambda d, t: scan_of(d, t.scan(2, [1, 0, 1]))),
    "drafts for a slot twice": (ValueError, "slot", lambda d, t: scan_of(d, t.scan(2, [1, 0, 1]), store=False)),
    "a real count": (TypeError, "^counts ", accepting(1.0)),
    "no count": (TypeError, "^counts ", accepting(None)),
    "real counts": (TypeError, "^counts ", accepting(([1, 1, 1], "float32"))),
    "too few counts": (ValueError, "^counts ", accepting(([1, 1], "int32"))),
    "more counts than entries": (ValueError, "^counts ", accepting(([1, 1, 1], "int32"), ([0, 1], "int32"))),
    "a real index": (TypeError, "^index ", accepting(1, ([0, 1], "float32"))),
}


@drafts
@mark.parametrize("name", BAD_CALLS)
def test_bad_input_leaves_the_tokens_and_the_drafts(rig, name):
    """The call comes at each count, and after good calls like it."""
    rig.only("twice" not in name or rig.place.kind == "cpu", "slots that the host can read")
    (error, match, call), (d, tokens) = BAD_CALLS[name], pool(rig)
    for _ in range(CAPACITY + 1):
        d.scan(**tokens.scan(1, EVERY), store=False)
        with d.refuses(error, match):
            call(d, tokens)
        accept(d, [1, 1, 1])
        d.read_lines()
    d.flush()


@mark.parametrize("name", [*BOTH, "by column", "16-bit state"])
def test_a_deferred_sequence_has_the_same_bits_in_any_batch(rig, name):
    """In the pool it changes places in the batch, and its neighbours fold at other times."""
    rig.needs_promise("batch-invariance")
    (shape, dtype, layout, _, of_buffer, capacity, _), (d, tokens) = POOLS[name], pool(rig, name)
    rounds = [(tokens.scan(count, EVERY), store) for count in (1, 2, 1, 4, 3, 1, 4) for store in (None, False)]

    def history(slots, entries):
        """The sequence is that of entry 1, and `slots` gives its slot first."""
        A, own, seen = rig.array(np.broadcast_to(d.A.host[0], shape), dtype, layout), entries.index(1), []
        index = rig.array(np.roll(slots, own), "int32").native
        with deferred(rig, A, capacity, of_buffer) as D:
            for turn, (arguments, store) in enumerate(rounds):
                cut = {k: rig.array(v.host[:, entries], v.host.dtype) for k, v in arguments.items() if k != "index"}
                o = geru.scan(D, **natives(cut | {"probe": cut["y"]}), index=index, store=store)
                D.accept(2)
                if turn % 3 == 0:
                    D.flush(slots[1:2])
                seen += [rig.place.download(o)[:, own].tobytes(), A.read()[slots[0]].tobytes()]
        return seen, A.read()[slots[0]].tobytes()

    assert history([0], [1]) == history([2, 0, 1], [0, 1, 2]) == history([1, 2, -1], [2, 0, 1])


@mark.parametrize(("dtype", "decay"), [("bfloat16", "matrix"), ("float32", "column")])
def test_a_deferred_step_has_the_same_bits_in_a_batch_that_fills_a_card(rig, dtype, decay):
    """A backend may then give each thread more rows."""
    rig.needs_promise("batch-invariance")
    few, copies = (3, 40, 32), 1200
    S, tokens = rig.random(few, dtype), Tokens(rig, few, "bfloat16", decay)
    steps = [tokens.step() for _ in range(CAPACITY + 1)]

    def last_three(copies):
        def tiled(array):
            return rig.array(np.concatenate([array.host] * copies), array.host.dtype)

        with deferred(rig, A := tiled(S), CAPACITY) as D:
            outputs = [geru.step(D, **{name: tiled(own).native for name, own in step.items()}) for step in steps]
        return [array[-3:].tobytes() for array in (*map(rig.place.download, outputs), A.read())]

    assert last_three(copies) == last_three(1)


class Graph:
    """Captured work on an exact pool, beside the reference. Each replay has new tokens, and begins at other counts."""

    def __init__(self, rig, name):
        rig.needs("graphs")
        d, self.tokens = pool(rig, name, is_exact=True)
        self.rig, self.A, self.D, self.value = rig, d.A, d.D, d.value

    def capture(self, work):
        """Warming up leaves no trace."""
        x, y = (whole_numbers(self.rig, size).native for size in self.value.shape[1:])
        for _ in range(CAPACITY):
            geru.geru(self.D, x, y)
            work()
        self.D[...] = self.rig.array(self.value).native
        return self.rig.place.capture(work)

    def refill(self, arguments, fresh):
        put(arguments, ..., **{name: array.host for name, array in fresh.items()})

    def follow(self, op, arguments, out=None, **more):
        self.value, o = getattr(reference, op)(self.value, **values(arguments), **more)
        assert out is None or (out.read() == o.astype(out.host.dtype)).all()

    def run(self, op, arguments, **more):
        getattr(geru, op)(self.D, **natives(arguments), **more)
        self.follow(op, arguments, **more)

    def check(self, turn):
        assert (self.rig.place.download(self.D[..., -1]) == self.value[..., -1]).all()
        if turn % 4 == 3:
            self.D.flush()
            assert (self.A.read() == self.value).all()


SLOTS = [[0, 1, 2], [2, -1, 0], [1, 2, 3], [2, 0, 1]] * 2


@drafts
@mark.parametrize("name", [*BOTH, "by column"])
def test_a_graph_of_steps_drafts_and_accepts(rig, name):
    graph = Graph(rig, name)
    D, tokens, counts = graph.D, graph.tokens, rig.array([0, 0, 0], "int32")
    one, several = tokens.step(EVERY), tokens.scan(3, EVERY)
    outs = [rig.output(own["x"].host.shape, tokens.dtype) for own in (one, several)]

    def work():
        geru.step(D, **natives(one), out=outs[0].native)
        geru.scan(D, **natives(several), store=False, out=outs[1].native)
        D.accept(counts.native, several["index"].native)

    replay = graph.capture(work)
    for turn, slots in enumerate(SLOTS):
        graph.refill(one, tokens.step(SLOTS[turn - 1]))
        graph.refill(several | {"counts": counts}, tokens.scan(3, slots) | {"counts": rig.array(np.mod(slots, 4) + 1)})
        replay()
        graph.follow("step", one, outs[0])
        graph.follow("scan", several, outs[1], store=False)
        graph.value = reference.accept(graph.value, counts.host, **values(several))
        if turn % 3 == 1:
            graph.run("step", tokens.step(slots))
        graph.check(turn)


@drafts
@mark.parametrize("captured", ["update", "step", "flush"])
def test_a_graph_from_before_the_first_draft(rig, captured):
    """A replay comes on a full buffer, or between drafts and their accept, which a write drops and a flush keeps."""
    graph = Graph(rig, "small")
    D, one = graph.D, graph.tokens.step(EVERY)
    x, y = one["x"], one["y"]
    calls = {"update": lambda: geru.geru(D, x.native, y.native), "step": lambda: geru.step(D, **natives(one))}
    replay = graph.capture(calls.get(captured, D.flush))

    def replay_and_follow():
        replay()
        if captured == "update":
            graph.value = reference.geru(graph.value, x.host, y.host)
        elif captured == "step":
            graph.follow("step", one)

    for turn, slots in enumerate(SLOTS):
        several = graph.tokens.scan(CAPACITY if turn % 2 else 2, slots)
        graph.run("scan", several, store=False)
        if turn % 3 == 2:
            replay_and_follow()
        D.accept(CAPACITY)
        if turn % 3 != 2 or captured == "flush":
            graph.follow("scan", several)
        replay_and_follow()
        graph.check(turn)


@drafts
def test_a_first_decay_for_each_column_after_a_capture(rig):
    """The graph keeps to the buffer that it was captured with."""
    graph, by_column = Graph(rig, "small"), Tokens(rig, POOL, decay="column", are_whole=True)
    one = graph.tokens.step(EVERY)
    replay = graph.capture(lambda: geru.step(graph.D, **natives(one)))
    for turn, slots in enumerate(SLOTS):
        replay()
        graph.follow("step", one)
        graph.run("scan", by_column.scan(2, slots))
        graph.check(turn)
    graph.run("scan", by_column.scan(2, EVERY), store=False)
    with rig.raises(ValueError, "drafts"):
        graph.D.accept(1)


@drafts
@mark.parametrize("name", [*BOTH, "by column"])
def test_no_deferred_step_synchronises(rig, name):
    rig.only(rig.place.name == "torch-cuda", "torch's sync debug mode")
    d, tokens = pool(rig, name)
    D, one, several = d.D, natives(tokens.step(EVERY)), natives(tokens.scan(CAPACITY, EVERY))
    index, x, y = one["index"], *(rig.random(size).native for size in d.value.shape[1:])
    calls = {
        "step": lambda: geru.step(D, **one),
        "scan": lambda: geru.scan(D, **several),
        "accept a number": lambda: D.accept(CAPACITY),
        "accept counts": lambda: D.accept(index, index),
        "update": lambda: geru.geru(D, x, y),
        "reads": lambda: (D[:, 1], D[..., 1], D @ y, x @ D),
        "assign": lambda: D.__setitem__(1, D[0, 1]),
        "flush slots": lambda: D.flush(index),
    }
    for mode in ("default", "error"):
        with rig.place.sync_debug_mode(mode):
            for name, call in calls.items():
                print(name)  # shown if it fails
                geru.scan(D, **several, store=False)
                call()


@drafts
@mark.parametrize("number", range(4))
@mark.parametrize(("name", "is_packed"), [("small", False), ("small", True), ("by column", False)])
def test_a_random_program_with_drafts(rig, name, is_packed, number):
    d, tokens = pool(rig, name)
    Decoding(d, random.Random(number), tokens, is_packed).run(80)
