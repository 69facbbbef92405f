"""The "windows" kernel: several tokens of a scan at once, on tensor cores. docs/step.md has the method.

The state is `(rows, columns)` whatever its layout. What a window works out is `(rows, tokens)`, or `(1, tokens)`.
"""

import triton
import triton.language as tl

from geru_triton._entries import sequence_of, slot_to_write
from geru_triton._kernels import wait_for_previous_kernel
from geru_triton._memory import fetch, load_operand, moved, operand, store
from geru_triton._primitives import evaluate, formula

#: `tl.dot` takes no fewer, so a shorter window has tokens to spare.
TOKENS = tl.constexpr(16)


@triton.constexpr_function
def _field(V: tl.constexpr, name: tl.constexpr) -> tl.constexpr:
    return getattr(V.window, name)


@triton.jit
def _split(values: tl.tensor, PARTS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """bfloat16 parts that add up to the values, with 8 bits each."""
    parts = ()
    for _ in tl.static_range(PARTS):
        if V.is_interpreted:  # which has no right bfloat16, so the parts stay float32
            part = ((values.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
            part = tl.where(values == values, part, values)
        else:
            part = values.to(tl.bfloat16)
        parts += (part,)
        values -= part.to(tl.float32)
    return parts


@triton.jit
def _add_product(total: tl.tensor, left: tl.tuple, right: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tensor:
    for p in tl.static_range(len(left)):
        for q in tl.static_range(len(right)):
            total = tl.dot(left[p], right[q].T if TRANSPOSED else right[q], total)
    return total


@triton.jit
def _of_token(values: tl.tensor, token: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """A select, and not a product, keeps out the NaN of other tokens."""
    is_it = tl.expand_dims(tl.arange(0, TOKENS) == token, 1 - AXIS)
    return tl.sum(tl.where(is_it, values, 0), AXIS, keep_dims=True)


@triton.jit
def _patch(
    given: tl.tuple, rows: tl.tensor, columns: tl.tensor, tokens: tl.tensor, inside: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    entry = given[3]
    return ((rows, columns) if V.reduced else (columns, rows)) + entry[2:] + (tokens,), inside, inside, ()


@triton.jit
def _rows(given: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """This program's rows, and which of them exist."""
    rows = given[3][0] * V.window.height + tl.arange(0, V.window.height)[:, None]
    count = given[1][1 - V.reduced]
    if V.reduced and operand(V, 0).alignment:  # Triton makes wide accesses only if it sees that the mask allows them
        count = count // V.vector * V.vector
    return rows, tl.full((1, 1), True, tl.int1) if V.even else rows < count


@triton.jit
def _columns(given: tl.tuple, V: tl.constexpr) -> tl.tuple:
    columns = tl.arange(0, V.window.width)[None, :].to(tl.int64)
    return columns, tl.full((1, 1), True, tl.int1) if V.even else columns < given[1][V.reduced] // 8 * 8


@triton.jit
def _state_patch(given: tl.tuple, V: tl.constexpr) -> tl.tuple:
    rows, has_row = _rows(given, V)
    columns, has_column = _columns(given, V)
    return _patch(given, rows, columns, tl.full((), 0, tl.int64), has_row & has_column, V)


@triton.jit
def _cells(given: tl.tuple, first: tl.tensor, count: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The patch of a value for each row and token."""
    rows, has_row = _rows(given, V)
    t = tl.arange(0, TOKENS)[None, :]
    return _patch(given, rows, tl.full((), 0, tl.int64), first + t, has_row & (t < count), V)


@triton.jit
def _vectors(given: tl.tuple, first: tl.tensor, count: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """`(tokens, columns)` of one of the 16-bit arrays."""
    arguments, _, strides, entry = given
    columns, has_column = _columns(given, V)
    t = tl.arange(0, TOKENS)[:, None]
    patch = (columns, tl.full((), 0, tl.int64)) + entry[2:] + (first + t,), has_column, t < count, ()
    return load_operand(arguments, K, strides[K], patch, operand(V, K), V, True)[0]


@triton.jit
def _exactly_split(vectors: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    return _split(vectors, 1 if operand(V, K).dtype == "bfloat16" else 2, V)


@triton.jit
def _overlaps(state: tl.tuple, keys: tl.tuple, vectors: tl.tuple) -> tl.tuple:
    """The products of the state's rows with each token's vector, and of each token's key with those vectors."""
    of_rows = _add_product(tl.zeros((state[0].shape[0], TOKENS), tl.float32), state, vectors, True)
    return of_rows, _add_product(tl.zeros((TOKENS, TOKENS), tl.float32), keys, vectors, True)


@triton.jit
def _window(given: tl.tuple, state: tl.tensor, first: tl.tensor, end: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Write the outputs of some tokens from the first on. Returns the state after them, and their count."""
    arguments, bounds, strides, entry = given
    t, zero = tl.arange(0, TOKENS)[None, :], tl.full((), 0, tl.int64)
    most = tl.minimum(end - first, V.window.length).to(tl.int32)
    gates = _patch(given, zero, zero, first + t, t < most, V)
    of_tokens = fetch(arguments, strides, gates, V, False, "window.gate_inputs")
    decay, alpha = evaluate(_field(V, "gates"), of_tokens, (), (), V)

    # A window ends before a zero decay, which must drop even NaN, and after a token whose state is stored.
    ends = tl.where((decay == 0) & (t > 0), t, most)
    if V.tokens.store is not None:
        slots = slot_to_write(arguments, strides, entry[V.rank - 2], first + tl.minimum(t, most - 1), V)
        ends = tl.minimum(ends, tl.where((slots >= 0) & (slots < bounds[3]), t + 1, most))
    count = tl.minimum(tl.min(ends), most)
    decay, is_live = tl.where(t < count, decay, 1), (t < count) & (alpha != 0)
    state = tl.where(_of_token(decay, 0, 1) == 0, 0, state)

    norms = ()
    for k in tl.static_range(len(V.window.normed)):
        vectors = _vectors(given, first, most, V.window.normed[k], V)
        norms += (tl.sum(vectors * vectors, 1)[None, :],)
    scales = evaluate(_field(V, "scales"), of_tokens, norms, (), V)
    cells = _cells(given, first, most, V)
    x = evaluate(_field(V, "values"), fetch(arguments, strides, cells, V, False, "window.value_inputs"), (), (), V)[0]

    parts = _split(state, 2, V)
    keys = _exactly_split(tl.where(is_live.T, _vectors(given, first, most, V.window.key, V), 0), V.window.key, V)
    if V.window.probe is not None:
        probes = _exactly_split(_vectors(given, first, most, V.window.probe, V), V.window.probe, V)
        probed, keys_probed = _overlaps(parts, keys, probes)
    if V.window.query is not None:
        queries = _exactly_split(_vectors(given, first, most, V.window.query, V), V.window.query, V)
        outputs, keys_queried = _overlaps(parts, keys, queries)

    # The scan itself, on those few sums in place of the state. `weights` says how much of each key the state gains.
    weights, fade = tl.zeros((_field(V, "height"), TOKENS), tl.float32), tl.full((1, 1), 1, tl.float32)
    for s in tl.static_range(_field(V, "length")):
        own_decay, error = _of_token(decay, s, 1), x
        if V.window.probe is not None:
            probed *= own_decay
            error = x - scales[1] * probed
        weight = _of_token(tl.where(is_live, alpha * scales[0] * error, 0), s, 1)
        if V.window.probe is not None:
            probed += weight * _of_token(keys_probed, s, 0)
        if V.window.query is not None:
            outputs = tl.where(t >= s, own_decay * outputs + weight * _of_token(keys_queried, s, 0), outputs)
        weights, fade = tl.where(t == s, weight, own_decay * weights), own_decay * fade

    if V.window.query is not None:
        inputs = fetch(arguments, strides, cells, V, False, "finish_inputs")
        results = evaluate(formula(V, "finish"), inputs, (), (outputs * scales[len(scales) - 1],), V)
        _write_outputs(given, _cells(given, first, count, V), results, V)
    return _add_product(fade * state, _split(weights, 2, V), keys, False), count


@triton.jit
def _write_outputs(given: tl.tuple, cells: tl.tuple, results: tl.tuple, V: tl.constexpr) -> None:
    for k in tl.static_range(len(V.line_outputs)):
        K: tl.constexpr = V.line_outputs[k]
        store(given[0][K], given[2][K], cells, results, operand(V, K), V, False)


@triton.jit
def _save(given: tl.tuple, state: tl.tensor, slot: tl.tensor, V: tl.constexpr) -> None:
    arguments, bounds, strides, _ = given
    TO: tl.constexpr = V.tokens.target
    if (slot >= 0) & (slot < bounds[3]):
        target = moved(arguments[TO], slot * bounds[4], V)
        store(target, strides[TO], _state_patch(given, V), (state,), operand(V, TO), V, True)


@triton.jit
def windows(arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> None:
    wait_for_previous_kernel(V)
    entry, token, end, slot = sequence_of(arguments, bounds, divisors, strides, V)
    given = arguments, bounds, strides, entry
    if (slot >= 0) & (token < end):
        at_slot = (moved(arguments[0], slot * bounds[4], V),)
        state = load_operand(at_slot, 0, strides[0], _state_patch(given, V), operand(V, 0), V, True)[0]
        while token < end:
            state, count = _window(given, state, token, end, V)
            token += count
            if V.tokens.store is not None:
                _save(given, state, slot_to_write(arguments, strides, entry[V.rank - 2], token - 1, V), V)
        if V.tokens.target is not None and V.tokens.store is None:
            _save(given, state, slot, V)
    else:
        while token < end:
            _write_outputs(given, _cells(given, token, end - token, V), (tl.zeros((1, 1), tl.float32),), V)
            token += TOKENS
