"""The passes of the `recurrent` family along a program's rows: sum along them, use the sums, and sum again.

Rows are the caller's, and run along `SPEC.reduced_axis`. `block` is the program's coordinates, which are `(tile on the
axis that is not summed, split, *batch)`, and `sizes` is the kernel's `(columns, rows)`.
"""

import triton
import triton.language as tl

from geru_triton._memory import fetch, store, tensor_spec
from geru_triton._primitives import as_constexpr, evaluate, formula
from geru_triton._sums import accumulate, identities, reduce_rows


@triton.jit
def rows_of_all_groups(SPEC: tl.constexpr) -> tl.tensor:
    """The numbers of a program's rows. The tiles of its groups lie side by side, and make one larger tile."""
    if SPEC.reduced_axis:
        numbers = tl.arange(0, SPEC.groups_per_block * SPEC.tile.n)[None, :]
    else:
        numbers = tl.arange(0, SPEC.groups_per_block * SPEC.tile.m)[:, None]
    return numbers


@triton.jit
def tile_at(
    block: tl.tuple, iteration: tl.tensor, sizes: tl.tuple, SPEC: tl.constexpr, EVERY: tl.constexpr = 1
) -> tl.tuple:
    """The tile of that iteration of the loop along the rows. It has one column in `EVERY`."""
    HEIGHT: tl.constexpr = SPEC.tile.m
    WIDTH: tl.constexpr = SPEC.tile.n
    j, i = tl.arange(0, WIDTH // EVERY)[None, :] * EVERY, tl.arange(0, HEIGHT)[:, None]
    if SPEC.groups_per_block > 1:
        j, i = (rows_of_all_groups(SPEC) % WIDTH, i) if SPEC.reduced_axis else (j, rows_of_all_groups(SPEC) % HEIGHT)
    j = (block[0] if SPEC.reduced_axis else iteration) * WIDTH + j
    i = (iteration if SPEC.reduced_axis else block[0]) * HEIGHT + i
    if not SPEC.even:
        columns = sizes[0] // SPEC.tile.vector * SPEC.tile.vector if SPEC.tile.vectorized else sizes[0]
        has_column, has_row = j < columns, i < sizes[1]
    elif SPEC.index is None:
        has_column = tl.full((1, 1), True, tl.int1)
        has_row = has_column
    else:  # only a padding entry, whose rows are empty, needs a mask
        has_column = tl.broadcast_to(sizes[SPEC.reduced_axis], (1, 1)) > 0
        has_row = has_column
    return (j, i) + block[2:], has_column, has_row, ()


@triton.jit
def first_tile(block: tl.tuple, sizes: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    return tile_at(block, tl.full((), 0, tl.int64), sizes, SPEC)


@triton.jit
def _visit(
    operands: tl.tuple,
    strides: tl.tuple,
    tile: tl.tuple,
    inputs: tl.tuple,
    known: tl.tuple,
    totals: tl.tuple,
    SPEC: tl.constexpr,
    PASS: tl.constexpr,
) -> tl.tuple:
    """Evaluate one tile, store it if this pass does, and add its terms to the totals. Returns those and the results."""
    at, has_column, has_row, numbers = tile
    is_stored, norms, probed = known
    results = evaluate(formula(SPEC, PASS), inputs, norms, probed, SPEC)
    if PASS == "main" and SPEC.out is not None:
        written = tile if SPEC.store is None else (at, has_column & is_stored, has_row, numbers)
        store(operands[SPEC.out], strides[SPEC.out], written, results, tensor_spec(SPEC, SPEC.out), SPEC, True)
    inside = tile[1 + SPEC.reduced_axis] if PASS == "norms" else has_column & has_row
    return accumulate(totals, results, inside, SPEC, PASS), results


@triton.jit
def _one_pass(
    operands: tl.tuple,
    strides: tl.tuple,
    block: tl.tuple,
    sizes: tl.tuple,
    iterations: tl.tensor,
    held: tl.tuple,
    known: tl.tuple,
    SPEC: tl.constexpr,
    PASS: tl.constexpr,
) -> tl.tuple:
    """One pass along the program's rows, which returns their totals, and the results if there is just one tile.

    `known` has whether the entry is stored, and the totals of the passes "norms" and "probe" if those came before.
    """
    totals, results = identities(SPEC, PASS), ()
    if SPEC.looped:
        iteration = block[1] * iterations
        while iteration < (block[1] + 1) * iterations:
            if not SPEC.tile.vectorized:
                # Warps that drift apart would write their parts of a cache line at different times.
                tl.debug_barrier()
            tile = tile_at(block, iteration, sizes, SPEC)
            inputs = fetch(operands, strides, tile, SPEC, True)
            totals = _visit(operands, strides, tile, inputs, known, totals, SPEC, PASS)[0]
            iteration += 1
    else:
        totals, results = _visit(operands, strides, held[0], held[1], known, totals, SPEC, PASS)
    return reduce_rows(totals, SPEC, PASS), results


@triton.jit
def write_row_outputs(
    operands: tl.tuple, strides: tl.tuple, block: tl.tuple, sizes: tl.tuple, results: tl.tuple, SPEC: tl.constexpr
) -> None:
    """Store a value for each row to each of the row outputs."""
    at, split, always = first_tile(block, sizes, SPEC)[0], block[1], tl.full((1, 1), True, tl.int1)
    if SPEC.reduced_axis:
        tile = (at[0], split) + at[2:], at[0] < sizes[0], always, ()
    else:
        tile = (split, at[1]) + at[2:], always, at[1] < sizes[1], ()
    for k in tl.static_range(len(SPEC.row_outputs)):
        store(
            operands[SPEC.row_outputs[k]],
            strides[SPEC.row_outputs[k]],
            tile,
            results[k:],
            tensor_spec(SPEC, SPEC.row_outputs[k]),
            SPEC,
            False,
        )


@triton.jit
def all_passes(
    operands: tl.tuple,
    strides: tl.tuple,
    block: tl.tuple,
    sizes: tl.tuple,
    iterations: tl.tensor,
    held: tl.tuple,
    is_used: tl.tensor,
    is_stored: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Unless the kernel is looped, `held` is the one tile and its inputs, and this returns the results of "main"."""
    norms, probed = (), ()
    if len(SPEC.program.norms.results):
        norms = _one_pass(operands, strides, block, sizes, iterations, held, (is_stored, (), ()), SPEC, "norms")[0]
    if len(SPEC.program.probe.results):
        probed = _one_pass(operands, strides, block, sizes, iterations, held, (is_stored, norms, ()), SPEC, "probe")[0]
    known = is_stored, norms, probed
    totals, main = _one_pass(operands, strides, block, sizes, iterations, held, known, SPEC, "main")

    if SPEC.looped:
        inputs = fetch(operands, strides, first_tile(block, sizes, SPEC), SPEC, True, as_constexpr(SPEC.finish_inputs))
    else:
        inputs = held[1]
    results = evaluate(formula(SPEC, "finish"), inputs, (), totals, SPEC)
    if SPEC.index is not None and len(SPEC.finish_inputs):
        results = [tl.where(is_used, result, 0) for result in results]
    write_row_outputs(operands, strides, block, sizes, results, SPEC)
    return main
