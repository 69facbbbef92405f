"""The `rank_k` family: `out = epilogue(beta * a + alpha * X Yᵀ)`, where the *factors* are m × k and n × k.

`SPEC` is a `_spec.Spec` of a `geru.toolkit.RankKSpec`. docs/tutorials/triton-rank-k.md leads up to this file.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from geru_triton._formulas import evaluate, primitive
from geru_triton._tiles import (
    COLUMNS,
    ROWS,
    A,
    Tile,
    load,
    load_inputs,
    load_parts,
    store,
    unravel,
    wait_for_previous_kernel,
)


class Factor(NamedTuple):
    """One of the two factors. It has k elements for each row of the matrix, or for each column."""

    pointer: tl.tensor
    size: tl.tensor  # m or n
    k: tl.tensor
    stride: tl.tensor  # along m or n
    k_stride: tl.tensor
    offset: tl.tensor  # of this program's factor in the batch


@triton.jit
def rank_k(
    operands: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    k_tiles: tl.tensor,
    tiles_per_block: tl.tensor,
    k_stride_n: tl.tensor,
    k_stride_m: tl.tensor,
    divisors: tl.tuple,
    strides: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """One program updates one tile or, if the spec is `streamed`, several tiles that lie one below the other."""
    place = unravel(tl.program_id(0), divisors, tl.int64)
    column_tile, row_block = place[:2]
    batch = place[2:]
    j = column_tile * SPEC.tile_n + tl.arange(0, SPEC.tile_n)[None, :]  # (1, tile_n)
    x = _factor(operands, strides, batch, m, k, k_stride_m, ROWS, SPEC)
    y = _factor(operands, strides, batch, n, k, k_stride_n, COLUMNS, SPEC)
    wait_for_previous_kernel(SPEC)
    if SPEC.skipped_by is not None:
        (wanted,) = load(operands[SPEC.skipped_by], strides, Tile(0, 0, batch, True, True), SPEC.skipped_by, SPEC)
        if tl.reshape(wanted, ()) == 0:
            return

    y_tile = ()  # if all of k fits in one `tl.dot`, the program's tiles share one load of Y
    if SPEC.tile_k >= 16 and not SPEC.looped:
        y_tile = _load_factor(y, j, tl.arange(0, SPEC.tile_k)[:, None], COLUMNS, SPEC)
    if SPEC.streamed:
        # Triton loads the next tiles while it works on this one, so `SPEC.prefetch_distance` is not needed.
        for tile in tl.range(tiles_per_block, num_stages=SPEC.stages):
            _update(operands, strides, m, n, k_tiles, row_block * tiles_per_block + tile, j, batch, x, y, y_tile, SPEC)
    else:
        _update(operands, strides, m, n, k_tiles, row_block, j, batch, x, y, y_tile, SPEC)


@triton.jit
def _update(
    operands: tl.tuple,
    strides: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k_tiles: tl.tensor,
    row_tile: tl.tensor,
    j: tl.tensor,
    batch: tl.tuple,
    x: Factor,
    y: Factor,
    y_tile: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    i = row_tile * SPEC.tile_m + tl.arange(0, SPEC.tile_m)[:, None]  # (tile_m, 1)
    tile = Tile(i, j, batch, i < m, j < n // SPEC.vector_n * SPEC.vector_n)
    inputs = load_inputs(operands, strides, tile, SPEC)  # first, so that the product hides the latency of these loads

    # product = X[i] @ Y[j]ᵀ
    TILE_K: tl.constexpr = SPEC.tile_k
    zeros = tl.full((SPEC.tile_m, SPEC.tile_n), 0, SPEC.real_type)
    product = (zeros, zeros)[: SPEC.tensors[A].parts]
    k_index = tl.arange(0, TILE_K)
    if SPEC.looped:
        for k_tile in tl.range(k_tiles, num_stages=SPEC.stages):
            right = _load_factor(y, j, k_tile * TILE_K + k_index[:, None], COLUMNS, SPEC)  # (TILE_K, tile_n)
            left = _load_factor(x, i, k_tile * TILE_K + k_index[None, :], ROWS, SPEC)  # (tile_m, TILE_K)
            product = _accumulate(product, left, right, SPEC)
    elif TILE_K >= 16:
        product = _accumulate(product, _load_factor(x, i, k_index[None, :], ROWS, SPEC), y_tile, SPEC)
    else:  # `tl.dot` needs a k of at least 16, so this is a sum of outer products
        for step in tl.static_range(TILE_K):
            at = tl.full((1, 1), step, tl.int32)
            left, right = _load_factor(x, i, at, ROWS, SPEC), _load_factor(y, j, at, COLUMNS, SPEC)
            product = _accumulate(product, left, right, SPEC)

    new = evaluate("main", inputs, (), product, SPEC)  # epilogue(beta * a + alpha * product)
    store(operands[SPEC.out], strides, tile, new, SPEC.out, SPEC)


@triton.constexpr_function
def _multiplied_as(SPEC: tl.constexpr) -> tl.constexpr:
    return getattr(tl, SPEC.mma_dtype)


@triton.jit
def _factor(
    operands: tl.tuple,
    strides: tl.tuple,
    batch: tl.tuple,
    size: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    AXIS: tl.constexpr,
    SPEC: tl.constexpr,
) -> Factor:
    """The factor of the `ROWS`, or that of the `COLUMNS`."""
    F: tl.constexpr = SPEC.factor_m if AXIS == ROWS else SPEC.factor_n
    offset = tl.full((), 0, tl.int64)
    for axis in tl.static_range(len(batch)):
        offset += batch[axis] * strides[F.position][2 + axis]
    return Factor(operands[F.position], size, k, strides[F.position][AXIS], k_stride, offset)


@triton.jit
def _load_factor(
    factor: Factor, index: tl.tensor, k_index: tl.tensor, AXIS: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """The parts of a factor's elements, with zeros past its edges. `index` is along `AXIS`."""
    F: tl.constexpr = SPEC.factor_m if AXIS == ROWS else SPEC.factor_n
    ITEMSIZE: tl.constexpr = SPEC.operands[F.position].itemsize
    size, k, stride, k_stride = factor.size, factor.k, factor.stride, factor.k_stride
    # Triton makes wide loads only where it sees a stride of 1, and a mask that is constant within a vector.
    if F.has_unit_stride and F.k_major:
        k, k_stride = k // F.vector * F.vector, 1
    elif F.has_unit_stride:
        size, stride = size // F.vector * F.vector, 1
    offsets = index * stride + k_index.to(tl.int64) * k_stride + factor.offset
    mask = (index < size) & (k_index < k)
    ALIGNMENT: tl.constexpr = F.vector * ITEMSIZE if F.vector > 1 else 0
    parts = load_parts(factor.pointer, offsets, mask, F.position, SPEC, ALIGNMENT, _multiplied_as(SPEC))
    if F.conjugated:
        parts = parts[0], -parts[1]
    if SPEC.mma_dtype == "float64" and SPEC.tensor_cores and ITEMSIZE == 2:
        parts = (_opaque(parts[0]),)
    return parts


