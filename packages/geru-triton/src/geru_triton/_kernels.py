"""The two kernels. `geru.layout.Variant` describes their walks, and `Geometry` their arguments.

`operands` holds a, x, y, alpha, beta and out, and `strides` their strides in the same order. Offsets are
int32: core cuts larger updates into pieces.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from geru_triton._elements import combine, load, needs_a, scalar, store

Tuple: TypeAlias = tuple[tl.tensor, ...]
A, X, Y, ALPHA, BETA, OUT = (tl.constexpr(k) for k in range(6))


@triton.jit
def unravel(index: tl.tensor, divisors: Tuple) -> Tuple:
    """Coordinates, finest first. A multiply and a shift stand for each division, which would take twenty."""
    coordinates = ()
    for k in tl.static_range(len(divisors) - 1):
        size, multiplier, shift = divisors[k]
        quotient = ((index.to(tl.int64) * multiplier) >> shift).to(tl.int32)
        coordinates += (index - quotient * size,)
        index = quotient
    return coordinates + (index,)  # noqa: RUF005 (Triton cannot compile a starred tuple)


@triton.jit
def offset(coordinates: Tuple, strides: Tuple) -> tl.tensor:
    total = coordinates[0] * strides[0]
    for k in tl.static_range(1, len(coordinates)):
        total += coordinates[k] * strides[k]
    return total


@triton.jit
def head_of(pointer: tl.tensor, length: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """How many of `length` elements lie before the first 16-byte boundary."""
    return tl.minimum((-pointer.to(tl.int64) & 15).to(tl.int32) // V.a.itemsize, length)


@triton.jit
def rim(head: tl.tensor, body: tl.tensor, length: tl.tensor, V: tl.constexpr) -> Tuple:
    """The places before and after an aligned body, as one row, and which of them exist."""
    lane = tl.arange(0, 2 * V.vector)[None, :]
    place = tl.where(lane < head, lane, lane + body)
    return place, place < length


@triton.jit
def update_tile(
    operands: Tuple,
    strides: Tuple,
    batch: Tuple,
    i: tl.tensor,  # a column of row numbers
    j: tl.tensor,  # a row of column numbers
    i_inside: tl.tensor,
    j_inside: tl.tensor,
    V: tl.constexpr,
    WIDE: tl.constexpr,  # whether j consists of aligned vectors
) -> None:
    a, x, y, alpha, beta, out = operands
    inside = i_inside & j_inside
    origin = tl.zeros((1, 1), tl.int32)
    # Triton must see that neighbouring columns are neighbours in memory, so a stride of 1 is left out.
    at_a = offset((origin, i) + batch, strides[A]) + (j if WIDE else j * strides[A][0])  # noqa: RUF005
    at_out = offset((origin, i) + batch, strides[OUT]) + (j if WIDE else j * strides[OUT][0])  # noqa: RUF005
    at_x = offset((origin, i) + batch, strides[X])  # noqa: RUF005
    corner = (origin, origin) + batch  # noqa: RUF005
    at_y = offset(corner, strides[Y]) + (j if V.y_alignment else j * strides[Y][0])

    result = combine(
        load(a, at_a, inside & needs_a(beta, V), V.a, V, 16 * WIDE),
        load(x, at_x, i_inside, V.x, V, 0),
        load(y, at_y, j_inside, V.y, V, V.y_alignment),
        scalar(alpha, offset(corner, strides[ALPHA]), origin == 0, V.alpha, V),
        scalar(beta, offset(corner, strides[BETA]), origin == 0, V.beta, V),
        V,
    )
    store(out, at_out, result, inside, V.out, 16 * WIDE)


@triton.jit
def tiles(operands: Tuple, bounds: Tuple, divisors: Tuple, strides: Tuple, V: tl.constexpr) -> None:
    """One program updates one tile. It reads each `x` and `y` once, and broadcasts them."""
    HEIGHT: tl.constexpr = V.down * V.unroll
    WIDTH: tl.constexpr = V.across * V.vector
    columns, rows = bounds
    block = unravel(tl.program_id(0), divisors)
    phase, row_tile, batch = block[1], block[2], block[4:]
    column_tile = block[3] * divisors[0][0] + block[0]

    i = phase + (row_tile * HEIGHT + tl.arange(0, HEIGHT)[:, None]) * divisors[1][0]
    j = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    head = 0
    if V.ragged:
        head = head_of(operands[A] + offset((0, phase) + batch, strides[A]), columns, V)  # noqa: RUF005
    # Written as a multiple, this also tells Triton that the mask is constant within a vector.
    body = (columns - head) // V.vector * V.vector
    update_tile(operands, strides, batch, i, head + j, i < rows, j < body, V, V.vector > 1)
    if V.ragged:  # noqa: SIM102 (this condition is static, and the next is not)
        if column_tile == 0:
            edge, exists = rim(head, body, columns, V)
            update_tile(operands, strides, batch, i, edge, i < rows, exists, V, False)


@triton.jit
def update_run(
    operands: Tuple,
    divisors: Tuple,
    strides: Tuple,
    first: tl.tensor,  # a column: the number of each vector's first element
    inside: tl.tensor,
    V: tl.constexpr,
    LENGTH: tl.constexpr,  # of a vector
) -> None:
    a, x, y, alpha, beta, out = operands
    lane = tl.arange(0, LENGTH)[None, :]
    if V.ragged:  # a vector may straddle rows, so each element needs coordinates of its own
        where = unravel(first + lane, divisors)
        at_a, at_out, at_y = first + lane, first + lane, offset(where, strides[Y])
    else:
        where = unravel(first, divisors)
        at_a, at_out = offset(where, strides[A]) + lane, offset(where, strides[OUT]) + lane
        at_y = offset(where, strides[Y]) + (lane if V.y_alignment else lane * strides[Y][0])

    result = combine(
        load(a, at_a, inside & needs_a(beta, V), V.a, V, LENGTH * V.a.itemsize),
        load(x, offset(where, strides[X]), inside, V.x, V, 0),
        load(y, at_y, inside, V.y, V, V.y_alignment),
        scalar(alpha, offset(where, strides[ALPHA]), inside, V.alpha, V),
        scalar(beta, offset(where, strides[BETA]), inside, V.beta, V),
        V,
    )
    store(out, at_out, result, inside, V.out, LENGTH * V.a.itemsize)


@triton.jit
def flat(operands: Tuple, bounds: Tuple, divisors: Tuple, strides: Tuple, V: tl.constexpr) -> None:
    """One program updates the next run of vectors in memory, and gathers the `x` and `y` of each."""
    VECTORS: tl.constexpr = V.across * V.unroll
    count = bounds[0]
    first = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]) * V.vector
    head = 0
    if V.ragged:
        head = head_of(operands[A], count, V)
    body = (count - head) // V.vector * V.vector
    update_run(operands, divisors, strides, head + first, first < body, V, V.vector)
    if V.ragged:  # noqa: SIM102 (this condition is static, and the next is not)
        if tl.program_id(0) == 0:
            edge, exists = rim(head, body, count, V)
            update_run(operands, divisors, strides, tl.trans(edge), tl.trans(exists), V, 1)
