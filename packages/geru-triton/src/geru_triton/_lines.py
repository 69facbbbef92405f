"""The "lines" kernel. A program owns some lines of the matrix, and makes its passes along them once."""

import triton
import triton.language as tl

from geru_triton._kernels import wait_for_previous_kernel, wide_coordinates
from geru_triton._memory import fetch, moved, prefetch
from geru_triton._passes import all_passes, first_tile, lines_of_a_stack, tile_of_lines


@triton.jit
def _slot(
    INDEX: tl.constexpr, block: tl.tuple, arguments: tl.tuple, bounds: tl.tuple, strides: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    """The state in the slot of the pool that this operand names, and whether there is such a slot."""
    pool, pool_stride = bounds[3:]
    picked = tl.load(arguments[INDEX] + block[V.rank - 1] * strides[INDEX][V.rank - 1]).to(tl.int64)
    return moved(arguments[0], picked * pool_stride, V), (picked >= 0) & (picked < pool)


@triton.jit
def _pick(block: tl.tuple, arguments: tl.tuple, bounds: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """The size of this program's matrix, the arguments moved to its slots, and whether it reads and writes those."""
    columns, rows = bounds[:2]
    is_used = tl.full((), True, tl.int1)
    is_stored = is_used
    if V.index is not None:
        state, is_used = _slot(V.index, block, arguments, bounds, strides, V)
        # The lines of a padding entry are empty: it touches no state, and its sums are zero.
        columns, rows = (columns, rows * is_used) if V.reduced else (columns * is_used, rows)
        target = state
        if V.store is not None:
            target, is_stored = _slot(V.store, block, arguments, bounds, strides, V)
        if V.out is not None:
            arguments = arguments[: V.out] + (target,) + arguments[V.out + 1 :]
        arguments = (state,) + arguments[1:]
    return (columns, rows), arguments, is_used, is_stored


@triton.jit
def _look_ahead(arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> None:
    """Ask L2 for what a later program will load. One element stands for each vector."""
    exists = tl.num_programs(0) - tl.program_id(0) > V.ahead
    block = wide_coordinates(tl.program_id(0) + tl.where(exists, V.ahead, 0), divisors)
    sizes, picked, _, _ = _pick(block, arguments, bounds, strides, V)
    at, elements, turns, _ = tile_of_lines(block, tl.full((), 0, tl.int64), sizes, V, V.vector)
    prefetch(picked[0], strides[0], at, exists & elements & turns)


@triton.jit
def _stacked(bounds: tl.tuple, divisors: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """The coordinates and the bounds, which in a stack differ from line to line. A spare tile has no lines."""
    LINES: tl.constexpr = V.across * V.vector if V.reduced else V.down * V.unroll
    block = wide_coordinates(tl.program_id(0) * V.stack + lines_of_a_stack(V) // LINES, divisors)
    exists = block[V.rank - 1] < divisors[V.rank - 1][0]
    columns, rows = bounds[:2]
    sizes = (tl.where(exists, columns, 0), rows) if V.reduced else (columns, tl.where(exists, rows, 0))
    return block[: V.rank - 1] + (tl.where(exists, block[V.rank - 1], 0),), sizes + bounds[2:]


@triton.jit
def lines(arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> None:
    given, block, chunks = arguments, wide_coordinates(tl.program_id(0), divisors), bounds[2]
    if V.stack > 1:
        block, bounds = _stacked(bounds, divisors, V)
    wait_for_previous_kernel(V)
    sizes, arguments, is_used, is_stored = _pick(block, given, bounds, strides, V)

    # A short line is loaded once and stays in registers for every pass.
    patch = first_tile(block, sizes, V)
    held = () if V.looped else (patch, fetch(arguments, strides, patch, V, True))
    if V.ahead:
        _look_ahead(given, bounds, divisors, strides, V)
    all_passes(arguments, strides, block, sizes, chunks, held, is_used, is_stored, V)
