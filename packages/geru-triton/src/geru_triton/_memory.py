"""Loading and storing a tile, which is a 2-D tensor with its rows on axis 0 and its columns on axis 1.

A tile is given as `(at, has_column, has_row, numbers)`: a coordinate for each of the kernel's axes, the masks of the
columns and of the rows that exist, and, in the flat kernel, each element's number. All of these broadcast against each
other. `SPEC` is a `geru.toolkit.KernelSpec`, and `TENSOR` one of its `TensorSpec`s.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def tensor_spec(SPEC: tl.constexpr, k: tl.constexpr) -> tl.constexpr:
    """Triton 3.6 can pass an object to a function only as a constexpr, which this makes of it."""
    return SPEC.tensors[k]


@triton.constexpr_function
def _varies_on(TENSOR: tl.constexpr, axis: tl.constexpr) -> tl.constexpr:
    return axis in TENSOR.axes


@triton.constexpr_function
def _is_wanted(k: tl.constexpr, SPEC: tl.constexpr, WANTED: tl.constexpr) -> tl.constexpr:
    return k in (SPEC.inputs if WANTED is None else WANTED)


@triton.jit
def _locate(strides: tl.tuple, tile: tl.tuple, TENSOR: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tuple:
    """Offsets and a mask, which have length 1 along any axis where the operand is constant."""
    at, has_column, has_row, numbers = tile
    offsets, mask = tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1)
    if ALIGNMENT and TENSOR.is_contiguous:
        offsets = numbers[0]
    else:
        for axis in tl.static_range(len(at)):
            # Triton makes wide accesses only where it sees that neighbouring elements are neighbours in memory.
            if axis == 0 and (ALIGNMENT or TENSOR.has_unit_stride):
                offsets = offsets + at[0]
            elif _varies_on(TENSOR, axis):
                offsets = offsets + at[axis] * strides[axis]
    if TENSOR.per_element:
        mask = mask & has_column
    if TENSOR.per_row:
        mask = mask & has_row
    return offsets, mask


@triton.jit
def _pointers(
    base: tl.tensor, offsets: tl.tensor, mask: tl.tensor, TENSOR: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tuple:
    """The pointers and their mask. For wide accesses, Triton must also be told their alignment.

    It has no complex type: complex64 travels as an int64, and complex128 gets a third axis for its parts. Its first two
    are then swapped, since Triton sees no neighbours on either, and so spreads a warp along the first.
    """
    if TENSOR.dtype == "complex128":
        pointers = tl.multiple_of((base + 2 * offsets).T[:, :, None] + tl.arange(0, 2)[None, None, :], [16, 16, 16])
        mask = mask.T[:, :, None]
    elif ALIGNMENT:
        pointers = tl.multiple_of(base + offsets, [ALIGNMENT, ALIGNMENT])
    elif TENSOR.shared_pitch:
        # For a transposed operand, this puts neighbouring threads on neighbouring rows. Triton then transposes the tile
        # in shared memory by itself. The rows need not be contiguous: with no alignment known, every access is scalar.
        pointers = tl.max_contiguous(base + offsets, [offsets.shape[0], 1])
    else:
        pointers = base + offsets
    return pointers, mask


@triton.jit
def moved(matrix: tl.tensor, elements: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A pointer into the matrix, so many elements on. A pointer to complex128 counts float64 values."""
    return matrix + elements * (2 if tensor_spec(SPEC, 0).dtype == "complex128" else 1)


@triton.jit
def fetch(
    operands: tl.tuple,
    strides: tl.tuple,
    tile: tl.tuple,
    SPEC: tl.constexpr,
    WIDE: tl.constexpr,
    WANTED: tl.constexpr = None,
) -> tl.tuple:
    """For each operand, the parts of its values in the arithmetic type.

    `WIDE` says that the tile is made of whole vectors, so that each operand's `alignment` holds. `WANTED` has the
    positions of the arrays to load, by default all that the program reads.
    """
    inputs = ()
    # Backwards, because Triton computes in the layout of the last load, which should be that of the matrix.
    for k in tl.static_range(len(operands) - 1, -1, -1):
        if tensor_spec(SPEC, k).dtype is None:
            inputs = ((tl.broadcast_to(operands[k], (1, 1)),),) + inputs
        elif not _is_wanted(k, SPEC, WANTED):
            inputs = ((operands[k],),) + inputs
        else:
            inputs = (load_operand(operands, k, strides[k], tile, tensor_spec(SPEC, k), SPEC, WIDE),) + inputs
    return inputs


