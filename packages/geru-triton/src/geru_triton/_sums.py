"""Sums along a row, for the `recurrent` family.

A formula gives each term as two factors, so that a sum can take it in with one fused multiply-add.
"""

# Triton grows tuples while it compiles, and reads an annotation on a local as a constexpr.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from geru_triton._tiles import Tile


@triton.constexpr_function
def reduction_of(FORMULA: tl.constexpr, k: tl.constexpr, SPEC: tl.constexpr) -> tl.constexpr:
    """How a formula's terms combine: "sum", or in an epilogue also "max" or "min"."""
    return SPEC.program.reductions[k] if FORMULA == "main" else "sum"


@triton.constexpr_function
def identity_of(FORMULA: tl.constexpr, k: tl.constexpr, SPEC: tl.constexpr) -> tl.constexpr:
    return SPEC.program.identity(reduction_of(FORMULA, k, SPEC))


@triton.constexpr_function
def height_of(FORMULA: tl.constexpr, SPEC: tl.constexpr) -> tl.constexpr:
    """A norm is the same for every row of a state, so one row will do, unless the program has several states."""
    return 1 if FORMULA == "norms" and SPEC.groups_per_block == 1 else SPEC.groups_per_block * SPEC.tile_m


@triton.constexpr_function
def _log2(size: tl.constexpr) -> tl.constexpr:
    return size.bit_length() - 1


