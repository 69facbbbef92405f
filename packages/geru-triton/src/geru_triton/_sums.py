"""Totals along the lines of a tile. Each pass has a tuple of them, and is named for its formula in the program.

A norm is the same for every line of a matrix, so the pass "norms" works on just one, unless the tile is a stack.
"""

import triton
import triton.language as tl

from geru_triton._primitives import primitive


@triton.constexpr_function
def _count(V: tl.constexpr, PASS: tl.constexpr) -> tl.constexpr:
    return len(V.program.reductions) if PASS == "main" else len(getattr(V.program, PASS).results) // 2


@triton.constexpr_function
def _op(V: tl.constexpr, PASS: tl.constexpr, k: tl.constexpr) -> tl.constexpr:
    return V.program.reductions[k] if PASS == "main" else "sum"


@triton.constexpr_function
def _identity(V: tl.constexpr, OP: tl.constexpr) -> tl.constexpr:
    return V.program.identity(OP)


@triton.constexpr_function
def _lines(V: tl.constexpr, PASS: tl.constexpr) -> tl.constexpr:
    if PASS == "norms" and V.stack == 1:
        return 1
    return V.stack * (V.across * V.vector if V.reduced else V.down * V.unroll)


@triton.constexpr_function
def _has_crosswise_operand(V: tl.constexpr) -> tl.constexpr:
    return any(slot.crosswise_pitch for slot in V.slots)


@triton.constexpr_function
def _log2(size: tl.constexpr) -> tl.constexpr:
    return size.bit_length() - 1


@triton.jit
def identities(V: tl.constexpr, PASS: tl.constexpr) -> tl.tuple:
    real: tl.constexpr = tl.float64 if V.real == "float64" else tl.float32
    LINES: tl.constexpr = _lines(V, PASS)
    HEIGHT: tl.constexpr = V.down * V.unroll if V.reduced else LINES
    WIDTH: tl.constexpr = LINES if V.reduced else V.across * V.vector
    totals = ()
    for k in tl.static_range(_count(V, PASS)):
        totals += (tl.full((HEIGHT, WIDTH), _identity(V, _op(V, PASS, k)), real),)
    return totals


@triton.jit
def accumulate(totals: tl.tuple, results: tl.tuple, inside: tl.tensor, V: tl.constexpr, PASS: tl.constexpr) -> tl.tuple:
    """Take in the terms, which are the last of the results. Elements past an edge change nothing."""
    updated = ()
    for k in tl.static_range(len(totals)):
        term = results[len(results) - 2 * (len(totals) - k)]
        factor = results[len(results) - 2 * (len(totals) - k) + 1]
        if not V.looped:
            term = term * factor
        elif _op(V, PASS, k) == "sum":
            term = primitive("fma", term, factor, totals[k])
        else:
            term = primitive(_op(V, PASS, k), totals[k], term, term)
        updated += (tl.where(inside, term, totals[k]),)
    return updated


@triton.jit
def _pairwise(terms: tl.tensor, BEFORE: tl.constexpr, LENGTH: tl.constexpr, AFTER: tl.constexpr) -> tl.tensor:
    """The sum along the middle axis of that shape, neighbours first."""
    for level in tl.static_range(1, _log2(LENGTH) + 1):
        terms = tl.sum(tl.reshape(terms, (BEFORE * LENGTH >> level, 2, AFTER)), 1)
    return terms


@triton.jit
def _sum(terms: tl.tensor, V: tl.constexpr, ALONE: tl.constexpr) -> tl.tensor:
    """`tl.sum` adds in an order that follows the alignment of the loads, and a step's bits must not.

    So this adds in a fixed order where alignment can vary, which is in a packed step of real numbers. `ALONE` says
    that no other total is of a whole tile: two such sums in one pass would take LLVM minutes to compile. No step has
    a crosswise operand, and in the layout of one Triton 3.6 compiles the fixed order wrongly.
    """
    HEIGHT: tl.constexpr = terms.shape[0]
    WIDTH: tl.constexpr = terms.shape[1]
    if not V.packed or not ALONE or _has_crosswise_operand(V):
        total = tl.sum(terms, 1 - V.reduced, keep_dims=True)
    elif V.reduced:  # a thread's own turns first, which costs no shuffle
        total = tl.reshape(_pairwise(_pairwise(terms, 1, V.unroll, V.down * WIDTH), 1, V.down, WIDTH), (1, WIDTH))
    else:
        total = tl.reshape(_pairwise(terms, HEIGHT, WIDTH, 1), (HEIGHT, 1))
    return total


@triton.jit
def combine_lines(totals: tl.tuple, V: tl.constexpr, PASS: tl.constexpr) -> tl.tuple:
    """From a total for each element of the tile to one for each line."""
    combined = ()
    for k in tl.static_range(len(totals)):
        if _op(V, PASS, k) == "sum":
            combined += (_sum(totals[k], V, len(totals) == 1 or PASS == "norms"),)
        else:  # tl.max and tl.min pass over a NaN, so it is carried separately
            nan = tl.sum(tl.where(totals[k] != totals[k], totals[k], 0), 1 - V.reduced, keep_dims=True)
            if _op(V, PASS, k) == "max":
                combined += (tl.max(totals[k], 1 - V.reduced, keep_dims=True) - nan,)
            else:
                combined += (tl.min(totals[k], 1 - V.reduced, keep_dims=True) - nan,)
    return combined
