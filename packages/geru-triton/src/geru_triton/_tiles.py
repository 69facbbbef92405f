"""What all the kernels share: finding a program's tile, and loading and storing it.

A kernel's `operands` are pointers and numbers, in the order of the call's arguments, and `strides[k]` has the strides
of operand `k` in elements. Triton has no complex type, so a value is a tuple of *parts*: `(real,)` or `(real, imag)`.
"""

# Triton grows tuples while it compiles, and reads an annotation on a local as a constexpr.
# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from geru import toolkit

#: The position among the operands of the matrix that is read.
A = tl.constexpr(0)
ROWS, COLUMNS = tl.constexpr(0), tl.constexpr(1)
#: The count of a deferred matrix is `pending + DRAFT * drafts`.
DRAFT = tl.constexpr(toolkit.DRAFT)


class Tile(NamedTuple):
    """The elements that a program accesses at once. The fields broadcast against each other."""

    i: tl.tensor  # the rows, (tile_m, 1)
    j: tl.tensor  # the columns, (1, tile_n)
    batch: tl.tuple  # a coordinate for each further axis
    has_row: tl.tensor  # false past the last row
    has_column: tl.tensor  # false past the last column
    number: tl.tensor = 0  # in the flat kernel alone, each element's number in the order of memory


@triton.jit
def unravel(number: tl.tensor, divisors: tl.tuple, TYPE: tl.constexpr) -> tl.tuple:
    """Take a number apart into coordinates of that type, finest first, as repeated `divmod` would.

    Each division is a multiply and a shift, since a real one takes some twenty instructions.
    """
    coordinates = ()
    for axis in tl.static_range(len(divisors) - 1):
        size, multiplier, shift = divisors[axis]
        quotient = ((number.to(tl.int64) * multiplier) >> shift).to(tl.int32)
        coordinates += ((number - quotient * size).to(TYPE),)
        number = quotient
    return coordinates + (number.to(TYPE),)


@triton.jit
def wait_for_previous_kernel(SPEC: tl.constexpr) -> None:
    """Wait for the previous kernel, before any access to memory, and let the next one start up meanwhile."""
    if SPEC.supports_pdl:
        gdc_wait()
        gdc_launch_dependents()


@triton.constexpr_function
def has(values: tl.constexpr, value: tl.constexpr) -> tl.constexpr:
    """`value in values`, which Triton cannot compile."""
    return value in values


@triton.constexpr_function
def is_read(K: tl.constexpr, FORMULA: tl.constexpr, SPEC: tl.constexpr) -> tl.constexpr:
    """Whether the formula of that name reads operand `K`. With no name, whether it is among `SPEC.inputs`."""
    return K in (SPEC.inputs_of(getattr(SPEC.program, FORMULA)) if FORMULA else SPEC.inputs)


@triton.jit
def locate(strides: tl.tuple, tile: Tile, K: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """The offsets of operand `K`, and their mask. They have length 1 on any axis along which it is constant."""
    OPERAND: tl.constexpr = SPEC.operands[K]
    offsets, mask = tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1)
    if OPERAND.is_contiguous:
        offsets = tile.number
    else:
        at = (tile.i, tile.j) + tile.batch
        for k in tl.static_range(len(OPERAND.axes)):
            # Triton makes wide accesses only where it sees that neighbouring elements are neighbours in memory.
            if has(OPERAND.unit_axes, OPERAND.axes[k]):
                offsets = offsets + at[OPERAND.axes[k]]
            else:
                offsets = offsets + at[OPERAND.axes[k]] * strides[K][OPERAND.axes[k]]
    if has(OPERAND.masked_axes, COLUMNS):
        mask = mask & tile.has_column
    if has(OPERAND.masked_axes, ROWS):
        mask = mask & tile.has_row
    return offsets, mask


