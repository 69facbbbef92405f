"""The `buffer` family: appending to a deferred matrix's buffer, reading a line of its value, and accepting drafts.

A program has some lanes, each of which is one element of every pending vector. Its tile has those as its columns, and
an update as its one row. `SPEC` is a `_spec.Spec` of a `geru.toolkit.BufferSpec`, which describes the kernels.
"""

# Triton grows tuples while it compiles, and reads an annotation on a local as a constexpr.
# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

import triton
import triton.language as tl

from geru.toolkit import APPEND_AT, READ_AT
from geru_triton._formulas import evaluate
from geru_triton._tiles import DRAFT, Tile, has, is_read, load, locate, store, unravel, wait_for_previous_kernel

XS, YS, DECAYS, ROW_COUNTS, COLUMN_COUNTS, DUE, SCALE = map(tl.constexpr, APPEND_AT)
COUNTS, RESULT = tl.constexpr(READ_AT.counts), tl.constexpr(READ_AT.result)
DRAFTS_AT_ONCE = tl.constexpr(4)


class Lanes(NamedTuple):
    """Those of a program, in an m × n matrix."""

    j: tl.tensor  # their numbers, (1, tile_n)
    are_first: tl.tensor  # whether lane 0 is among them
    m: tl.tensor
    n: tl.tensor
    batch: tl.tuple
    operands: tl.tuple
    strides: tl.tuple


