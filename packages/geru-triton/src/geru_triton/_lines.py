"""The "lines" kernel. A program owns some lines of the matrix: it can sum along them, use the sums, and sum again."""

import triton
import triton.language as tl

from geru_triton._kernels import wait_for_previous_kernel, wide_coordinates
from geru_triton._memory import fetch, operand, prefetch, store
from geru_triton._primitives import evaluate, formula
from geru_triton._sums import accumulate, combine_lines, identities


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
    known: tl.tuple,
    totals: tl.tuple,
    V: tl.constexpr,
    PASS: tl.constexpr,
) -> tl.tuple:
    """Evaluate one tile, store it if this pass does, and add its terms to the totals."""
    at, elements, turns, run = patch
    is_stored, norms, probed = known
    results = evaluate(formula(V, PASS), inputs, norms, probed, V)
    if PASS == "main" and V.out is not None:
        written = patch if V.store is None else (at, elements & is_stored, turns, run)
        store(arguments[V.out], strides[V.out], written, results, operand(V, V.out), V, True)
    return accumulate(totals, results, patch[1 + V.reduced] if PASS == "norms" else elements & turns, V, PASS)


@triton.jit
def _sweep(
    arguments: tl.tuple,
    strides: tl.tuple,
    block: tl.tuple,
    sizes: tl.tuple,
    chunks: tl.tensor,
    held: tl.tuple,
    known: tl.tuple,
    V: tl.constexpr,
    PASS: tl.constexpr,
) -> tl.tuple:
    """One pass along the block's lines, which returns their totals.

    `known` has whether the entry is stored, and the totals of the passes "norms" and "probe" if those came before.
    """
    totals = identities(V, PASS)
    if V.looped:
        chunk = block[1] * chunks
        while chunk < (block[1] + 1) * chunks:
            patch = _tile_of_lines(block, chunk, sizes, V)
            totals = _visit(
                arguments, strides, patch, fetch(arguments, strides, patch, V, True), known, totals, V, PASS
            )
            chunk += 1
    else:
        totals = _visit(arguments, strides, held[0], held[1], known, totals, V, PASS)
    return combine_lines(totals, V, PASS)


@triton.jit
def _slot(
    INDEX: tl.constexpr, block: tl.tuple, arguments: tl.tuple, bounds: tl.tuple, strides: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    """The state in the slot of the pool that this operand names, and whether there is such a slot."""
    pool, pool_stride = bounds[3:]
    picked = tl.load(arguments[INDEX] + block[V.rank - 1] * strides[INDEX][V.rank - 1]).to(tl.int64)
    PARTS: tl.constexpr = 2 if operand(V, 0).dtype == "complex128" else 1  # its pointers count float64 values
    return arguments[0] + picked * pool_stride * PARTS, (picked >= 0) & (picked < pool)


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
    at, elements, turns, _ = _tile_of_lines(block, tl.full((), 0, tl.int64), sizes, V, V.vector)
    prefetch(picked[0], strides[0], at, exists & elements & turns)


@triton.jit
def lines(arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> None:
    given, block, chunks = arguments, wide_coordinates(tl.program_id(0), divisors), bounds[2]
    wait_for_previous_kernel(V)
    sizes, arguments, is_used, is_stored = _pick(block, given, bounds, strides, V)

    # A short line is loaded once and stays in registers for every pass.
    patch = _tile_of_lines(block, tl.full((), 0, tl.int64), sizes, V)
    held = () if V.looped else (patch, fetch(arguments, strides, patch, V, True))
    if V.ahead:
        _look_ahead(given, bounds, divisors, strides, V)
    norms, probed = (), ()
    if len(V.program.norms.results):
        norms = _sweep(arguments, strides, block, sizes, chunks, held, (is_stored, norms, probed), V, "norms")
    if len(V.program.probe.results):
        probed = _sweep(arguments, strides, block, sizes, chunks, held, (is_stored, norms, probed), V, "probe")
    totals = _sweep(arguments, strides, block, sizes, chunks, held, (is_stored, norms, probed), V, "main")

    inputs = fetch(arguments, strides, patch, V, True, FINISHING=True) if V.looped else held[1]
    results = evaluate(formula(V, "finish"), inputs, (), totals, V)
    if V.index is not None and len(V.finish_inputs):
        results = [tl.where(is_used, result, 0) for result in results]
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