@triton.jit
def row_totals(FORMULA: tl.constexpr, terms: tl.tuple, tile: Tile, SPEC: tl.constexpr) -> tl.tuple:
    """From pairs of factors to a total for each pair and row, (tile_m, 1). Elements past an edge count for nothing."""
    COUNT: tl.constexpr = len(terms) // 2
    inside = tile.has_column if FORMULA == "norms" else tile.has_row & tile.has_column
    totals = ()
    for k in tl.static_range(COUNT):
        left, right = terms[2 * k], terms[2 * k + 1]
        nothing = tl.full((height_of(FORMULA, SPEC), SPEC.tile_n), identity_of(FORMULA, k, SPEC), SPEC.real_type)
        if SPEC.fuses_sums and FORMULA != "norms":
            left, right = tl.broadcast(tl.where(inside, left, nothing), tl.where(tile.has_column, right, 0))
            if SPEC.is_column_major:
                totals += (_across_threads(_sum_of_products(left.T, right.T, 1, SPEC.tile.rows_per_thread), SPEC),)
            else:
                totals += (_reduce_scatter(_sum_of_products(left, right, SPEC.tile_m * 32, SPEC.tile_n // 32), SPEC),)
        else:
            totals += (reduce_rows(FORMULA, k, COUNT, tl.where(inside, left * right, nothing), SPEC),)
    return totals


@triton.jit
def reduce_rows(
    FORMULA: tl.constexpr, k: tl.constexpr, COUNT: tl.constexpr, terms: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Combine each row of the terms, which are number `k` of the formula's `COUNT`.

    `tl.sum` adds in an order that follows the alignment of the loads, and a step's bits must not. So this adds in a
    fixed order where alignment can vary, which is in a vectorized step of real numbers. Such a step has only one sum of
    a whole tile in each formula. Two in the fixed order would take LLVM minutes to compile.
    """
    HEIGHT: tl.constexpr = terms.shape[0]
    if reduction_of(FORMULA, k, SPEC) != "sum":  # tl.max and tl.min pass over a NaN, so it is carried separately
        nan = tl.sum(tl.where(terms != terms, terms, 0), 1, keep_dims=True)
        if reduction_of(FORMULA, k, SPEC) == "max":
            total = tl.max(terms, 1, keep_dims=True) - nan
        else:
            total = tl.min(terms, 1, keep_dims=True) - nan
    elif not SPEC.tile.vectorized or (COUNT > 1 and FORMULA != "norms"):
        total = tl.sum(terms, 1, keep_dims=True)
    elif SPEC.is_column_major:
        # Each thread first adds the elements that it holds, which costs no shuffle. The transpose matters: Triton 3.6
        # has compiled the fixed order wrongly for a tile whose neighbouring threads lay along its first axis.
        total = _across_threads(_pairwise(terms.T, 1, SPEC.tile.rows_per_thread, SPEC.tile.threads_m * HEIGHT), SPEC)
    else:
        total = tl.reshape(_pairwise(terms, HEIGHT, SPEC.tile_n, 1), (HEIGHT, 1))
    return total


@triton.jit
def _pairwise(terms: tl.tensor, BEFORE: tl.constexpr, LENGTH: tl.constexpr, AFTER: tl.constexpr) -> tl.tensor:
    """The sum along the middle axis of that shape, neighbours first."""
    for level in tl.static_range(1, _log2(LENGTH) + 1):
        terms = tl.sum(tl.reshape(terms, (BEFORE * LENGTH >> level, 2, AFTER)), 1)
    return terms


@triton.jit
def _sum_of_products(left: tl.tensor, right: tl.tensor, BEFORE: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """The sum of `left * right` along the middle axis, as in `_pairwise`, but by a chain of fused multiply-adds."""
    lefts, rights = _slices(left, BEFORE, LENGTH), _slices(right, BEFORE, LENGTH)
    total = lefts[0] * rights[0]
    for k in tl.static_range(1, LENGTH):
        total = tl.fma(lefts[k], rights[k], total)
    return total


@triton.jit
def _slices(values: tl.tensor, BEFORE: tl.constexpr, LENGTH: tl.constexpr) -> tl.tuple:
    """A tensor for each place on the middle axis. Triton cannot index a tensor, but it can split it in two."""
    AFTER: tl.constexpr = values.numel // (BEFORE * LENGTH)
    slices = (values,)
    for level in tl.static_range(1, _log2(LENGTH) + 1):
        halves = ()
        for k in tl.static_range(len(slices)):
            halves += tl.split(tl.reshape(slices[k], (BEFORE * LENGTH >> level, 2, AFTER)).permute(0, 2, 1))
        slices = halves
    return slices


@triton.jit
def _across_threads(totals: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Add up the totals of the threads that share each row of a column-major tile."""
    HEIGHT: tl.constexpr = totals.numel // SPEC.tile.threads_m
    return tl.reshape(_pairwise(totals, 1, SPEC.tile.threads_m, HEIGHT), (1, HEIGHT)).T


@triton.jit
def _reduce_scatter(totals: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Add up the totals of the threads that share each row, in a fixed order, for rows that each fill a warp.

    `tl.sum` would take five shuffles for each row, and those would be most of a scan's work. Here, two threads that add
    their totals each keep every second row, so each round has half the shuffles of the one before.
    """
    M: tl.constexpr = SPEC.tile_m
    totals = tl.reshape(totals, (M, 32))

    # `tl.flip` makes the shuffle. `tl.gather` would too, but Triton would then keep the whole state in its layout.
    # With several warps, neighbouring rows are in different ones, and cannot be exchanged by shuffles.
    ROUNDS: tl.constexpr = _log2(min(M, 32)) if SPEC.threads == 32 else 0
    lane = tl.arange(0, 32)[None, :]
    for r in tl.static_range(ROUNDS):
        even, odd = tl.split(tl.reshape(totals, (M >> (r + 1), 2, 32)).permute(0, 2, 1))
        keeps_odd = (lane & (1 << r)) != 0
        kept, sent = tl.where(keeps_odd, odd, even), tl.where(keeps_odd, even, odd)
        received = tl.flip(tl.reshape(sent, (sent.numel >> (r + 1), 2, 1 << r)), 1)  # from lane ^ (1 << r)
        totals = kept + tl.reshape(received, kept.shape)
    # The low bits of a lane's number now say which row it has. The lanes that have the same row remain to be added.
    return tl.reshape(_pairwise(totals, M >> ROUNDS, 32 >> ROUNDS, 1 << ROUNDS), (M, 1))
