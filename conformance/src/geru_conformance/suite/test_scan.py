"""Several tokens in one call."""

import itertools
from contextlib import nullcontext

import numpy as np
from pytest import mark

import geru
from geru import reference
from geru_conformance._arrays import Layout, wide
from geru_conformance._lazy import Lazy
from geru_conformance._rig import TYPES

pytestmark = mark.clause("scan")

LAYOUTS_AND_SIZES = [(layout, size) for layout in ("row", "column") for size in [(5, 3), (64, 128), (9, 1025)]]
#: Five entries, of which two are empty. Token 0 and tokens 7 and 8 belong to none.
OFFSETS, PACKED = [1, 1, 4, 5, 5, 7], 9
#: Bounds for three tokens that fall or lie outside them. The differences of some overflow.
WILD_OFFSETS = [
    *((bounds, "int64") for bounds in [[-5, 2, 3], [0, 3, 1], [0, 2, 2**40], [2**40, -(2**40), 2**31]]),
    *((bounds, "int64") for bounds in [[0, 2, -(2**63)], [-(2**63), 2**63 - 1, -(2**63) + 1], [1, 2 - 2**32, 3]]),
    *((bounds, "int32") for bounds in [[0, 2, -(2**31)], [-(2**31), 2**31 - 1, 0]]),
]


def tokens(rig, batch, matrix, dtype="float32"):
    """Keys of norm near 1, and decays below it."""
    m, n = matrix
    key, query = (rig.random((*batch, n), dtype, scale=max(1, n) ** -0.5) for _ in range(2))
    decay = rig.array(rig.generator.uniform(0.5, 1, (*batch, 1, 1)))
    return {"x": rig.random((*batch, m), dtype), "y": key, "alpha": 0.5, "decay": decay, "probe": key, "query": query}


def test_a_known_scan(rig):
    S, x, ones = rig.array([[8, 0]]), rig.array([[1], [2], [3]]), rig.array([1, 1])
    o = rig.call(geru.scan, S, x, ones, decay=0.5, query=ones)
    assert rig.place.download(o).tolist() == [[6], [7], [9.5]]
    assert S.read().tolist() == [[5.25, 4.25]]


@mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_state_is_not_rounded_between_tokens(rig, dtype):
    S = rig.array([[2048]], dtype)
    rig.call(geru.scan, S, rig.array(np.full((64, 1), 0.5), dtype), rig.array([1], dtype))
    assert S.read().tolist() == [[2080]]


@mark.edges
@mark.parametrize(
    ("layout", "matrix"), [*LAYOUTS_AND_SIZES, ("view", (7, 45)), ("row", (4, 0)), ("row", (2, 8301))], ids=str
)
def test_layouts_and_counts_of_tokens(rig, layout, matrix):
    S = rig.random((2, 3, *matrix), layout=layout)
    for count in (0, 1, 2, 5):
        rig.scan(S, **tokens(rig, (count, 2, 3), matrix))


@mark.edges
@mark.parametrize("matrix", [(37, 128), (21, 32), (11, 256), (19, 90)], ids=str)
def test_each_row_gets_its_own_skip_and_gate(rig, matrix):
    """A backend may share out the rows among the threads that summed them. The second entry is padding."""
    skip, gate = (rig.random((3, 3, matrix[0])) for _ in range(2))
    rest = {"skip": skip, "gate": gate, "index": rig.array([1, -1, 0], "int32")}
    rig.scan(rig.random((2, *matrix)), **tokens(rig, (3, 3), matrix), **rest)


@mark.parametrize("dtype", TYPES)
def test_a_scan_of_each_type(rig, dtype):
    rig.scan(rig.random((2, 8, 16), dtype), **tokens(rig, (3, 2), (8, 16), dtype))


@mark.parametrize("layout", ["row", "column"])
@mark.parametrize("own", [(6, 1), (1, 20), (6, 20)], ids=str)
def test_each_form_of_decay(rig, own, layout):
    S, arguments = rig.random((2, 6, 20), layout=layout), tokens(rig, (3, 2), (6, 20))
    rig.scan(S, **arguments | {"decay": rig.random((3, 2, *own))})
    rig.scan(S, **arguments | {"decay": rig.random(own)})


def test_the_state_as_its_own_decay_counts_as_read_first(rig):
    S = rig.random((2, 6, 20))
    rig.scan(S, **tokens(rig, (3, 2), (6, 20)) | {"decay": S})


def test_no_batch_axis_and_four(rig):
    rig.scan(rig.random((6, 8)), **tokens(rig, (3,), (6, 8)))
    rig.scan(rig.random((2, 2, 2, 2, 3, 4)), **tokens(rig, (3, 2, 2, 2, 2), (3, 4)))