@triton.jit
def append(
    operands: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    capacity: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = SPEC.tensors[DECAYS].parts
    lanes = _own_lanes(operands, m, n, divisors, strides, SPEC)
    zero, one = tl.zeros((1, 1), SPEC.real_type), tl.full((1, 1), 1, SPEC.real_type)
    wait_for_previous_kernel(SPEC)
    held = _count(lanes, ROW_COUNTS, COLUMN_COUNTS, SPEC)
    earlier = held % DRAFT
    results = _evaluate("main", lanes, 0, (), SPEC)

    if SPEC.kind == "append":
        # xs[earlier] = alpha * x, ys[earlier] = y, decays[earlier] = beta
        _store_vectors(lanes, earlier, results, SPEC)
        count, weight = earlier + 1, results[2 * PARTS :]
        _store(lanes, DECAYS, earlier, weight, SPEC)
        is_due = count == capacity
    else:
        count, weight = earlier, (one, zero)[:PARTS]
        is_due = (count > 0) & (tl.reshape(results[0], ()) != 0)

    if is_due:
        # Multiply each earlier update by its weight, which is the product of the decays that came after it.
        update = earlier - 1
        while update >= 0:
            settled = _evaluate("loop", lanes, update, weight, SPEC)
            _store_vectors(lanes, update, settled, SPEC)
            weight = settled[2 * PARTS :]
            update -= 1
        while count < capacity:
            _store_vectors(lanes, count, (zero, zero, zero, zero), SPEC)
            count += 1
        _store(lanes, SCALE, 0, weight, SPEC)
    else:
        _store(lanes, SCALE, 0, (one, zero), SPEC)
    _store(lanes, DUE, 0, (tl.where(is_due, one, zero),), SPEC)
    count = tl.where(is_due, 0, count)
    if SPEC.kind == "settle":
        count += held - earlier  # the drafts stay
    _store(lanes, ROW_COUNTS, 0, (count,), SPEC)
    _store(lanes, COLUMN_COUNTS, 0, (count,), SPEC)


@triton.jit
def read(
    operands: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    capacity: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    lanes = _own_lanes(operands, m, n, divisors, strides, SPEC)
    wait_for_previous_kernel(SPEC)
    value = [tl.broadcast_to(part, (1, SPEC.tile_n)) for part in _evaluate("main", lanes, 0, (), SPEC)]
    # The loads do not depend on the value, so unrolling puts those of several updates in flight together.
    for update in tl.range(tl.max(_integers(lanes, COUNTS, SPEC) % DRAFT), loop_unroll_factor=8):
        # value = decays[update] * value + factors[update] * vectors[update]
        value = _evaluate("loop", lanes, update, value, SPEC)
    _store(lanes, RESULT, 0, _evaluate("finish", lanes, 0, value, SPEC), SPEC)


@triton.jit
def accept(
    operands: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    capacity: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    lanes = _own_lanes(operands, m, n, divisors, strides, SPEC)
    wait_for_previous_kernel(SPEC)
    _accept(lanes, lanes, SPEC)


@triton.jit
def accept_by_index(
    operands: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    capacity: tl.tensor,
    slots: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    entry = _own_lanes(operands, m, n, divisors, strides, SPEC)
    wait_for_previous_kernel(SPEC)
    slot = tl.reshape(_integers(entry, SPEC.index, SPEC), ()).to(tl.int64)
    if (slot >= 0) & (slot < slots):
        _accept(entry, Lanes(entry.j, entry.are_first, m, n, (slot,) + entry.batch[1:], operands, strides), SPEC)


@triton.jit
def _accept(entry: Lanes, lanes: Lanes, SPEC: tl.constexpr) -> None:
    """The entry says how many drafts it wants. `lanes` are those of its slot."""
    AT: tl.constexpr = SPEC.accept_at
    if SPEC.operands[AT.counts].dtype is None:
        wanted = entry.operands[AT.counts].to(tl.int32)
    else:
        wanted = tl.reshape(_integers(entry, AT.counts, SPEC), ())
    held = _count(lanes, AT.row_counts, AT.column_counts, SPEC)
    pending, accepted = held % DRAFT, tl.maximum(0, tl.minimum(wanted, held // DRAFT)).to(tl.int32)

    # A tile has several drafts as its rows, so that their loads are in flight together. The last one may be repeated.
    first = tl.zeros_like(accepted)
    while first < accepted:
        drafts = tl.minimum(first + tl.arange(0, DRAFTS_AT_ONCE)[:, None], accepted - 1)
        xs = _load(lanes, AT.draft_xs, drafts, SPEC)
        ys = _load(lanes, AT.draft_ys, drafts, SPEC)
        decays = _load(lanes, AT.draft_decays, drafts, SPEC)
        _store(lanes, AT.xs, pending + drafts, xs, SPEC)
        _store(lanes, AT.ys, pending + drafts, ys, SPEC)
        _store(lanes, AT.decays, pending + drafts, decays, SPEC)
        first += DRAFTS_AT_ONCE
    _store(lanes, AT.row_counts, 0, (pending + accepted,), SPEC)
    _store(lanes, AT.column_counts, 0, (pending + accepted,), SPEC)


@triton.jit
def _own_lanes(
    operands: tl.tuple, m: tl.tensor, n: tl.tensor, divisors: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr
) -> Lanes:
    place = unravel(tl.program_id(0), divisors, tl.int64)
    j = place[0] * SPEC.tile_n + tl.arange(0, SPEC.tile_n)[None, :]
    return Lanes(j, place[0] == 0, m, n, place[1:], operands, strides)


@triton.jit
def _tile(lanes: Lanes, K: tl.constexpr, update: tl.tensor, SPEC: tl.constexpr) -> Tile:
    """Those elements of operand `K`."""
    length = lanes.m if has(SPEC.of_rows, K) else lanes.n
    return Tile(tl.cast(update, tl.int64), lanes.j, lanes.batch, tl.full((1, 1), True, tl.int1), lanes.j < length)


@triton.jit
def _load(lanes: Lanes, K: tl.constexpr, update: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    return load(lanes.operands[K], lanes.strides, _tile(lanes, K, update, SPEC), K, SPEC)


@triton.jit
def _integers(lanes: Lanes, K: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Lanes past the end give 0."""
    offsets, mask = locate(lanes.strides, _tile(lanes, K, 0, SPEC), K, SPEC)
    return tl.load(lanes.operands[K] + offsets, mask, 0)


@triton.jit
def _count(lanes: Lanes, OF_ROWS: tl.constexpr, OF_COLUMNS: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """The count that all the lanes have. No thread can write its own before every thread has got this."""
    return tl.max(tl.maximum(_integers(lanes, OF_ROWS, SPEC), _integers(lanes, OF_COLUMNS, SPEC)))


@triton.jit
def _evaluate(
    FORMULA: tl.constexpr, lanes: Lanes, update: tl.tensor, carried: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    inputs = ()
    for k in tl.static_range(len(lanes.operands)):
        if SPEC.operands[k].dtype is None:
            parts = (tl.broadcast_to(lanes.operands[k], (1, 1)),)
        elif is_read(k, FORMULA, SPEC):
            parts = _load(lanes, k, update, SPEC)
        else:  # the formula does not read it, so this only keeps the later operands in their positions
            parts = (lanes.operands[k],)
        inputs += (parts,)
    return evaluate(FORMULA, inputs, (), carried, SPEC)


@triton.jit
def _store(lanes: Lanes, K: tl.constexpr, update: tl.tensor, parts: tl.tuple, SPEC: tl.constexpr) -> None:
    """The first program of each matrix writes an operand that has no lanes."""
    if SPEC.tensors[K].per_element or lanes.are_first:
        store(lanes.operands[K], lanes.strides, _tile(lanes, K, update, SPEC), parts, K, SPEC)


@triton.jit
def _store_vectors(lanes: Lanes, update: tl.tensor, results: tl.tuple, SPEC: tl.constexpr) -> None:
    """The first results are the parts of an update's `x`, and then those of its `y`."""
    _store(lanes, XS, update, results, SPEC)
    _store(lanes, YS, update, results[SPEC.tensors[XS].parts :], SPEC)
