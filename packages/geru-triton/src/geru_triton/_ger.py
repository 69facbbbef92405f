"""The `ger` family: `out = epilogue(beta * a + alpha * x yᵀ)`, in which no element needs another.

`ger_tiled` gives each program a rectangle of the matrix. `ger_flat` gives it a run of memory, which suits narrow and
tiny matrices.

`SPEC` is a `_spec.Spec` of a `geru.toolkit.GerSpec`. docs/tutorials/triton-shipped.md explains this file.
"""

import triton
import triton.language as tl

from geru_triton._formulas import evaluate
from geru_triton._tiles import ROWS, A, Tile, load_inputs, store, unravel, wait_for_previous_kernel


@triton.jit
def update(operands: tl.tuple, strides: tl.tuple, tile: Tile, SPEC: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    inputs = load_inputs(operands, strides, tile, SPEC, ALIGNED)  # a[i, j], x[i], y[j], alpha, beta, ...
    new = evaluate("main", inputs, (), (), SPEC)  # epilogue(beta * a + alpha * x * y)
    store(operands[SPEC.out], strides, tile, new, SPEC.out, SPEC, ALIGNED)


@triton.jit
def ger_tiled(
    operands: tl.tuple, m: tl.tensor, n: tl.tensor, divisors: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr
) -> None:
    """One program updates one tile of an m × n matrix. It reads each `x` and `y` once, and broadcasts them."""
    # A panel is a group of column tiles that programs go down together. A tile's rows are `period` apart, starting
    # from `phase`, so that all are equally misaligned. For aligned rows the period is 1.
    place = unravel(tl.program_id(0), divisors, tl.int32)
    tile_in_panel, phase, row_tile, panel = place[:4]
    batch = place[4:]
    tiles_per_panel, _, _ = divisors[0]
    period, _, _ = divisors[1]
    column_tile = panel * tiles_per_panel + tile_in_panel
    i = phase + (row_tile * SPEC.tile_m + tl.arange(0, SPEC.tile_m)[:, None]) * period  # (tile_m, 1)
    # `SPEC.rotated` is ignored: Triton makes wide accesses only where it sees that the columns are consecutive.
    j = column_tile * SPEC.tile_n + tl.arange(0, SPEC.tile_n)[None, :]  # (1, tile_n)
    wait_for_previous_kernel(SPEC)

    # A row is a head before its first 16-byte boundary, a body of whole vectors, and a tail.
    head = 0
    if SPEC.unaligned:
        first_row = operands[A] + phase * strides[A][ROWS]
        for axis in tl.static_range(len(batch)):
            first_row += batch[axis] * strides[A][2 + axis]
        head = _head(first_row, n, SPEC)
    # Written as a multiple, this also tells Triton that the mask is constant within a vector.
    body = (n - head) // SPEC.vector_n * SPEC.vector_n
    update(operands, strides, Tile(i, head + j, batch, i < m, j < body), SPEC, ALIGNED=True)

    if SPEC.unaligned:
        if column_tile == 0:
            edge = _head_and_tail(head, body, SPEC)[None, :]
            update(operands, strides, Tile(i, edge, batch, i < m, edge < n), SPEC, ALIGNED=False)


@triton.jit
def ger_flat(operands: tl.tuple, count: tl.tensor, divisors: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr) -> None:
    """One program updates the next vectors in memory, of `count` elements in all, and gathers the `x` and `y` of each.

    Each row of its tile is one vector, whatever row and matrix that falls in.
    """
    VECTORS: tl.constexpr = SPEC.tile.threads_n * SPEC.tile.rows_per_thread
    first = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]) * SPEC.tile.vector  # (VECTORS, 1)
    element = tl.arange(0, SPEC.tile.vector)[None, :]  # (1, vector)
    always = element >= 0
    wait_for_previous_kernel(SPEC)

    if not SPEC.unaligned:  # a vector lies within one row, so its first element gives the coordinates of all
        i, j, batch = _coordinates(first, divisors)
        tile = Tile(i, j + element, batch, first < count, always, first + element)
        update(operands, strides, tile, SPEC, ALIGNED=True)
    else:  # the whole matrix has one head and one tail, and a vector may straddle rows
        head = _head(operands[A], count, SPEC)
        body = (count - head) // SPEC.tile.vector * SPEC.tile.vector
        number = head + first + element
        i, j, batch = _coordinates(number, divisors)
        update(operands, strides, Tile(i, j, batch, first < body, always, number), SPEC, ALIGNED=True)

        if tl.program_id(0) == 0:
            edge = _head_and_tail(head, body, SPEC)[:, None]
            edge_i, edge_j, edge_batch = _coordinates(edge, divisors)
            edges = Tile(edge_i, edge_j, edge_batch, edge < count, edge < count, edge)
            update(operands, strides, edges, SPEC, ALIGNED=False)


@triton.jit
def _coordinates(number: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    """The row, the column and the batch coordinates of the element with that number."""
    place = unravel(number, divisors, tl.int32)
    j, i = place[:2]
    return i, j, place[2:]


@triton.jit
def _head(pointer: tl.tensor, length: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """How many of `length` elements lie before the first 16-byte boundary."""
    return tl.minimum((-pointer.to(tl.int64) & 15).to(tl.int32) // SPEC.operands[A].itemsize, length)


@triton.jit
def _head_and_tail(head: tl.tensor, body: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The positions before and after an aligned body. Some are past the end, so the caller must mask them."""
    element = tl.arange(0, 2 * SPEC.tile.vector)
    return tl.where(element < head, element, element + body)
