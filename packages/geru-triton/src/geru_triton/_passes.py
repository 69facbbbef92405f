"""The passes along a program's lines, which sum along them, use the sums, and sum again."""

import triton
import triton.language as tl

from geru_triton._memory import fetch, operand, store
from geru_triton._primitives import evaluate, formula
from geru_triton._sums import accumulate, combine_lines, identities


@triton.jit
def lines_of_a_stack(V: tl.constexpr) -> tl.tensor:
    """The numbers of a stack's lines. Its tiles lie side by side, and make one larger tile with as many more lines."""
    if V.reduced:
        numbers = tl.arange(0, V.stack * V.across * V.vector)[None, :]
    else:
        numbers = tl.arange(0, V.stack * V.down * V.unroll)[:, None]
    return numbers


@triton.jit
def tile_of_lines(
    block: tl.tuple, chunk: tl.tensor, sizes: tl.tuple, V: tl.constexpr, EVERY: tl.constexpr = 1
) -> tl.tuple:
    HEIGHT: tl.constexpr = V.down * V.unroll
    WIDTH: tl.constexpr = V.across * V.vector
    j, i = tl.arange(0, WIDTH // EVERY)[None, :] * EVERY, tl.arange(0, HEIGHT)[:, None]
    if V.stack > 1:
        j, i = (lines_of_a_stack(V) % WIDTH, i) if V.reduced else (j, lines_of_a_stack(V) % HEIGHT)
    j = (block[0] if V.reduced else chunk) * WIDTH + j
    i = (chunk if V.reduced else block[0]) * HEIGHT + i
    if V.even:
        elements = tl.full((1, 1), True, tl.int1) if V.index is None else tl.broadcast_to(sizes[V.reduced], (1, 1)) > 0
        turns = elements
    else:
        elements, turns = j < (sizes[0] // V.vector * V.vector if V.packed else sizes[0]), i < sizes[1]
    return (j, i) + block[2:], elements, turns, ()


@triton.jit
def first_tile(block: tl.tuple, sizes: tl.tuple, V: tl.constexpr) -> tl.tuple:
    return tile_of_lines(block, tl.full((), 0, tl.int64), sizes, V)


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
    """Evaluate one tile, store it if this pass does, and add its terms to the totals. Returns those and the results."""
    at, elements, turns, run = patch
    is_stored, norms, probed = known
    results = evaluate(formula(V, PASS), inputs, norms, probed, V)
    if PASS == "main" and V.out is not None:
        written = patch if V.store is None else (at, elements & is_stored, turns, run)
        store(arguments[V.out], strides[V.out], written, results, operand(V, V.out), V, True)
    inside = patch[1 + V.reduced] if PASS == "norms" else elements & turns
    return accumulate(totals, results, inside, V, PASS), results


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
    """One pass along the block's lines, which returns their totals, and the results if there is just one tile.

    `known` has whether the entry is stored, and the totals of the passes "norms" and "probe" if those came before.
    """
    totals, results = identities(V, PASS), ()
    if V.looped:
        chunk = block[1] * chunks
        while chunk < (block[1] + 1) * chunks:
            if not V.packed:  # warps that drift apart would write their parts of a cache line at different times
                tl.debug_barrier()
            patch = tile_of_lines(block, chunk, sizes, V)
            inputs = fetch(arguments, strides, patch, V, True)
            totals = _visit(arguments, strides, patch, inputs, known, totals, V, PASS)[0]
            chunk += 1
    else:
        totals, results = _visit(arguments, strides, held[0], held[1], known, totals, V, PASS)
    return combine_lines(totals, V, PASS), results


@triton.jit
def write_lines(
    arguments: tl.tuple, strides: tl.tuple, block: tl.tuple, sizes: tl.tuple, results: tl.tuple, V: tl.constexpr
) -> None:
    """Store a value for each line to each of the line outputs."""
    at, segment, always = first_tile(block, sizes, V)[0], block[1], tl.full((1, 1), True, tl.int1)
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


@triton.jit
def all_passes(
    arguments: tl.tuple,
    strides: tl.tuple,
    block: tl.tuple,
    sizes: tl.tuple,
    chunks: tl.tensor,
    held: tl.tuple,
    is_used: tl.tensor,
    is_stored: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """Unless the variant is looped, `held` is the one patch and its inputs, and this returns the results of "main"."""
    norms, probed = (), ()
    if len(V.program.norms.results):
        norms = _sweep(arguments, strides, block, sizes, chunks, held, (is_stored, norms, probed), V, "norms")[0]
    if len(V.program.probe.results):
        probed = _sweep(arguments, strides, block, sizes, chunks, held, (is_stored, norms, probed), V, "probe")[0]
    totals, main = _sweep(arguments, strides, block, sizes, chunks, held, (is_stored, norms, probed), V, "main")

    inputs = fetch(arguments, strides, first_tile(block, sizes, V), V, True, "finish_inputs") if V.looped else held[1]
    results = evaluate(formula(V, "finish"), inputs, (), totals, V)
    if V.index is not None and len(V.finish_inputs):
        results = [tl.where(is_used, result, 0) for result in results]
    write_lines(arguments, strides, block, sizes, results, V)
    return main
