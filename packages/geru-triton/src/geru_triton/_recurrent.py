"""The `recurrent` family. A program owns some rows of a matrix, and makes the passes of `_passes` along them.

`recurrent_step` does so once, and `recurrent_scan` for each token. `SPEC` is a `geru.toolkit.RecurrentSpec`.
"""

import triton
import triton.language as tl

from geru_triton._entries import sequence_of, slot_to_write
from geru_triton._grid import unravel_int64, wait_for_previous_kernel
from geru_triton._memory import fetch, load_operand, moved, prefetch, store, tensor_spec
from geru_triton._passes import all_passes, first_tile, rows_of_all_groups, tile_at, write_row_outputs
from geru_triton._primitives import as_constexpr


@triton.jit
def _state_in_pool(
    INDEX: tl.constexpr, block: tl.tuple, operands: tl.tuple, bounds: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """The state in the slot of the pool that this operand names, and whether there is such a slot."""
    slots, pool_stride = bounds[3:]
    slot = tl.load(operands[INDEX] + block[SPEC.rank - 1] * strides[INDEX][SPEC.rank - 1]).to(tl.int64)
    return moved(operands[0], slot * pool_stride, SPEC), (slot >= 0) & (slot < slots)


@triton.jit
def _pick(block: tl.tuple, operands: tl.tuple, bounds: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The size of this program's matrix, the operands moved to its slots, and whether it reads and writes those."""
    columns, rows = bounds[:2]
    is_used = tl.full((), True, tl.int1)
    is_stored = is_used
    if SPEC.index is not None:
        state, is_used = _state_in_pool(SPEC.index, block, operands, bounds, strides, SPEC)
        # The rows of a padding entry are empty: it touches no state, and its sums are zero.
        columns, rows = (columns, rows * is_used) if SPEC.reduced_axis else (columns * is_used, rows)
        out = state
        if SPEC.store is not None:
            out, is_stored = _state_in_pool(SPEC.store, block, operands, bounds, strides, SPEC)
        if SPEC.out is not None:
            operands = operands[: SPEC.out] + (out,) + operands[SPEC.out + 1 :]
        operands = (state,) + operands[1:]
    return (columns, rows), operands, is_used, is_stored


@triton.jit
def _prefetch_later_tile(
    operands: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr
) -> None:
    """Ask L2 for what a later program will load. One element stands for each vector."""
    exists = tl.num_programs(0) - tl.program_id(0) > SPEC.prefetch_distance
    block = unravel_int64(tl.program_id(0) + tl.where(exists, SPEC.prefetch_distance, 0), divisors)
    sizes, picked, _, _ = _pick(block, operands, bounds, strides, SPEC)
    at, has_column, has_row, _ = tile_at(block, tl.full((), 0, tl.int64), sizes, SPEC, SPEC.tile.vector)
    prefetch(picked[0], strides[0], at, exists & has_column & has_row)


@triton.jit
def _grouped(bounds: tl.tuple, divisors: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The coordinates and the bounds for a program with several groups. They differ from row to row.

    A group past the end of the batch gets the first entry's coordinate and no rows, so all of its accesses are masked.
    """
    ROWS: tl.constexpr = SPEC.tile.n if SPEC.reduced_axis else SPEC.tile.m
    block = unravel_int64(tl.program_id(0) * SPEC.groups_per_block + rows_of_all_groups(SPEC) // ROWS, divisors)
    exists = block[SPEC.rank - 1] < divisors[SPEC.rank - 1][0]
    columns, rows = bounds[:2]
    sizes = (tl.where(exists, columns, 0), rows) if SPEC.reduced_axis else (columns, tl.where(exists, rows, 0))
    return block[: SPEC.rank - 1] + (tl.where(exists, block[SPEC.rank - 1], 0),), sizes + bounds[2:]


@triton.jit
def recurrent_step(
    operands: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr
) -> None:
    """A step, or an update with `reduce`."""
    block, iterations = unravel_int64(tl.program_id(0), divisors), bounds[2]
    if SPEC.groups_per_block > 1:
        block, bounds = _grouped(bounds, divisors, SPEC)
    wait_for_previous_kernel(SPEC)
    sizes, picked, is_used, is_stored = _pick(block, operands, bounds, strides, SPEC)

    # A short row is loaded once and stays in registers for every pass.
    tile = first_tile(block, sizes, SPEC)
    held = () if SPEC.looped else (tile, fetch(picked, strides, tile, SPEC, True))
    # A looped kernel ignores the distance. It then counts iterations, and was tuned on the other backends' loops only.
    if SPEC.prefetch_distance and not SPEC.looped:
        _prefetch_later_tile(operands, bounds, divisors, strides, SPEC)
    all_passes(picked, strides, block, sizes, iterations, held, is_used, is_stored, SPEC)


@triton.jit
def _copy(
    operands: tl.tuple,
    bounds: tl.tuple,
    strides: tl.tuple,
    block: tl.tuple,
    SPEC: tl.constexpr,
    FROM: tl.constexpr,
    TO: tl.constexpr,
) -> None:
    """Copy long rows between the pool and the scratch memory."""
    iteration = tl.full((), 0, tl.int64)
    while iteration < bounds[2]:
        tile = tile_at(block, iteration, bounds[:2], SPEC)
        parts = load_operand(operands, FROM, strides[FROM], tile, tensor_spec(SPEC, FROM), SPEC, True)
        store(operands[TO], strides[TO], tile, parts, tensor_spec(SPEC, TO), SPEC, True)
        iteration += 1
    tl.debug_barrier()


@triton.jit
def _save(
    operands: tl.tuple,
    bounds: tl.tuple,
    strides: tl.tuple,
    block: tl.tuple,
    state: tl.tuple,
    slot: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Store the state to that slot, if the pool has it."""
    TO: tl.constexpr = SPEC.tokens.target
    if (slot >= 0) & (slot < bounds[3]):
        out = moved(operands[TO], slot * bounds[4], SPEC)
        if SPEC.looped:
            _copy(operands[:TO] + (out,) + operands[TO + 1 :], bounds, strides, block, SPEC, SPEC.tokens.state, TO)
        else:
            store(out, strides[TO], first_tile(block, bounds[:2], SPEC), state, tensor_spec(SPEC, TO), SPEC, True)


@triton.jit
def _scan(operands: tl.tuple, bounds: tl.tuple, strides: tl.tuple, sequence: tl.tuple, SPEC: tl.constexpr) -> None:
    """Between tokens the state is in registers or, for long rows, in scratch memory.

    Triton may have one thread read there what another wrote, so a barrier follows each copy and each token.
    """
    entry, first, end, slot = sequence
    sizes, start, always = bounds[:2], entry + (first,), tl.full((), True, tl.int1)
    at_slot, state = (moved(operands[0], slot * bounds[4], SPEC),) + operands[1:], ()
    if SPEC.looped:
        _copy(at_slot, bounds, strides, start, SPEC, 0, SPEC.tokens.state)
    else:
        parts = load_operand(at_slot, 0, strides[0], first_tile(start, sizes, SPEC), tensor_spec(SPEC, 0), SPEC, True)
        state = [tl.zeros_like(part) for part in parts]  # only its shape and type are needed yet
    token = first
    while token < end:
        block = entry + (token,)
        if SPEC.tokens.store is not None:
            written = slot_to_write(operands, strides, entry, token, SPEC.tokens.store)
        if SPEC.looped:
            all_passes(operands, strides, block, sizes, bounds[2], (), always, always, SPEC)
            tl.debug_barrier()
        else:
            tile = first_tile(block, sizes, SPEC)
            inputs = fetch(operands, strides, tile, SPEC, True)
            # Triton spreads a value over the threads as suits the last load that leads to it. With this load before
            # the loop, the state would follow a sum along a row, and every thread would hold and update all of it.
            if token == first:
                state = load_operand(at_slot, 0, strides[0], tile, tensor_spec(SPEC, 0), SPEC, True)
            held = tile, inputs + (state,)
            state = all_passes(operands, strides, block, sizes, bounds[2], held, always, always, SPEC)[: len(state)]
        if SPEC.tokens.store is not None:
            _save(operands, bounds, strides, block, state, written, SPEC)
        token += 1
    if SPEC.tokens.target is not None and SPEC.tokens.store is None:
        _save(operands, bounds, strides, start, state, slot, SPEC)


@triton.jit
def _write_zeros(
    operands: tl.tuple, bounds: tl.tuple, strides: tl.tuple, sequence: tl.tuple, SPEC: tl.constexpr
) -> None:
    """The outputs of a padding entry's tokens."""
    entry, token, end, _ = sequence
    zero = tl.zeros((1, 1), tl.float32)
    while token < end:
        write_row_outputs(operands, strides, entry + (token,), bounds[:2], (zero, zero), SPEC)
        token += 1


@triton.jit
def recurrent_scan(
    operands: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr
) -> None:
    """A scan, token by token. It has one group: only a `static_n` config has more, and this backend supports none."""
    wait_for_previous_kernel(SPEC)
    sequence = sequence_of(operands, bounds, divisors, strides, as_constexpr(SPEC.tokens))
    _, first, end, slot = sequence
    if (slot >= 0) & (first < end):
        _scan(operands, bounds, strides, sequence, SPEC)
    else:
        _write_zeros(operands, bounds, strides, sequence, SPEC)
