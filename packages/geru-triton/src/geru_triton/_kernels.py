"""The three kernels. `geru.toolkit.Variant` describes their walks, and `Geometry` their arguments."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from geru_triton._memory import fetch, operand, prefetch, store
from geru_triton._primitives import evaluate, formula
from geru_triton._sums import accumulate, combine_lines, identities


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
def wait_for_previous_kernel(V: tl.constexpr) -> None:
    """Wait for the previous kernel, before any access to memory, and let the next one start up meanwhile."""
    if V.overlaps:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def update(arguments: tl.tuple, strides: tl.tuple, patch: tl.tuple, V: tl.constexpr, WIDE: tl.constexpr) -> None:
    """Load, compute, store. `V.program.main` is `beta*a + alpha*x*y`, and then any epilogue."""
    result = evaluate(formula(V, "main"), fetch(arguments, strides, patch, V, WIDE), (), V)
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


@triton.jit
def _tile_of_lines(
    block: tl.tuple, chunk: tl.tensor, sizes: tl.tuple, V: tl.constexpr, EVERY: tl.constexpr = 1
) -> tl.tuple:
    HEIGHT: tl.constexpr = V.down * V.unroll
    WIDTH: tl.constexpr = V.across * V.vector
    j = (block[0] if V.reduced else chunk) * WIDTH + tl.arange(0, WIDTH // EVERY)[None, :] * EVERY
    i = (chunk if V.reduced else block[0]) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    if V.even:
        elements = tl.full((1, 1), True, tl.int1) if V.index is None else tl.broadcast_to(sizes[V.reduced], (1, 1)) > 0
        turns = elements
    else:
        elements, turns = j < (sizes[0] // V.vector * V.vector if V.packed else sizes[0]), i < sizes[1]
    return (j, i) + block[2:], elements, turns, ()


@triton.jit
def _visit(
    arguments: tl.tuple,
    strides: tl.tuple,
    patch: tl.tuple,
    inputs: tl.tuple,
    probed: tl.tuple,
    totals: tl.tuple,
    V: tl.constexpr,
    PROBING: tl.constexpr,
) -> tl.tuple:
    """Evaluate one tile, store it unless probing, and add its terms to the totals."""
    results = evaluate(formula(V, "probe") if PROBING else formula(V, "main"), inputs, probed, V)
    if not PROBING and V.out is not None:
        store(arguments[V.out], strides[V.out], patch, results, operand(V, V.out), V, True)
    return accumulate(totals, results, patch[1] & patch[2], V, PROBING)


@triton.jit
def _sweep(
    arguments: tl.tuple,
    strides: tl.tuple,
    block: tl.tuple,
    sizes: tl.tuple,
    chunks: tl.tensor,
    held: tl.tuple,
    probed: tl.tuple,
    V: tl.constexpr,
    PROBING: tl.constexpr,
) -> tl.tuple:
    """One pass along the block's lines. Returns their totals."""
    totals = identities(V, PROBING)
    if V.looped:
        chunk = block[1] * chunks
        while chunk < (block[1] + 1) * chunks:
            patch = _tile_of_lines(block, chunk, sizes, V)
            totals = _visit(
                arguments, strides, patch, fetch(arguments, strides, patch, V, True), probed, totals, V, PROBING
            )
            chunk += 1
    else:
        totals = _visit(arguments, strides, held[0], held[1], probed, totals, V, PROBING)
    return combine_lines(totals, V, PROBING)


@triton.jit
def _wide_coordinates(number: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    block, narrow = (), unravel(number, divisors)
    for axis in tl.static_range(len(narrow)):  # offsets need 64 bits here
        block += (narrow[axis].to(tl.int64),)
    return block


@triton.jit
def _pick(block: tl.tuple, arguments: tl.tuple, bounds: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """The size of this program's matrix, and the arguments with the state moved to the slot that the index names."""
    columns, rows, _, pool, pool_stride = bounds
    if V.index is not None:
        picked = tl.load(arguments[V.index] + block[V.rank - 1] * strides[V.index][V.rank - 1]).to(tl.int64)
        # The lines of a padding entry are empty: it touches no state, and its sums are zero.
        used = (picked >= 0) & (picked < pool)
        columns, rows = (columns, rows * used) if V.reduced else (columns * used, rows)
        PARTS: tl.constexpr = 2 if operand(V, 0).dtype == "complex128" else 1  # its pointers count float64 values
        state = arguments[0] + picked * pool_stride * PARTS
        arguments = (state,) + arguments[1 : V.out] + (state,) + arguments[V.out + 1 :]
    return (columns, rows), arguments


@triton.jit
def _look_ahead(arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> None:
    """Ask L2 for what a later program will load. One element stands for each vector."""
    exists = tl.num_programs(0) - tl.program_id(0) > V.ahead
    block = _wide_coordinates(tl.program_id(0) + tl.where(exists, V.ahead, 0), divisors)
    sizes, picked = _pick(block, arguments, bounds, strides, V)
    at, elements, turns, _ = _tile_of_lines(block, tl.full((), 0, tl.int64), sizes, V, V.vector)
    prefetch(picked[0], strides[0], at, exists & elements & turns)


@triton.jit
def lines(arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> None:
    """One program owns some lines: it can sum along them, use the sums, and sum again."""
    given, block, chunks = arguments, _wide_coordinates(tl.program_id(0), divisors), bounds[2]
    wait_for_previous_kernel(V)
    sizes, arguments = _pick(block, given, bounds, strides, V)

    # A short line is loaded once and stays in registers for both passes.
    patch = _tile_of_lines(block, tl.full((), 0, tl.int64), sizes, V)
    held = () if V.looped else (patch, fetch(arguments, strides, patch, V, True))
    if V.ahead:
        _look_ahead(given, bounds, divisors, strides, V)
    probed = ()
    if len(V.program.probe.results):
        probed = _sweep(arguments, strides, block, sizes, chunks, held, probed, V, True)
    totals = _sweep(arguments, strides, block, sizes, chunks, held, probed, V, False)

    numbers = ()
    for k in tl.static_range(len(arguments)):
        numbers += ((arguments[k],),)
    results = evaluate(formula(V, "finish"), numbers, totals, V)
    at, segment, always = patch[0], block[1], tl.full((1, 1), True, tl.int1)
    if V.reduced:
        ends = (at[0], segment) + at[2:], at[0] < sizes[0], always, ()
    else:
        ends = (segment, at[1]) + at[2:], always, at[1] < sizes[1], ()
    for k in tl.static_range(len(V.line_outputs)):
        store(
            arguments[V.line_outputs[k]],
            strides[V.line_outputs[k]],
            ends,
            results[k:],
            operand(V, V.line_outputs[k]),
            V,
            False,
        )