def test_tokens_that_are_second_in_memory(rig):
    x, y = (rig.random((2, 4, 3, size)).view(lambda host: host.swapaxes(0, 1)) for size in (8, 16))
    out = rig.output((2, 4, 3, 8)).view(lambda host: host.swapaxes(0, 1))
    rig.scan(rig.random((2, 3, 8, 16)), x, y, query=y[0, 0], skip=x, gate=0.5, out=out)


def test_many_tokens(rig):
    rig.scan(rig.random((2, 4, 8)), **tokens(rig, (300, 2), (4, 8)) | {"probe": None})


@mark.parametrize("layout", ["row", "column"])
@mark.parametrize("is_packed", [False, True], ids=["side by side", "packed"])
def test_a_layer_from_raw_projections(rig, layout, is_packed):
    batch = (PACKED, 2) if is_packed else (4, 5, 2)
    q, k, v = (rig.random((*batch, size), "float16") for size in (32, 32, 16))
    a, b, key = rig.random(batch, "float16"), rig.random(batch, "float16"), Lazy(k).l2norm()
    decay = (-Lazy(rig.random(2)).exp() * Lazy(a).softplus()).exp()[..., None, None]
    rest = {"decay": decay, "probe": key, "query": Lazy(q).l2norm() * 0.25, "gate": Lazy(v).silu()}
    offsets = rig.array(OFFSETS, "int32") if is_packed else None
    rig.scan(
        rig.random((5, 2, 16, 32), layout=layout),
        Lazy(v) * a[..., None],
        key,
        Lazy(b).sigmoid(),
        offsets=offsets,
        **rest,
    )


@mark.edges
@mark.parametrize(("layout", "matrix"), LAYOUTS_AND_SIZES, ids=str)
def test_packed_sequences_with_empty_ones(rig, layout, matrix):
    arguments, index = tokens(rig, (PACKED, 2), matrix), rig.array([0, 3, -1, 1, 2], "int64")
    rig.scan(rig.random((5, 2, *matrix), layout=layout), **arguments, offsets=rig.array(OFFSETS, "int32"))
    S, offsets = rig.random((4, 2, *matrix), layout=layout), rig.array(OFFSETS, "int64", "stepped")
    rig.scan(S, **arguments, offsets=offsets, index=index)


def test_no_entries_and_no_tokens(rig):
    arguments = tokens(rig, (3,), (4, 8))
    rig.scan(rig.random((0, 4, 8)), **arguments, offsets=rig.array([2], "int32"), out=rig.output((3, 4)))
    rig.scan(rig.random((2, 4, 8)), **arguments, offsets=rig.array([1, 1, 1], "int32"), out=rig.output((3, 4)))
    rig.scan(rig.random((2, 4, 8)), **tokens(rig, (0,), (4, 8)), offsets=rig.array([0, 0, 0], "int32"))


@mark.edges
@mark.parametrize("dtype", ["float16", "float32"])
@mark.parametrize(("bounds", "integer"), WILD_OFFSETS, ids=str)
def test_wild_offsets_touch_nothing_outside_the_arrays(rig, bounds, integer, dtype):
    """On the host they are an error. On a device nothing reads them before the kernel does."""
    S, out, offsets = rig.random((2, 4, 32)), rig.output((3, 4)), rig.array(bounds, integer)
    with rig.raises(ValueError, "^offsets", S, out) if rig.place.kind == "cpu" else nullcontext():
        rig.call(geru.scan, S, **tokens(rig, (3,), (4, 32), dtype), offsets=offsets, out=out)
    for array in (S, out):
        array.host[...] = array.read()
        assert np.isfinite(array.host).all(), "the NaN around an input was read"
    with rig.checking([S, out, offsets]):
        pass


@mark.parametrize("is_packed", [False, True], ids=["side by side", "packed"])
def test_every_pattern_of_store(rig, is_packed):
    """After each of three tokens, an entry writes nowhere, where it read, or to one of two spare slots."""
    choices = np.array(list(itertools.product(range(4), repeat=3))).T
    entries = choices.shape[1]
    store = np.where(choices == 3, -1, np.arange(entries) + entries * choices)
    rest = {"index": rig.array(np.arange(entries), "int32")}
    if is_packed:
        store, rest["offsets"] = store.T.ravel(), rig.array(3 * np.arange(entries + 1), "int32")
    S, arguments = rig.random((3 * entries, 4, 8)), tokens(rig, store.shape, (4, 8))
    rig.scan(S, **arguments, **rest, store=rig.array(store, "int64"))
    rig.scan(S, **arguments, **rest, store=False)


