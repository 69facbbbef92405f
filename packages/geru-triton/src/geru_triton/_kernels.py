"""The two kernels that sum nothing, and what all share. `geru.toolkit.Variant` describes their walks."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from geru_triton._memory import fetch, operand, store
from geru_triton._primitives import evaluate, formula


@triton.jit
def unravel(number: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    """Coordinates, finest first. Each division is a multiply and a shift; a real one takes some twenty instructions."""
    coordinates = ()
    for k in tl.static_range(len(divisors) - 1):
        size, multiplier, shift = divisors[k]
        quotient = ((number.to(tl.int64) * multiplier) >> shift).to(tl.int32)
        coordinates += (number - quotient * size,)
        number = quotient
    return coordinates + (number,)


@triton.jit
def wide_coordinates(number: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    """For the walks whose offsets need 64 bits."""
    block, narrow = (), unravel(number, divisors)
    for axis in tl.static_range(len(narrow)):
        block += (narrow[axis].to(tl.int64),)
    return block


@triton.jit
def wait_for_previous_kernel(V: tl.constexpr) -> None:
    """Wait for the previous kernel, before any access to memory, and let the next one start up meanwhile."""
    if V.overlaps:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def update(arguments: tl.tuple, strides: tl.tuple, patch: tl.tuple, V: tl.constexpr, WIDE: tl.constexpr) -> None:
    """Load, compute, store. `V.program.main` is `beta*a + alpha*x*y`, and then any epilogue."""
    result = evaluate(formula(V, "main"), fetch(arguments, strides, patch, V, WIDE), (), (), V)
    store(arguments[V.out], strides[V.out], patch, result, operand(V, V.out), V, WIDE)


@triton.jit
def head_of(pointer: tl.tensor, length: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """How many of `length` elements lie before the first 16-byte boundary."""
    return tl.minimum((-pointer.to(tl.int64) & 15).to(tl.int32) // operand(V, 0).itemsize, length)


@triton.jit
def rim(head: tl.tensor, body: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The positions before and after an aligned body, and some past the end."""
    element = tl.arange(0, 2 * V.vector)
    return tl.where(element < head, element, element + body)


@triton.jit
def tiles(arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> None:
    """One program updates one tile. It reads each `x` and `y` once, and broadcasts them."""
    HEIGHT: tl.constexpr = V.down * V.unroll
    WIDTH: tl.constexpr = V.across * V.vector
    columns, rows = bounds
    block = unravel(tl.program_id(0), divisors)
    phase, row_tile, batch = block[1], block[2], block[4:]
    column_tile = block[3] * divisors[0][0] + block[0]
    i = phase + (row_tile * HEIGHT + tl.arange(0, HEIGHT)[:, None]) * divisors[1][0]
    j = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]

    wait_for_previous_kernel(V)
    head, body = 0, columns
    if V.ragged:
        first = arguments[0] + phase * strides[0][1]
        for axis in tl.static_range(len(batch)):
            first += batch[axis] * strides[0][axis + 2]
        head = head_of(first, columns, V)
    if V.packed:  # written as a multiple, this also tells Triton that the mask is constant within a vector
        body = (columns - head) // V.vector * V.vector
    update(arguments, strides, ((head + j, i) + batch, j < body, i < rows, ()), V, True)
    if V.ragged:
        if column_tile == 0:
            edge = rim(head, body, V)[None, :]
            update(arguments, strides, ((edge, i) + batch, edge < columns, i < rows, ()), V, False)


@triton.jit
def flat(arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> None:
    """One program updates the next run of vectors in memory, and gathers the `x` and `y` of each."""
    VECTORS: tl.constexpr = V.across * V.unroll
    count = bounds[0]
    first = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]) * V.vector
    element = tl.arange(0, V.vector)[None, :]
    wait_for_previous_kernel(V)
    if V.ragged:  # a vector may straddle rows, so each element needs coordinates of its own
        head = head_of(arguments[0], count, V)
        body = (count - head) // V.vector * V.vector
        run = head + first + element
        update(arguments, strides, (unravel(run, divisors), element >= 0, first < body, (run,)), V, True)
        if tl.program_id(0) == 0:
            edge = rim(head, body, V)[:, None]
            update(arguments, strides, (unravel(edge, divisors), edge < count, edge < count, ()), V, False)
    else:
        at = unravel(first, divisors)
        update(
            arguments, strides, ((at[0] + element,) + at[1:], element >= 0, first < count, (first + element,)), V, True
        )
