"""The `ger` family: the tiled and the flat elementwise kernel. `SPEC` is a `geru.toolkit.GerSpec`."""

import triton
import triton.language as tl

from geru_triton._grid import unravel, wait_for_previous_kernel
from geru_triton._memory import fetch, store, tensor_spec
from geru_triton._primitives import evaluate, formula


@triton.jit
def update(operands: tl.tuple, strides: tl.tuple, tile: tl.tuple, SPEC: tl.constexpr, WIDE: tl.constexpr) -> None:
    """Load, compute, store. `SPEC.program.main` is `beta*a + alpha*x*y`, and then any epilogue."""
    result = evaluate(formula(SPEC, "main"), fetch(operands, strides, tile, SPEC, WIDE), (), (), SPEC)
    store(operands[SPEC.out], strides[SPEC.out], tile, result, tensor_spec(SPEC, SPEC.out), SPEC, WIDE)


@triton.jit
def head_of(pointer: tl.tensor, length: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """How many of `length` elements lie before the first 16-byte boundary."""
    return tl.minimum((-pointer.to(tl.int64) & 15).to(tl.int32) // tensor_spec(SPEC, 0).itemsize, length)


@triton.jit
def head_and_tail(head: tl.tensor, body: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The positions before and after an aligned body. Some are past the end, so the caller must mask them."""
    element = tl.arange(0, 2 * SPEC.tile.vector)
    return tl.where(element < head, element, element + body)


@triton.jit
def ger_tiled(operands: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr) -> None:
    """One program updates one tile. It reads each `x` and `y` once, and broadcasts them."""
    columns, rows = bounds
    block = unravel(tl.program_id(0), divisors)
    phase, row_tile, batch = block[1], block[2], block[4:]
    column_tile = block[3] * divisors[0][0] + block[0]
    i = phase + (row_tile * SPEC.tile.m + tl.arange(0, SPEC.tile.m)[:, None]) * divisors[1][0]
    # `SPEC.rotated` is ignored: Triton makes wide accesses only where it sees that the columns are consecutive.
    j = column_tile * SPEC.tile.n + tl.arange(0, SPEC.tile.n)[None, :]

    wait_for_previous_kernel(SPEC)
    head, body = 0, columns
    if SPEC.unaligned:
        first = operands[0] + phase * strides[0][1]
        for axis in tl.static_range(len(batch)):
            first += batch[axis] * strides[0][axis + 2]
        head = head_of(first, columns, SPEC)
    if SPEC.tile.vectorized:  # written as a multiple, this also tells Triton that the mask is constant within a vector
        body = (columns - head) // SPEC.tile.vector * SPEC.tile.vector
    update(operands, strides, ((head + j, i) + batch, j < body, i < rows, ()), SPEC, True)
    if SPEC.unaligned:
        if column_tile == 0:
            edge = head_and_tail(head, body, SPEC)[None, :]
            update(operands, strides, ((edge, i) + batch, edge < columns, i < rows, ()), SPEC, False)


@triton.jit
def ger_flat(operands: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr) -> None:
    """One program updates the next vectors in memory, and gathers the `x` and `y` of each."""
    VECTORS: tl.constexpr = SPEC.tile.threads_n * SPEC.tile.rows_per_thread
    count = bounds[0]
    first = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]) * SPEC.tile.vector
    element = tl.arange(0, SPEC.tile.vector)[None, :]
    wait_for_previous_kernel(SPEC)
    if SPEC.unaligned:  # a vector may straddle rows, so each element needs coordinates of its own
        head = head_of(operands[0], count, SPEC)
        body = (count - head) // SPEC.tile.vector * SPEC.tile.vector
        numbers = head + first + element
        update(operands, strides, (unravel(numbers, divisors), element >= 0, first < body, (numbers,)), SPEC, True)
        if tl.program_id(0) == 0:
            edge = head_and_tail(head, body, SPEC)[:, None]
            update(operands, strides, (unravel(edge, divisors), edge < count, edge < count, ()), SPEC, False)
    else:
        at = unravel(first, divisors)
        tile = (at[0] + element,) + at[1:], element >= 0, first < count, (first + element,)
        update(operands, strides, tile, SPEC, True)