@mark.edges
@mark.parametrize(("layout", "matrix"), LAYOUTS_AND_SIZES, ids=str)
def test_snapshots_with_padding_and_a_shared_start(rig, layout, matrix):
    index, store = rig.array([0, -1, 0], "int32"), rig.array([[1, 2, 3], [4, 5, 2**32]], "int64", "column")
    rig.scan(rig.random((6, *matrix), layout=layout), **tokens(rig, (2, 3), matrix), index=index, store=store)


@mark.parametrize("dtype", ["float16", "float32"])
@mark.parametrize("layout", ["row", "column"])
def test_nan_in_rejected_drafts(rig, layout, dtype):
    arguments, accepted = tokens(rig, (8, 2), (64, 128), dtype), 3
    for array in (arguments[name] for name in ("x", "y", "decay", "query")):
        array.host[accepted:] = np.nan
        array.memory.push()
    store = np.where(np.arange(8)[:, None] == accepted - 1, [0, 1], -1)
    S = rig.random((2, 64, 128), layout=layout)
    rig.scan(S, **arguments, index=rig.array([0, 1], "int32"), store=rig.array(store, "int32"))
    assert np.isfinite(S.read()).all()


@mark.parametrize("dtype", ["float16", "float32"])
def test_a_zero_decay_in_the_middle_clears_the_state(rig, dtype):
    S, decay = rig.array(np.full((2, 64, 128), np.nan)), np.where(np.arange(6) == 2, 0, 0.9)[:, None, None, None]
    rig.scan(S, **tokens(rig, (6, 2), (64, 128), dtype) | {"decay": rig.array(decay)})
    assert rig.refusals or np.isfinite(S.read()).all()


@mark.parametrize("dtype", ["float16", "bfloat16"])
@mark.parametrize("layout", ["row", "column"])
def test_one_key_repeated_with_alpha_near_two(rig, layout, dtype):
    """Each token then nearly reflects the state. Bounds on absolute values say little here, so this goes by norm."""
    count, S = 32, rig.random((2, 64, 128), layout=layout)
    x, key, query = rig.random((count, 2, 64), dtype), rig.random((2, 128), dtype), rig.random((count, 2, 128), dtype)
    unit, state, outputs, largest = reference.l2norm(wide(key)), wide(S), [], np.linalg.norm(wide(S), axis=(1, 2))
    for t in range(count):
        state, o = reference.step(state, wide(x)[t], unit, 1.999, probe=unit, query=wide(query)[t])
        outputs, largest = [*outputs, o], np.maximum(largest, np.linalg.norm(state, axis=(1, 2)))
    out, lazy_key = rig.output((count, 2, 64)), Lazy(key).l2norm()
    rig.call(geru.scan, S, x, lazy_key, 1.999, probe=lazy_key, query=query, out=out)
    allowed = count / 16 * 2.0**-14 * largest
    assert (np.linalg.norm(S.read() - state, axis=(1, 2)) <= allowed).all()
    assert (np.linalg.norm(out.read() - outputs, axis=2) <= allowed * np.linalg.norm(wide(query), axis=2)).all()


@mark.edges
@mark.parametrize("layout", ["row", "column", "view"])
@mark.parametrize(("dtype", "matrix"), [("float32", (21, 40)), ("bfloat16", (70, 256)), ("float16", (16, 32))], ids=str)
def test_16_bit_vectors_at_sizes_that_suit_tensor_cores(rig, dtype, matrix, layout):
    S, narrow = rig.random((2, *matrix), dtype, layout), "float16" if dtype == "float32" else dtype
    for count in (3, 19):
        rig.scan(S, **tokens(rig, (count, 2), matrix, narrow))


@mark.edges
@mark.parametrize("part", ["no probe", "no query", "neither", "its own probe", "the key as query", "stepped vectors"])
def test_each_part_with_16_bit_vectors(rig, part):
    arguments, other = tokens(rig, (6, 2), (10, 32), "float16"), rig.random((6, 2, 32), "float16", "stepped", scale=0.2)
    changes = {
        "no probe": {"probe": None, "skip": 0.5, "gate": arguments["x"]},
        "no query": {"query": None},
        "neither": {"probe": None, "query": None},
        "its own probe": {"probe": -Lazy(other).l2norm()},
        "the key as query": {"query": arguments["y"]},
        "stepped vectors": {"y": other, "probe": other, "query": other[0]},
    }
    rig.scan(rig.random((2, 10, 32)), **arguments | changes[part])


