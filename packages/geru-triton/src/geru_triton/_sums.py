"""The row reductions of the `recurrent` family. Rows are the caller's, and run along `SPEC.reduced_axis`.

Each pass has a tuple of totals, and is named for its formula in the program. A norm is the same for every row of a
matrix, so the pass "norms" works on just one row, unless the program has several groups and so several matrices.
"""

import triton
import triton.language as tl

from geru_triton._primitives import primitive


@triton.constexpr_function
def _count(SPEC: tl.constexpr, PASS: tl.constexpr) -> tl.constexpr:
    return len(SPEC.program.reductions) if PASS == "main" else len(getattr(SPEC.program, PASS).results) // 2


@triton.constexpr_function
def _op(SPEC: tl.constexpr, PASS: tl.constexpr, k: tl.constexpr) -> tl.constexpr:
    return SPEC.program.reductions[k] if PASS == "main" else "sum"


@triton.constexpr_function
def _identity(SPEC: tl.constexpr, OP: tl.constexpr) -> tl.constexpr:
    return SPEC.program.identity(OP)


@triton.constexpr_function
def _rows(SPEC: tl.constexpr, PASS: tl.constexpr) -> tl.constexpr:
    if PASS == "norms" and SPEC.groups_per_block == 1:
        return 1
    return SPEC.groups_per_block * (SPEC.tile.n if SPEC.reduced_axis else SPEC.tile.m)


@triton.constexpr_function
def _log2(size: tl.constexpr) -> tl.constexpr:
    return size.bit_length() - 1


@triton.jit
def identities(SPEC: tl.constexpr, PASS: tl.constexpr) -> tl.tuple:
    real: tl.constexpr = tl.float64 if SPEC.real == "float64" else tl.float32
    ROWS: tl.constexpr = _rows(SPEC, PASS)
    HEIGHT: tl.constexpr = SPEC.tile.m if SPEC.reduced_axis else ROWS
    WIDTH: tl.constexpr = ROWS if SPEC.reduced_axis else SPEC.tile.n
    totals = ()
    for k in tl.static_range(_count(SPEC, PASS)):
        totals += (tl.full((HEIGHT, WIDTH), _identity(SPEC, _op(SPEC, PASS, k)), real),)
    return totals


@triton.jit
def accumulate(
    totals: tl.tuple, results: tl.tuple, inside: tl.tensor, SPEC: tl.constexpr, PASS: tl.constexpr
) -> tl.tuple:
    """Take in the terms, which are the last of the results. Elements past an edge change nothing."""
    updated = ()
    for k in tl.static_range(len(totals)):
        term = results[len(results) - 2 * (len(totals) - k)]
        factor = results[len(results) - 2 * (len(totals) - k) + 1]
        if not SPEC.looped:
            term = term * factor
        elif _op(SPEC, PASS, k) == "sum":
            term = primitive("fma", term, factor, totals[k])
        else:
            term = primitive(_op(SPEC, PASS, k), totals[k], term, term)
        updated += (tl.where(inside, term, totals[k]),)
    return updated


@triton.jit
def _pairwise(terms: tl.tensor, BEFORE: tl.constexpr, LENGTH: tl.constexpr, AFTER: tl.constexpr) -> tl.tensor:
    """The sum along the middle axis of that shape, neighbours first."""
    for level in tl.static_range(1, _log2(LENGTH) + 1):
        terms = tl.sum(tl.reshape(terms, (BEFORE * LENGTH >> level, 2, AFTER)), 1)
    return terms


@triton.jit
def _sum(terms: tl.tensor, SPEC: tl.constexpr, ALONE: tl.constexpr) -> tl.tensor:
    """`tl.sum` adds in an order that follows the alignment of the loads, and a step's bits must not.

    So this adds in a fixed order where alignment can vary, which is in a vectorized step of real numbers. `ALONE`
    says that no other total is of a whole tile: two such sums in one pass would take LLVM minutes to compile. Triton
    3.6 compiles the fixed order wrongly in the layout of an operand with a `shared_pitch`, which only `ger` has.
    """
    HEIGHT: tl.constexpr = terms.shape[0]
    WIDTH: tl.constexpr = terms.shape[1]
    # `SPEC.reduce_scatter_width` is ignored: Triton chooses the shuffles of a sum, and which threads get its total.
    if not SPEC.tile.vectorized or not ALONE:
        total = tl.sum(terms, 1 - SPEC.reduced_axis, keep_dims=True)
    elif SPEC.reduced_axis:  # each thread first adds the elements that it holds, which costs no shuffle
        of_threads = _pairwise(terms, 1, SPEC.tile.rows_per_thread, SPEC.tile.threads_m * WIDTH)
        total = tl.reshape(_pairwise(of_threads, 1, SPEC.tile.threads_m, WIDTH), (1, WIDTH))
    else:
        total = tl.reshape(_pairwise(terms, HEIGHT, WIDTH, 1), (HEIGHT, 1))
    return total


@triton.jit
def reduce_rows(totals: tl.tuple, SPEC: tl.constexpr, PASS: tl.constexpr) -> tl.tuple:
    """From a total for each element of the tile to one for each row."""
    combined = ()
    for k in tl.static_range(len(totals)):
        if _op(SPEC, PASS, k) == "sum":
            combined += (_sum(totals[k], SPEC, len(totals) == 1 or PASS == "norms"),)
        else:  # tl.max and tl.min pass over a NaN, so it is carried separately
            nan = tl.sum(tl.where(totals[k] != totals[k], totals[k], 0), 1 - SPEC.reduced_axis, keep_dims=True)
            if _op(SPEC, PASS, k) == "max":
                combined += (tl.max(totals[k], 1 - SPEC.reduced_axis, keep_dims=True) - nan,)
            else:
                combined += (tl.min(totals[k], 1 - SPEC.reduced_axis, keep_dims=True) - nan,)
    return combined
