"""Loading and storing a patch: a 2-D block, with a thread's turns down axis 0 and a vector's elements along axis 1.

`V` is the `geru.toolkit.Variant`, and `S` one of its `Slot`s. A patch is given as `(at, elements, turns, run)`:
a coordinate for each axis of the space, which of its elements and which of its turns exist, and, in the
flat walk, each element's number. All of these broadcast against each other.
"""

import operator

import triton
import triton.language as tl

#: Triton 3.6 takes no plain string as a default.
_ALL_INPUTS = tl.constexpr("inputs")


@triton.constexpr_function
def operand(V: tl.constexpr, k: tl.constexpr) -> tl.constexpr:
    return V.slots[k]


@triton.constexpr_function
def _is_among(number: tl.constexpr, owner: tl.constexpr, field: tl.constexpr) -> tl.constexpr:
    return number in operator.attrgetter(field)(owner)


@triton.jit
def _locate(strides: tl.tuple, patch: tl.tuple, S: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tuple:
    """Offsets and a mask, which have length 1 along any axis where the operand is constant."""
    at, elements, turns, run = patch
    offsets, mask = tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1)
    if ALIGNMENT and S.is_run:
        offsets = run[0]
    else:
        for axis in tl.static_range(len(at)):
            # Triton makes wide accesses only where it sees that neighbouring elements are neighbours in memory.
            if axis == 0 and (ALIGNMENT or S.has_unit_stride):
                offsets = offsets + at[0]
            elif _is_among(axis, S, "axes"):
                offsets = offsets + at[axis] * strides[axis]
    if S.by_lane:
        mask = mask & elements
    if S.by_turn:
        mask = mask & turns
    return offsets, mask


@triton.jit
def _pointers(
    base: tl.tensor, offsets: tl.tensor, mask: tl.tensor, S: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tuple:
    """The pointers and their mask. For wide accesses, Triton must also know where a run of neighbours starts.

    It has no complex type: complex64 travels as an int64, and complex128 gets a third axis for its parts. Its first two
    are then swapped, since Triton sees no neighbours on either, and so spreads a warp along the first.
    """
    if S.dtype == "complex128":
        pointers = tl.multiple_of((base + 2 * offsets).T[:, :, None] + tl.arange(0, 2)[None, None, :], [16, 16, 16])
        mask = mask.T[:, :, None]
    elif ALIGNMENT:
        pointers = tl.multiple_of(base + offsets, [ALIGNMENT, ALIGNMENT])
    elif S.crosswise_pitch:
        # This spreads a warp down the rows, and Triton then exchanges the elements in shared memory by itself. The rows
        # need not really be contiguous: with no alignment known, every access stays one element.
        pointers = tl.max_contiguous(base + offsets, [offsets.shape[0], 1])
    else:
        pointers = base + offsets
    return pointers, mask


@triton.jit
def moved(matrix: tl.tensor, elements: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A pointer into the matrix, so many elements on. Those of complex128 count float64 values."""
    return matrix + elements * (2 if operand(V, 0).dtype == "complex128" else 1)


@triton.jit
def fetch(
    arguments: tl.tuple,
    strides: tl.tuple,
    patch: tl.tuple,
    V: tl.constexpr,
    WIDE: tl.constexpr,
    WANTED: tl.constexpr = _ALL_INPUTS,
) -> tl.tuple:
    """For each operand, the parts of its values in the arithmetic type.

    `WIDE` says that the patch is of vectors, and `WANTED` names the attribute of `V` that lists the arrays to load.
    """
    inputs = ()
    # Backwards, because Triton computes in the layout of the last load, which should be that of the matrix.
    for k in tl.static_range(len(arguments) - 1, -1, -1):
        if operand(V, k).dtype is None:
            inputs = ((tl.broadcast_to(arguments[k], (1, 1)),),) + inputs
        elif not _is_among(k, V, WANTED):
            inputs = ((arguments[k],),) + inputs
        else:
            inputs = (load_operand(arguments, k, strides[k], patch, operand(V, k), V, WIDE),) + inputs
    return inputs


@triton.jit
def load_operand(
    arguments: tl.tuple,
    k: tl.constexpr,
    strides: tl.tuple,
    patch: tl.tuple,
    S: tl.constexpr,
    V: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    real: tl.constexpr = tl.float64 if V.real == "float64" else tl.float32
    offsets, mask = _locate(strides, patch, S, S.alignment * WIDE)
    if len(S.scaled_by):
        re, im = arguments[S.scaled_by[0]], arguments[S.scaled_by[len(S.scaled_by) - 1]]
        mask = mask & ((tl.broadcast_to(re, (1, 1)) != 0) | (tl.broadcast_to(im, (1, 1)) != 0))
    return load_parts(arguments[k], offsets, mask, S, S.alignment * WIDE, real)


@triton.jit
def load_parts(
    base: tl.tensor, offsets: tl.tensor, mask: tl.tensor, S: tl.constexpr, ALIGNMENT: tl.constexpr, real: tl.constexpr
) -> tl.tuple:
    """The real and any imaginary parts, in that type. They are zeros where the mask is false."""
    pointers, mask = _pointers(base, offsets, mask, S, ALIGNMENT)
    stored = tl.load(pointers, mask, 0)
    if S.dtype == "complex128":
        re, im = tl.split(stored)
        parts = re.T.to(real), im.T.to(real)
    elif S.dtype == "complex64":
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
    patch: tl.tuple,
    parts: tl.tuple,
    S: tl.constexpr,
    V: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    offsets, mask = _locate(strides, patch, S, S.alignment * WIDE)
    pointers, mask = _pointers(base, offsets, mask, S, S.alignment * WIDE)
    if S.dtype == "complex128":
        stored = tl.join(parts[0].T.to(tl.float64), parts[1].T.to(tl.float64))
    elif S.dtype == "complex64":
        re, im = (
            parts[0].to(tl.float32).to(tl.uint32, bitcast=True),
            parts[1].to(tl.float32).to(tl.int32, bitcast=True),
        )
        stored = re.to(tl.int64) | (im.to(tl.int64) << 32)
    elif V.on_amd and (S.dtype == "float8_e4m3fn" or S.dtype == "float8_e5m2"):
        # NVIDIA's conversion saturates by itself. That of gfx12 lets ±Inf through.
        LARGEST: tl.constexpr = 448.0 if S.dtype == "float8_e4m3fn" else 57344.0
        stored = tl.clamp(parts[0].to(tl.float32), -LARGEST, LARGEST, tl.PropagateNan.ALL).to(base.dtype.element_ty)
    elif S.itemsize <= 2:
        stored = parts[0].to(tl.float32).to(base.dtype.element_ty)
    else:
        stored = parts[0].to(base.dtype.element_ty)
    tl.store(pointers, stored, mask)