@mark.edges
@mark.parametrize("layout", ["row", "column"])
def test_stores_and_padding_among_many_16_bit_tokens(rig, layout):
    offsets, index, store = rig.array([2, 2, 23, 26, 28], "int32"), rig.array([0, 1, 9, 2], "int32"), np.full(47, -1)
    store[[0, 4, 5, 22, 24, 26, 40]] = 0, 3, 4, 1, 5, 2, 0
    S, arguments = rig.random((6, 8, 32), layout=layout), tokens(rig, (47,), (8, 32), "float16")
    rig.scan(S, **arguments, offsets=offsets, index=index, store=rig.array(store, "int64"))
    rig.scan(S, **arguments, offsets=offsets, index=index, store=False)


@mark.parametrize("dtype", ["float16", "float32"])
def test_what_is_not_finite_goes_only_where_it_must(rig, dtype):
    """Token 1 has a zero alpha, token 2 a bad query, and token 3 a bad value in one row. Token 5 clears the state."""
    arguments, t = tokens(rig, (7, 1), (8, 32), dtype), np.arange(7)[:, None]
    for name, at, value in [("y", 1, np.nan), ("x", 1, np.inf), ("query", 2, np.nan), ("x", (3, 0, 4), np.inf)]:
        arguments[name].host[at] = value
        arguments[name].memory.push()
    gates = {"alpha": rig.array(0.5 * (t != 1)), "decay": rig.array(0.9 * (t != 5)[..., None, None])}
    S = rig.random((1, 8, 32))
    rig.scan(S, **arguments | gates)
    assert np.isfinite(S.read()).all()


@mark.clause("batch-invariance")
@mark.parametrize("order", [(), (-2, -1)], ids=["row", "column"])
@mark.parametrize(("dtype", "matrix"), [("float16", (64, 128)), ("float32", (7, 45))], ids=str)
def test_an_entry_of_a_scan_has_the_same_bits_in_any_batch(rig, dtype, matrix, order):
    rig.needs_promise("batch-invariance")
    start, arguments = rig.random((5, *matrix)).host, tokens(rig, (PACKED,), matrix, dtype)
    arguments["x"] = rig.random((PACKED, matrix[0]))

    def run(entries, own, offsets):
        S, cut = (
            rig.array(start[entries], layout=Layout(order)),
            {k: v[own] for k, v in arguments.items() if k != "alpha"},
        )
        o = rig.call(geru.scan, S, **cut, offsets=rig.array(offsets, "int32"))
        return S.read(), rig.place.download(o)

    (states, o), (state, own_o) = run(slice(5), slice(PACKED), OFFSETS), run(slice(1, 2), slice(1, 4), [0, 3])
    assert (states[1].tobytes(), o[1:4].tobytes()) == (state.tobytes(), own_o.tobytes())


#: For three tokens and a state of shape (2, 6, 8): the error, words of its message, and the arguments to change.
BAD = {
    "x with no axis of tokens": (ValueError, r"x has shape .* \(N, 2, 6\)", lambda r, S: {"x": r((2, 6))}),
    "a lazy x with none": (ValueError, r"x has shape .* \(N, 2, 6\)", lambda r, S: {"x": Lazy(r(6)) * 2}),
    "more keys than tokens": (ValueError, "y has shape", lambda r, S: {"y": r((4, 2, 8))}),
    "an out for one token": (ValueError, "out has shape", lambda r, S: {"query": r(8), "out": r((2, 6))}),
    "a slot for each entry": (ValueError, "each token", lambda r, S: {"index": r(2, "int32"), "store": r(2, "int32")}),
    "store without index": (ValueError, "needs index", lambda r, S: {"store": r((3, 2), "int32")}),
    "too few bounds": (ValueError, "3 bounds", lambda r, S: {"x": r((3, 6)), "offsets": r(2, "int32")}),
    "floating bounds": (TypeError, "offsets has type", lambda r, S: {"x": r((3, 6)), "offsets": r(3)}),
    "offsets on unpacked tokens": (ValueError, r"x has shape .* \(N, 6\)", lambda r, S: {"offsets": r(3, "int32")}),
    "offsets with no batch axis": (ValueError, "has none", lambda r, S: {"S": S[0], "offsets": r(2, "int32")}),
    "the packed state as its decay": (
        ValueError,
        "decay overlaps",
        lambda r, S: {"x": r((2, 6)), "offsets": r(3, "int32"), "decay": S},
    ),
}


@mark.clause("errors")
@mark.parametrize("name", BAD)
def test_bad_scans(rig, name):
    error, words, changes = BAD[name]
    S = rig.random((2, 6, 8))
    with rig.raises(error, words, S):
        rig.call(geru.scan, **{"S": S, "x": rig.random((3, 2, 6)), "y": rig.random(8)} | changes(rig.random, S))
