"""The `chunk` family: several tokens of a scan at once, on tensor cores. docs/step.md has the method.

The state is `(rows, columns)` whatever its layout. What a chunk works out is `(rows, tokens)`, or `(1, tokens)`.
`SPEC` is a `geru.toolkit.ChunkSpec`, and `given` is `(operands, bounds, strides, the program's coordinates)`.
"""

import triton
import triton.language as tl

from geru_triton._entries import sequence_of, slot_to_write
from geru_triton._grid import wait_for_previous_kernel
from geru_triton._memory import fetch, load_operand, moved, store, tensor_spec
from geru_triton._primitives import as_constexpr, evaluate, formula

#: `tl.dot` takes no fewer tokens, so a shorter chunk is padded to this many.
TOKENS = tl.constexpr(16)


@triton.jit
def _split(values: tl.tensor, PARTS: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """bfloat16 parts that add up to the values, with 8 bits each."""
    parts = ()
    for _ in tl.static_range(PARTS):
        if SPEC.is_interpreted:  # the interpreter rounds bfloat16 wrongly, so the parts stay float32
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
    """One token's values. Selecting them, unlike multiplying by a mask, keeps out the NaN of other tokens."""
    is_it = tl.expand_dims(tl.arange(0, TOKENS) == token, 1 - AXIS)
    return tl.sum(tl.where(is_it, values, 0), AXIS, keep_dims=True)


@triton.jit
def _tile(
    given: tl.tuple, rows: tl.tensor, columns: tl.tensor, tokens: tl.tensor, inside: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """A tile as `_memory` takes it, from the caller's rows and columns. `inside` is its whole mask."""
    entry = given[3]
    return ((rows, columns) if SPEC.reduced_axis else (columns, rows)) + entry[2:] + (tokens,), inside, inside, ()


@triton.jit
def _rows(given: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """This program's rows, and which of them exist."""
    rows = given[3][0] * SPEC.rows + tl.arange(0, SPEC.rows)[:, None]
    count = given[1][1 - SPEC.reduced_axis]
    if SPEC.reduced_axis and tensor_spec(SPEC, 0).alignment:
        # Triton makes wide accesses only if it sees that the mask allows them.
        count = count // SPEC.tile.vector * SPEC.tile.vector
    return rows, tl.full((1, 1), True, tl.int1) if SPEC.even else rows < count


@triton.jit
def _columns(given: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    columns = tl.arange(0, SPEC.head_dim)[None, :].to(tl.int64)
    return columns, tl.full((1, 1), True, tl.int1) if SPEC.even else columns < given[1][SPEC.reduced_axis] // 8 * 8


@triton.jit
def _state_tile(given: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    rows, has_row = _rows(given, SPEC)
    columns, has_column = _columns(given, SPEC)
    return _tile(given, rows, columns, tl.full((), 0, tl.int64), has_row & has_column, SPEC)


@triton.jit
def _cells(given: tl.tuple, first: tl.tensor, count: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The tile of a value for each row and token."""
    rows, has_row = _rows(given, SPEC)
    t = tl.arange(0, TOKENS)[None, :]
    return _tile(given, rows, tl.full((), 0, tl.int64), first + t, has_row & (t < count), SPEC)


@triton.jit
def _vectors(given: tl.tuple, first: tl.tensor, count: tl.tensor, K: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """`(tokens, columns)` of one of the 16-bit arrays."""
    operands, _, strides, entry = given
    columns, has_column = _columns(given, SPEC)
    t = tl.arange(0, TOKENS)[:, None]
    tile = (columns, tl.full((), 0, tl.int64)) + entry[2:] + (first + t,), has_column, t < count, ()
    return load_operand(operands, K, strides[K], tile, tensor_spec(SPEC, K), SPEC, True)[0]


@triton.jit
def _exactly_split(vectors: tl.tensor, K: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    return _split(vectors, 1 if tensor_spec(SPEC, K).dtype == "bfloat16" else 2, SPEC)


@triton.jit
def _dot_products(state: tl.tuple, keys: tl.tuple, vectors: tl.tuple) -> tl.tuple:
    """The products of the state's rows with each token's vector, and of each token's key with those vectors."""
    of_rows = _add_product(tl.zeros((state[0].shape[0], TOKENS), tl.float32), state, vectors, True)
    return of_rows, _add_product(tl.zeros((TOKENS, TOKENS), tl.float32), keys, vectors, True)


@triton.jit
def _take_chunk(given: tl.tuple, state: tl.tensor, first: tl.tensor, end: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Write the outputs of some tokens from the first on. Returns the state after them, and their count."""
    operands, bounds, strides, entry = given
    t, zero = tl.arange(0, TOKENS)[None, :], tl.full((), 0, tl.int64)
    most = tl.minimum(end - first, SPEC.chunk_size).to(tl.int32)
    gates = _tile(given, zero, zero, first + t, t < most, SPEC)
    of_tokens = fetch(operands, strides, gates, SPEC, False, as_constexpr(SPEC.gate_inputs))
    decay, alpha = evaluate(as_constexpr(SPEC.gates), of_tokens, (), (), SPEC)

    # A chunk ends before a zero decay, which must drop even NaN, and after a token whose state is stored.
    ends = tl.where((decay == 0) & (t > 0), t, most)
    if SPEC.tokens.store is not None:
        slots = slot_to_write(operands, strides, entry, first + tl.minimum(t, most - 1), SPEC.tokens.store)
        ends = tl.minimum(ends, tl.where((slots >= 0) & (slots < bounds[3]), t + 1, most))
    count = tl.minimum(tl.min(ends), most)
    decay, is_live = tl.where(t < count, decay, 1), (t < count) & (alpha != 0)
    state = tl.where(_of_token(decay, 0, 1) == 0, 0, state)

    norms = ()
    for k in tl.static_range(len(SPEC.normed)):
        vectors = _vectors(given, first, most, SPEC.normed[k], SPEC)
        norms += (tl.sum(vectors * vectors, 1)[None, :],)
    scales = evaluate(as_constexpr(SPEC.scales), of_tokens, norms, (), SPEC)
    cells = _cells(given, first, most, SPEC)
    of_cells = fetch(operands, strides, cells, SPEC, False, as_constexpr(SPEC.value_inputs))
    x = evaluate(as_constexpr(SPEC.values), of_cells, (), (), SPEC)[0]

    parts = _split(state, 2, SPEC)
    keys = _exactly_split(tl.where(is_live.T, _vectors(given, first, most, SPEC.key, SPEC), 0), SPEC.key, SPEC)
    if SPEC.probe is not None:
        probes = _exactly_split(_vectors(given, first, most, SPEC.probe, SPEC), SPEC.probe, SPEC)
        probed, keys_probed = _dot_products(parts, keys, probes)
    if SPEC.query is not None:
        queries = _exactly_split(_vectors(given, first, most, SPEC.query, SPEC), SPEC.query, SPEC)
        outputs, keys_queried = _dot_products(parts, keys, queries)

    # The scan itself, on those few sums in place of the state. `weights` says how much of each key the state gains.
    weights, fade = tl.zeros((as_constexpr(SPEC.rows), TOKENS), tl.float32), tl.full((1, 1), 1, tl.float32)
    for s in tl.static_range(as_constexpr(SPEC.chunk_size)):
        own_decay, error = _of_token(decay, s, 1), x
        if SPEC.probe is not None:
            probed *= own_decay
            error = x - scales[1] * probed
        weight = _of_token(tl.where(is_live, alpha * scales[0] * error, 0), s, 1)
        if SPEC.probe is not None:
            probed += weight * _of_token(keys_probed, s, 0)
        if SPEC.query is not None:
            outputs = tl.where(t >= s, own_decay * outputs + weight * _of_token(keys_queried, s, 0), outputs)
        weights, fade = tl.where(t == s, weight, own_decay * weights), own_decay * fade

    if SPEC.query is not None:
        inputs = fetch(operands, strides, cells, SPEC, False, as_constexpr(SPEC.finish_inputs))
        results = evaluate(formula(SPEC, "finish"), inputs, (), (outputs * scales[len(scales) - 1],), SPEC)
        _write_outputs(given, _cells(given, first, count, SPEC), results, SPEC)
    return _add_product(fade * state, _split(weights, 2, SPEC), keys, False), count


@triton.jit
def _write_outputs(given: tl.tuple, cells: tl.tuple, results: tl.tuple, SPEC: tl.constexpr) -> None:
    for k in tl.static_range(len(SPEC.row_outputs)):
        K: tl.constexpr = SPEC.row_outputs[k]
        store(given[0][K], given[2][K], cells, results, tensor_spec(SPEC, K), SPEC, False)


@triton.jit
def _save(given: tl.tuple, state: tl.tensor, slot: tl.tensor, SPEC: tl.constexpr) -> None:
    operands, bounds, strides, _ = given
    TO: tl.constexpr = SPEC.tokens.target
    if (slot >= 0) & (slot < bounds[3]):
        out = moved(operands[TO], slot * bounds[4], SPEC)
        store(out, strides[TO], _state_tile(given, SPEC), (state,), tensor_spec(SPEC, TO), SPEC, True)


@triton.jit
def chunk(operands: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr) -> None:
    """One program holds some rows of one state, and takes its entry's tokens chunk by chunk. Padding gets zeros."""
    wait_for_previous_kernel(SPEC)
    entry, token, end, slot = sequence_of(operands, bounds, divisors, strides, as_constexpr(SPEC.tokens))
    given = operands, bounds, strides, entry
    if (slot >= 0) & (token < end):
        at_slot = (moved(operands[0], slot * bounds[4], SPEC),)
        state = load_operand(at_slot, 0, strides[0], _state_tile(given, SPEC), tensor_spec(SPEC, 0), SPEC, True)[0]
        while token < end:
            state, count = _take_chunk(given, state, token, end, SPEC)
            token += count
            if SPEC.tokens.store is not None:
                _save(given, state, slot_to_write(operands, strides, entry, token - 1, SPEC.tokens.store), SPEC)
        if SPEC.tokens.target is not None and SPEC.tokens.store is None:
            _save(given, state, slot, SPEC)
    else:
        while token < end:
            _write_outputs(given, _cells(given, token, end - token, SPEC), (tl.zeros((1, 1), tl.float32),), SPEC)
            token += TOKENS