@triton.jit
def _finest_first(values: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """For complex128, Triton sees no neighbours on either axis of a tile, and so spreads a warp along the first."""
    if not SPEC.is_column_major:
        values = values.T
    return values


@triton.jit
def _pointers(
    base: tl.tensor, offsets: tl.tensor, K: tl.constexpr, SPEC: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """`base + offsets`, with the hints from which Triton chooses the width of an access and the threads' layout."""
    if SPEC.operands[K].dtype == "complex128":  # a pointer to float64, with a third axis for the parts
        elements = _finest_first(base + 2 * offsets, SPEC)
        pointers = tl.multiple_of(elements[:, :, None] + tl.arange(0, 2)[None, None, :], [16, 16, 16])
    elif ALIGNMENT:
        pointers = tl.multiple_of(base + offsets, [ALIGNMENT, ALIGNMENT])
    elif SPEC.operands[K].is_transposed:
        # This puts neighbouring threads on neighbouring rows. Triton then transposes the tile in shared memory by
        # itself. The rows need not be contiguous: with no alignment known, every access is scalar.
        pointers = tl.max_contiguous(base + offsets, [offsets.shape[0], 1])
    else:
        pointers = base + offsets
    return pointers


@triton.jit
def load_parts(
    base: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    K: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tuple:
    """The parts of operand `K` at those offsets, in that type. They are zeros where the mask is false."""
    pointers = _pointers(base, offsets, K, SPEC, ALIGNMENT)
    if SPEC.operands[K].dtype == "complex128":
        re, im = tl.split(tl.load(pointers, _finest_first(mask, SPEC)[:, :, None], 0))
        parts = _finest_first(re, SPEC).to(TYPE), _finest_first(im, SPEC).to(TYPE)
    elif SPEC.operands[K].dtype == "complex64":  # a pointer to int64, so that one access moves both parts
        bits = tl.load(pointers, mask, 0)
        re, im = bits.to(tl.int32), (bits >> 32).to(tl.int32)
        parts = re.to(tl.float32, bitcast=True).to(TYPE), im.to(tl.float32, bitcast=True).to(TYPE)
    else:
        parts = (tl.load(pointers, mask, 0).to(TYPE),)
    return parts


@triton.jit
def load(base: tl.tensor, strides: tl.tuple, tile: Tile, K: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """The parts of a tile of operand `K`, which starts at `base`."""
    offsets, mask = locate(strides, tile, K, SPEC)
    return load_parts(base, offsets, mask, K, SPEC, SPEC.operands[K].alignment, SPEC.real_type)


@triton.jit
def load_inputs(
    operands: tl.tuple,
    strides: tl.tuple,
    tile: Tile,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr = True,
    FORMULA: tl.constexpr = None,
) -> tl.tuple:
    """For each operand that the formulas read, or just the one that is named, its parts in the arithmetic type.

    The matrix comes as (tile_m, tile_n), `x` as (tile_m, 1), `y` as (1, tile_n), and a number as (1, 1).
    `ALIGNED` says that the tile is made of whole vectors, so that each operand's `alignment` holds.
    """
    inputs = ()
    # Backwards, because Triton computes in the layout of the last load, which should be that of the matrix.
    for k in tl.static_range(len(operands) - 1, -1, -1):
        if SPEC.operands[k].dtype is None:
            parts = (tl.broadcast_to(operands[k], (1, 1)),)
        elif is_read(k, FORMULA, SPEC):
            offsets, mask = locate(strides, tile, k, SPEC)
            if len(SPEC.operands[k].scaled_by):  # if beta is zero, the matrix is not read
                re, im = operands[SPEC.operands[k].scaled_by[0]], operands[SPEC.operands[k].scaled_by[-1]]
                mask = mask & ((tl.broadcast_to(re, (1, 1)) != 0) | (tl.broadcast_to(im, (1, 1)) != 0))
            parts = load_parts(
                operands[k], offsets, mask, k, SPEC, SPEC.operands[k].alignment * ALIGNED, SPEC.real_type
            )
        else:  # no formula reads it, so this only keeps the later operands in their positions
            parts = (operands[k],)
        inputs = (parts,) + inputs
    return inputs


@triton.jit
def store(
    base: tl.tensor,
    strides: tl.tuple,
    tile: Tile,
    parts: tl.tuple,
    K: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr = True,
) -> None:
    """Round the parts to the type of operand `K`, which starts at `base`, and store them to a tile of it."""
    OPERAND: tl.constexpr = SPEC.operands[K]
    offsets, mask = locate(strides, tile, K, SPEC)
    pointers = _pointers(base, offsets, K, SPEC, OPERAND.alignment * ALIGNED)
    if OPERAND.dtype == "complex128":
        mask = _finest_first(mask, SPEC)[:, :, None]
        stored = tl.join(_finest_first(parts[0], SPEC).to(tl.float64), _finest_first(parts[1], SPEC).to(tl.float64))
    elif OPERAND.dtype == "complex64":
        re = parts[0].to(tl.float32).to(tl.uint32, bitcast=True)
        im = parts[1].to(tl.float32).to(tl.int32, bitcast=True)
        stored = re.to(tl.int64) | (im.to(tl.int64) << 32)
    elif SPEC.on_amd and (OPERAND.dtype == "float8_e4m3fn" or OPERAND.dtype == "float8_e5m2"):
        # NVIDIA's conversion saturates by itself. That of gfx12 lets ±Inf through.
        LARGEST: tl.constexpr = 448.0 if OPERAND.dtype == "float8_e4m3fn" else 57344.0
        stored = tl.clamp(parts[0].to(tl.float32), -LARGEST, LARGEST, tl.PropagateNan.ALL).to(base.dtype.element_ty)
    elif OPERAND.itemsize <= 2:
        stored = parts[0].to(tl.float32).to(base.dtype.element_ty)
    else:
        stored = parts[0].to(base.dtype.element_ty)
    tl.store(pointers, stored, mask)


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Ask the L2 cache of an NVIDIA card for the memory around each pointer. A warp is spread along the last axis."""
    code: tl.constexpr = "{ .reg .pred go; setp.ne.b32 go, $2, 0; @go prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(code, "=r,l,r", [pointers.to(tl.int64), mask.to(tl.int32)], tl.int32, False, pack=1)
