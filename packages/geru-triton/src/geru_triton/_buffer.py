"""The `buffer` family: appending an update to a deferred matrix's buffer, and reading a line of its value.

A program has some lanes, each of which is one element of every pending vector. Its tile has those as its columns, and
an update as its one row. `SPEC` is a `_spec.Spec` of a `geru.toolkit.BufferSpec`, which describes the two kernels.
"""

# Triton grows tuples while it compiles, and reads an annotation on a local as a constexpr.
# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

import triton
import triton.language as tl

from geru.toolkit import APPEND_AT, READ_AT
from geru_triton._formulas import evaluate
from geru_triton._tiles import Tile, has, load, load_parts, locate, store, unravel, wait_for_previous_kernel

XS, YS, DECAYS, ROW_COUNTS, COLUMN_COUNTS, DUE, SCALE = map(tl.constexpr, APPEND_AT)
COUNTS, RESULT = tl.constexpr(READ_AT.counts), tl.constexpr(READ_AT.result)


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
    earlier = tl.max(tl.maximum(_counts(lanes, ROW_COUNTS, SPEC), _counts(lanes, COLUMN_COUNTS, SPEC)))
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
    _store(lanes, ROW_COUNTS, 0, (tl.where(is_due, 0, count),), SPEC)
    _store(lanes, COLUMN_COUNTS, 0, (tl.where(is_due, 0, count),), SPEC)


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
    for update in tl.range(tl.max(_counts(lanes, COUNTS, SPEC)), loop_unroll_factor=8):
        # value = decays[update] * value + factors[update] * vectors[update]
        value = _evaluate("loop", lanes, update, value, SPEC)
    _store(lanes, RESULT, 0, _evaluate("finish", lanes, 0, value, SPEC), SPEC)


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
def _counts(lanes: Lanes, K: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """They are all equal, except that lanes past the end give 0."""
    offsets, mask = locate(lanes.strides, _tile(lanes, K, 0, SPEC), K, SPEC)
    return load_parts(lanes.operands[K], offsets, mask, K, SPEC, 0, tl.int32)[0]


@triton.constexpr_function
def _inputs_of(FORMULA: tl.constexpr, SPEC: tl.constexpr) -> tl.constexpr:
    return SPEC.inputs_of(getattr(SPEC.program, FORMULA))


@triton.jit
def _evaluate(
    FORMULA: tl.constexpr, lanes: Lanes, update: tl.tensor, carried: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    inputs = ()
    for k in tl.static_range(len(lanes.operands)):
        if SPEC.operands[k].dtype is None:
            parts = (tl.broadcast_to(lanes.operands[k], (1, 1)),)
        elif has(_inputs_of(FORMULA, SPEC), k):
            parts = load(lanes.operands[k], lanes.strides, _tile(lanes, k, update, SPEC), k, SPEC)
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
