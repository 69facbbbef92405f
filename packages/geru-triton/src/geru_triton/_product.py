"""The "product" kernel. A program multiplies its parts of the two factors, and updates a tile with the result."""

import triton
import triton.language as tl

from geru_triton._kernels import wait_for_previous_kernel, wide_coordinates
from geru_triton._memory import fetch, load_parts, operand, store
from geru_triton._primitives import evaluate, formula, primitive


@triton.constexpr_function
def _factor(V: tl.constexpr, AXIS: tl.constexpr) -> tl.constexpr:
    return V.product.of_rows if AXIS else V.product.of_columns


@triton.constexpr_function
def _multiplied_as(V: tl.constexpr) -> tl.constexpr:
    return getattr(tl, V.product.dtype)


@triton.jit
def _opaque(values: tl.tensor) -> tl.tensor:
    """Triton 3.6 cannot compile a float64 `tl.dot` if it sees that a factor was loaded as 16 bits. This hides that."""
    return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [values], tl.float64, is_pure=False, pack=1)


@triton.jit
def _load_factor(given: tl.tuple, line: tl.tensor, along: tl.tensor, AXIS: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """The parts of the elements at these lines and these positions along k. Those that do not exist are zeros."""
    arguments, bounds, strides, batch = given
    F: tl.constexpr = _factor(V, AXIS)
    S: tl.constexpr = operand(V, F.position)
    lines, k, line_stride, k_stride = bounds[AXIS], bounds[2], strides[F.position][AXIS], bounds[5 + AXIS]
    # Triton makes wide loads only where it sees a stride of 1, and a mask that is constant within a vector.
    if F.has_unit_stride and F.along_depth:
        k, k_stride = k // F.vector * F.vector, 1
    elif F.has_unit_stride:
        lines, line_stride = lines // F.vector * F.vector, 1
    offsets = line * line_stride + along.to(tl.int64) * k_stride
    for axis in tl.static_range(len(batch)):
        offsets += batch[axis] * strides[F.position][axis + 2]
    mask = (line < lines) & (along < k)
    ALIGNMENT: tl.constexpr = F.vector * S.itemsize if F.vector > 1 else 0
    parts = load_parts(arguments[F.position], offsets, mask, S, ALIGNMENT, _multiplied_as(V))
    if F.conjugated:
        parts = parts[0], -parts[1]
    if V.product.dtype == "float64" and V.product.tensor_cores and S.itemsize == 2:
        parts = (_opaque(parts[0]),)
    return parts


@triton.jit
def _to_tf32(values: tl.tensor) -> tl.tensor:
    """Rounded to 11 significant bits."""
    return ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """float32 keeps its accuracy on tensor cores as a sum of products of narrower parts."""
    if left.shape[1] == 1:
        total = primitive("fma", left, right, total)
    elif not V.product.tensor_cores or V.product.dtype != "float32":
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    elif not V.product.streamed and not V.is_interpreted:  # the quickest for one tile; the interpreter lacks it
        total = tl.dot(left, right, total, input_precision="bf16x6")
    else:  # written out, so that the factor of the columns is split once for the whole strip
        left_high, right_high = _to_tf32(left), _to_tf32(right)
        total = tl.dot(left - left_high, right_high, total, input_precision="tf32")
        total = tl.dot(left_high, right - right_high, total, input_precision="tf32")
        total = tl.dot(left_high, right_high, total, input_precision="tf32")
    return total


@triton.jit
def _accumulate(totals: tl.tuple, of_rows: tl.tuple, of_columns: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """Each is a real part, and perhaps an imaginary one."""
    re = _add_product(totals[0], of_rows[0], of_columns[0], V)
    if len(of_rows) > 1 and len(of_columns) > 1:
        re = _add_product(re, -of_rows[1], of_columns[1], V)
    im = totals[len(totals) - 1]
    if len(of_rows) > 1:
        im = _add_product(im, of_rows[1], of_columns[0], V)
    if len(of_columns) > 1:
        im = _add_product(im, of_rows[0], of_columns[1], V)
    return (re, im)[: len(totals)]


@triton.jit
def _multiply(given: tl.tuple, i: tl.tensor, j: tl.tensor, kept: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """The parts of the product, for these rows and columns. `kept` has the factor of the columns, if it is loaded."""
    DEPTH: tl.constexpr = V.product.depth
    zeros = tl.zeros((i.shape[0], j.shape[1]), tl.float64 if V.real == "float64" else tl.float32)
    totals = (zeros, zeros)[: operand(V, 0).parts]
    along = tl.arange(0, DEPTH)
    if V.looped:
        for chunk in tl.range(given[1][3], num_stages=V.stages):
            of_columns = _load_factor(given, j, chunk * DEPTH + along[:, None], 0, V)
            totals = _accumulate(totals, _load_factor(given, i, chunk * DEPTH + along[None, :], 1, V), of_columns, V)
    elif DEPTH >= 16:
        totals = _accumulate(totals, _load_factor(given, i, along[None, :], 1, V), kept, V)
    else:  # too shallow for `tl.dot`, so it is a sum of outer products
        for step in tl.static_range(DEPTH):
            at = tl.full((1, 1), step, tl.int32)
            totals = _accumulate(totals, _load_factor(given, i, at, 1, V), _load_factor(given, j, at, 0, V), V)
    return totals


@triton.jit
def _update_tile(given: tl.tuple, row_tile: tl.tensor, j: tl.tensor, kept: tl.tuple, V: tl.constexpr) -> None:
    arguments, bounds, strides, batch = given
    HEIGHT: tl.constexpr = V.down * V.unroll
    i = row_tile * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    patch = (j, i) + batch, j < (bounds[0] // V.vector * V.vector if V.packed else bounds[0]), i < bounds[1], ()
    inputs = fetch(arguments, strides, patch, V, True)  # the matrix is on its way all through the product
    result = evaluate(formula(V, "main"), inputs, (), _multiply(given, i, j, kept, V), V)
    store(arguments[V.out], strides[V.out], patch, result, operand(V, V.out), V, True)


@triton.jit
def product(arguments: tl.tuple, bounds: tl.tuple, divisors: tl.tuple, strides: tl.tuple, V: tl.constexpr) -> None:
    WIDTH: tl.constexpr = V.across * V.vector
    block, tiles = wide_coordinates(tl.program_id(0), divisors), bounds[4]
    given, j = (arguments, bounds, strides, block[2:]), block[0] * WIDTH + tl.arange(0, WIDTH)[None, :]
    wait_for_previous_kernel(V)
    kept = ()
    if V.product.depth >= 16 and not V.looped:
        kept = _load_factor(given, j, tl.arange(0, V.product.depth)[:, None], 0, V)
    if V.product.streamed:
        for tile in tl.range(tiles, num_stages=V.stages):  # Triton loads the next tiles while it works on this one
            _update_tile(given, block[1] * tiles + tile, j, kept, V)
    else:
        _update_tile(given, block[1], j, kept, V)
