"""The `rank_k` family. A program multiplies its parts of the two factors, and updates a tile with the result.

`SPEC` is a `geru.toolkit.RankKSpec`, and `given` is `(operands, bounds, strides, the program's batch coordinates)`.
"""

import triton
import triton.language as tl

from geru_triton._grid import unravel_int64, wait_for_previous_kernel
from geru_triton._memory import fetch, load_parts, store, tensor_spec
from geru_triton._primitives import evaluate, formula, primitive


@triton.constexpr_function
def _factor(SPEC: tl.constexpr, AXIS: tl.constexpr) -> tl.constexpr:
    return SPEC.factor_m if AXIS else SPEC.factor_n


@triton.constexpr_function
def _multiplied_as(SPEC: tl.constexpr) -> tl.constexpr:
    return getattr(tl, SPEC.mma_dtype)


@triton.jit
def _opaque(values: tl.tensor) -> tl.tensor:
    """Triton 3.6 cannot compile a float64 `tl.dot` if it sees that a factor was loaded as 16 bits. This hides that."""
    return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [values], tl.float64, is_pure=False, pack=1)


@triton.jit
def _load_factor(
    given: tl.tuple, index: tl.tensor, k_index: tl.tensor, AXIS: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """The parts of a factor's elements, with zeros past its edges. `index` is columns if `AXIS` is 0, and else rows."""
    operands, bounds, strides, batch = given
    F: tl.constexpr = _factor(SPEC, AXIS)
    TENSOR: tl.constexpr = tensor_spec(SPEC, F.position)
    size, k, stride, k_stride = bounds[AXIS], bounds[2], strides[F.position][AXIS], bounds[5 + AXIS]
    # Triton makes wide loads only where it sees a stride of 1, and a mask that is constant within a vector.
    if F.has_unit_stride and F.k_major:
        k, k_stride = k // F.vector * F.vector, 1
    elif F.has_unit_stride:
        size, stride = size // F.vector * F.vector, 1
    offsets = index * stride + k_index.to(tl.int64) * k_stride
    for axis in tl.static_range(len(batch)):
        offsets += batch[axis] * strides[F.position][axis + 2]
    mask = (index < size) & (k_index < k)
    ALIGNMENT: tl.constexpr = F.vector * TENSOR.itemsize if F.vector > 1 else 0
    parts = load_parts(operands[F.position], offsets, mask, TENSOR, ALIGNMENT, _multiplied_as(SPEC))
    if F.conjugated:
        parts = parts[0], -parts[1]
    if SPEC.mma_dtype == "float64" and SPEC.tensor_cores and TENSOR.itemsize == 2:
        parts = (_opaque(parts[0]),)
    return parts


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


@triton.jit
def _multiply(given: tl.tuple, i: tl.tensor, j: tl.tensor, kept: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The parts of the product, for these rows and columns. `kept` has `factor_n`, if that is already loaded."""
    TILE_K: tl.constexpr = SPEC.tile_k
    zeros = tl.zeros((i.shape[0], j.shape[1]), tl.float64 if SPEC.real == "float64" else tl.float32)
    totals = (zeros, zeros)[: tensor_spec(SPEC, 0).parts]
    k_index = tl.arange(0, TILE_K)
    if SPEC.looped:
        for iteration in tl.range(given[1][3], num_stages=SPEC.stages):
            factor_n = _load_factor(given, j, iteration * TILE_K + k_index[:, None], 0, SPEC)
            factor_m = _load_factor(given, i, iteration * TILE_K + k_index[None, :], 1, SPEC)
            totals = _accumulate(totals, factor_m, factor_n, SPEC)
    elif TILE_K >= 16:
        totals = _accumulate(totals, _load_factor(given, i, k_index[None, :], 1, SPEC), kept, SPEC)
    else:  # `tl.dot` needs a k of at least 16, so this is a sum of outer products
        for step in tl.static_range(TILE_K):
            at = tl.full((1, 1), step, tl.int32)
            totals = _accumulate(totals, _load_factor(given, i, at, 1, SPEC), _load_factor(given, j, at, 0, SPEC), SPEC)
    return totals


@triton.jit
def _update_tile(given: tl.tuple, row_tile: tl.tensor, j: tl.tensor, kept: tl.tuple, SPEC: tl.constexpr) -> None:
    operands, bounds, strides, batch = given
    i = row_tile * SPEC.tile.m + tl.arange(0, SPEC.tile.m)[:, None]
    columns = bounds[0] // SPEC.tile.vector * SPEC.tile.vector if SPEC.tile.vectorized else bounds[0]
    tile = (j, i) + batch, j < columns, i < bounds[1], ()
    inputs = fetch(operands, strides, tile, SPEC, True)  # the product hides the latency of these loads
    result = evaluate(formula(SPEC, "main"), inputs, (), _multiply(given, i, j, kept, SPEC), SPEC)
    store(operands[SPEC.out], strides[SPEC.out], tile, result, tensor_spec(SPEC, SPEC.out), SPEC, True)


@triton.jit
def rank_k(operands: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, SPEC: tl.constexpr) -> None:
    """One program updates one tile or, if the spec is `streamed`, several tiles that lie one below the other."""
    block, tiles_per_block = unravel_int64(tl.program_id(0), divisors), bounds[4]
    given, j = (operands, bounds, strides, block[2:]), block[0] * SPEC.tile.n + tl.arange(0, SPEC.tile.n)[None, :]
    wait_for_previous_kernel(SPEC)
    kept = ()
    if SPEC.tile_k >= 16 and not SPEC.looped:
        kept = _load_factor(given, j, tl.arange(0, SPEC.tile_k)[:, None], 0, SPEC)
    if SPEC.streamed:
        # Triton loads the next tiles while it works on this one, so `SPEC.prefetch_distance` is not needed.
        for tile in tl.range(tiles_per_block, num_stages=SPEC.stages):
            _update_tile(given, block[1] * tiles_per_block + tile, j, kept, SPEC)
    else:
        _update_tile(given, block[1], j, kept, SPEC)
