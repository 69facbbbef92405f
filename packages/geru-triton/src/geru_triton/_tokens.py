"""The "tokens" kernel. A program owns some lines of one state, and makes its passes along them for each token in turn.

The state is in registers between tokens, or for long lines in scratch memory. There a value may be read by another
thread than wrote it, as Triton sees fit, so barriers stand between.
"""

import triton
import triton.language as tl

from geru_triton._entries import sequence_of, slot_to_write
from geru_triton._kernels import wait_for_previous_kernel
from geru_triton._memory import fetch, load_operand, moved, operand, store
from geru_triton._passes import all_passes, first_tile, tile_of_lines, write_lines


@triton.jit
def _copy(
    arguments: tl.tuple,
    bounds: tl.tuple,
    strides: tl.tuple,
    block: tl.tuple,
    V: tl.constexpr,
    FROM: tl.constexpr,
    TO: tl.constexpr,
) -> None:
    """Copy long lines between the pool and the scratch memory."""
    chunk = tl.full((), 0, tl.int64)
    while chunk < bounds[2]:
        patch = tile_of_lines(block, chunk, bounds[:2], V)
        parts = load_operand(arguments, FROM, strides[FROM], patch, operand(V, FROM), V, True)
        store(arguments[TO], strides[TO], patch, parts, operand(V, TO), V, True)
        chunk += 1
    tl.debug_barrier()


@triton.jit
def _save(
    arguments: tl.tuple,
    bounds: tl.tuple,
    strides: tl.tuple,
    block: tl.tuple,
    state: tl.tuple,
    slot: tl.tensor,
    V: tl.constexpr,
) -> None:
    TO: tl.constexpr = V.tokens.target
    if (slot >= 0) & (slot < bounds[3]):
        target = moved(arguments[TO], slot * bounds[4], V)
        if V.looped:
            _copy(arguments[:TO] + (target,) + arguments[TO + 1 :], bounds, strides, block, V, V.tokens.state, TO)
        else:
            store(target, strides[TO], first_tile(block, bounds[:2], V), state, operand(V, TO), V, True)


@triton.jit
def _scan(arguments: tl.tuple, bounds: tl.tuple, strides: tl.tuple, sequence: tl.tuple, V: tl.constexpr) -> None:
    entry, first, end, slot = sequence
    sizes, start, always = bounds[:2], entry + (first,), tl.full((), True, tl.int1)
    at_slot, state = (moved(arguments[0], slot * bounds[4], V),) + arguments[1:], ()
    if V.looped:
        _copy(at_slot, bounds, strides, start, V, 0, V.tokens.state)
    else:
        parts = load_operand(at_slot, 0, strides[0], first_tile(start, sizes, V), operand(V, 0), V, True)
        state = [tl.zeros_like(part) for part in parts]  # only its shape and type are needed yet
    token = first
    while token < end:
        block = entry + (token,)
        if V.tokens.store is not None:
            written = slot_to_write(arguments, strides, entry[V.rank - 2], token, V)
        if V.looped:
            all_passes(arguments, strides, block, sizes, bounds[2], (), always, always, V)
            tl.debug_barrier()
        else:
            patch = first_tile(block, sizes, V)
            inputs = fetch(arguments, strides, patch, V, True)
            # Triton spreads a value over the threads as suits the last load that leads to it. With this load before
            # the loop, the state would follow a sum along a line, and every thread would hold and update all of it.
            if token == first:
                state = load_operand(at_slot, 0, strides[0], patch, operand(V, 0), V, True)
            held = patch, inputs + (state,)
            state = all_passes(arguments, strides, block, sizes, bounds[2], held, always, always, V)[: len(state)]
        if V.tokens.store is not None:
            _save(arguments, bounds, strides, block, state, written, V)
        token += 1
    if V.tokens.target is not None and V.tokens.store is None:
        _save(arguments, bounds, strides, start, state, slot, V)


@triton.jit
def _write_zeros(arguments: tl.tuple, bounds: tl.tuple, strides: tl.tuple, sequence: tl.tuple, V: tl.constexpr) -> None:
    entry, token, end, _ = sequence
    zero = tl.zeros((1, 1), tl.float32)
    while token < end:
        write_lines(arguments, strides, entry + (token,), bounds[:2], (zero, zero), V)
        token += 1


@triton.jit
def tokens(arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> None:
    wait_for_previous_kernel(V)
    sequence = sequence_of(arguments, bounds, divisors, strides, V)
    _, first, end, slot = sequence
    if (slot >= 0) & (first < end):
        _scan(arguments, bounds, strides, sequence, V)
    else:
        _write_zeros(arguments, bounds, strides, sequence, V)