@triton.jit
def load_operand(
    operands: tl.tuple,
    k: tl.constexpr,
    strides: tl.tuple,
    tile: tl.tuple,
    TENSOR: tl.constexpr,
    SPEC: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    real: tl.constexpr = tl.float64 if SPEC.real == "float64" else tl.float32
    offsets, mask = _locate(strides, tile, TENSOR, TENSOR.alignment * WIDE)
    if len(TENSOR.scaled_by):
        re, im = operands[TENSOR.scaled_by[0]], operands[TENSOR.scaled_by[len(TENSOR.scaled_by) - 1]]
        mask = mask & ((tl.broadcast_to(re, (1, 1)) != 0) | (tl.broadcast_to(im, (1, 1)) != 0))
    return load_parts(operands[k], offsets, mask, TENSOR, TENSOR.alignment * WIDE, real)


@triton.jit
def load_parts(
    base: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    TENSOR: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    real: tl.constexpr,
) -> tl.tuple:
    """The real and any imaginary parts, in that type. They are zeros where the mask is false."""
    pointers, mask = _pointers(base, offsets, mask, TENSOR, ALIGNMENT)
    stored = tl.load(pointers, mask, 0)
    if TENSOR.dtype == "complex128":
        re, im = tl.split(stored)
        parts = re.T.to(real), im.T.to(real)
    elif TENSOR.dtype == "complex64":
        re, im = stored.to(tl.int32), (stored >> 32).to(tl.int32)
        parts = re.to(tl.float32, bitcast=True).to(real), im.to(tl.float32, bitcast=True).to(real)
    else:
        parts = (stored.to(real),)
    return parts


@triton.jit
def prefetch(base: tl.tensor, strides: tl.tuple, at: tl.tuple, mask: tl.tensor) -> None:
    """Ask L2 for the memory around each element."""
    for axis in tl.static_range(len(at)):
        base += at[axis] * strides[axis]
    code: tl.constexpr = "{ .reg .pred go; setp.ne.b32 go, $2, 0; @go prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(code, "=r,l,r", [base.to(tl.int64), mask.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def store(
    base: tl.tensor,
    strides: tl.tuple,
    tile: tl.tuple,
    parts: tl.tuple,
    TENSOR: tl.constexpr,
    SPEC: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    offsets, mask = _locate(strides, tile, TENSOR, TENSOR.alignment * WIDE)
    pointers, mask = _pointers(base, offsets, mask, TENSOR, TENSOR.alignment * WIDE)
    if TENSOR.dtype == "complex128":
        stored = tl.join(parts[0].T.to(tl.float64), parts[1].T.to(tl.float64))
    elif TENSOR.dtype == "complex64":
        re, im = (
            parts[0].to(tl.float32).to(tl.uint32, bitcast=True),
            parts[1].to(tl.float32).to(tl.int32, bitcast=True),
        )
        stored = re.to(tl.int64) | (im.to(tl.int64) << 32)
    elif SPEC.on_amd and (TENSOR.dtype == "float8_e4m3fn" or TENSOR.dtype == "float8_e5m2"):
        # NVIDIA's conversion saturates by itself. That of gfx12 lets ±Inf through.
        LARGEST: tl.constexpr = 448.0 if TENSOR.dtype == "float8_e4m3fn" else 57344.0
        stored = tl.clamp(parts[0].to(tl.float32), -LARGEST, LARGEST, tl.PropagateNan.ALL).to(base.dtype.element_ty)
    elif TENSOR.itemsize <= 2:
        stored = parts[0].to(tl.float32).to(base.dtype.element_ty)
    else:
        stored = parts[0].to(base.dtype.element_ty)
    tl.store(pointers, stored, mask)