@triton.jit
def _opaque(values: tl.tensor) -> tl.tensor:
    """Triton 3.6 cannot compile a float64 `tl.dot` if it sees that a factor was loaded as 16 bits. This hides that."""
    return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [values], tl.float64, is_pure=False, pack=1)


@triton.jit
def _to_tf32(values: tl.tensor) -> tl.tensor:
    """Rounded to 11 significant bits."""
    return ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """float32 keeps its accuracy on tensor cores as a sum of products of narrower parts."""
    if left.shape[1] == 1:
        total = primitive("fma", left, right, total)
    elif not SPEC.tensor_cores or SPEC.mma_dtype != "float32":
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    elif not SPEC.streamed and not SPEC.is_interpreted:  # the quickest for one tile; the interpreter lacks it
        total = tl.dot(left, right, total, input_precision="bf16x6")
    else:  # written out, so that `factor_n` is split once for all of the program's tiles
        left_high, right_high = _to_tf32(left), _to_tf32(right)
        total = tl.dot(left - left_high, right_high, total, input_precision="tf32")
        total = tl.dot(left_high, right - right_high, total, input_precision="tf32")
        total = tl.dot(left_high, right_high, total, input_precision="tf32")
    return total


@triton.jit
def _accumulate(totals: tl.tuple, factor_m: tl.tuple, factor_n: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Add the factors' product to the totals. Each of the three has a real part, and perhaps an imaginary one."""
    re = _add_product(totals[0], factor_m[0], factor_n[0], SPEC)
    if len(factor_m) > 1 and len(factor_n) > 1:
        re = _add_product(re, -factor_m[1], factor_n[1], SPEC)
    im = totals[len(totals) - 1]
    if len(factor_m) > 1:
        im = _add_product(im, factor_m[1], factor_n[0], SPEC)
    if len(factor_n) > 1:
        im = _add_product(im, factor_m[0], factor_n[1], SPEC)
    return (re, im)[: len(totals)]
