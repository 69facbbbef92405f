"""Loading, combining and storing elements: what the two kernels share.

Triton has no complex type, so every value is a pair `(re, im)`. In a real update nothing reads `im`, and
the compiler drops it. `V` is the `geru.layout.Variant`, and `E` one of its `Element`s.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pair: TypeAlias = tuple[tl.tensor, tl.tensor]


@triton.jit
def _address(base: tl.tensor, offsets: tl.tensor, E: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Pointers for a 2-D block of offsets. Triton makes wide accesses only where it knows the alignment."""
    if E.dtype == "complex128":
        pointers = base + 2 * offsets[:, :, None] + tl.arange(0, 2)[None, None, :]
        pointers = tl.multiple_of(pointers, [16, 16, 16])
    else:
        pointers = base + offsets
        if ALIGNMENT > E.itemsize:
            pointers = tl.multiple_of(pointers, [ALIGNMENT, ALIGNMENT])
    return pointers


@triton.jit
def _lazy_bits(re: tl.tensor, im: tl.tensor, E: tl.constexpr) -> Pair:
    if E.neg:
        re = re * -1.0
    if E.neg != E.conj:
        im = im * -1.0
    return re, im


@triton.jit
def load(
    base: tl.tensor, offsets: tl.tensor, mask: tl.tensor, E: tl.constexpr, V: tl.constexpr, ALIGNMENT: tl.constexpr
) -> Pair:
    """Values in the arithmetic type. Each run of consecutive offsets starts on `ALIGNMENT` bytes."""
    real: tl.constexpr = tl.float64 if V.real == "float64" else tl.float32
    pointers = _address(base, offsets, E, ALIGNMENT)
    if E.dtype == "complex128":
        re, im = tl.split(tl.load(pointers, mask[:, :, None]))
    elif E.dtype == "complex64":
        bits = tl.load(pointers, mask)  # both parts travel in one int64
        re = bits.to(tl.int32).to(tl.float32, bitcast=True)
        im = (bits >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    else:
        re = tl.load(pointers, mask)
        im = tl.zeros(re.shape, real)
    return _lazy_bits(re.to(real), im.to(real), E)


@triton.jit
def store(
    base: tl.tensor, offsets: tl.tensor, value: Pair, mask: tl.tensor, E: tl.constexpr, ALIGNMENT: tl.constexpr
) -> None:
    re, im = _lazy_bits(value[0], value[1], E)
    pointers = _address(base, offsets, E, ALIGNMENT)
    if E.dtype == "complex128":
        tl.store(pointers, tl.join(re, im), mask[:, :, None])
    elif E.dtype == "complex64":
        low, high = re.to(tl.uint32, bitcast=True), im.to(tl.int32, bitcast=True)
        tl.store(pointers, low.to(tl.int64) | (high.to(tl.int64) << 32), mask)
    else:
        tl.store(pointers, re.to(base.dtype.element_ty), mask)


@triton.jit
def scalar(value: Pair, offsets: tl.tensor, mask: tl.tensor, E: tl.constexpr, V: tl.constexpr) -> Pair:
    """`alpha` or `beta`, which arrives as `(re, im)` if it is a number and else as `(pointer,)`."""
    return value if E is None else load(value[0], offsets, mask, E, V, 0)


@triton.jit
def needs_a(beta: Pair, V: tl.constexpr) -> tl.tensor:
    """A zero on the host saves reading `a`. Waiting for one from memory would delay every other call."""
    return ((beta[0] != 0) | (beta[1] != 0)) if V.beta is None else tl.full((), True, tl.int1)


@triton.jit
def _times(p: Pair, q: Pair) -> Pair:
    return p[0] * q[0] - p[1] * q[1], p[0] * q[1] + p[1] * q[0]


@triton.jit
def combine(a: Pair, x: Pair, y: Pair, alpha: Pair, beta: Pair, V: tl.constexpr) -> Pair:
    """`beta*a + alpha*x*y`. Selects, not products, drop a term, so that its NaN and Inf go with it."""
    if V.a.is_complex:
        no_alpha, no_beta = (alpha[0] == 0) & (alpha[1] == 0), (beta[0] == 0) & (beta[1] == 0)
        unit_beta = (beta[0] == 1) & (beta[1] == 0)
        scaled, term = _times(beta, a), _times(_times(alpha, x), y)
        re = tl.where(no_beta, 0.0, tl.where(unit_beta, a[0], scaled[0]))
        im = tl.where(no_beta, 0.0, tl.where(unit_beta, a[1], scaled[1]))
        result = tl.where(no_alpha, re, re + term[0]), tl.where(no_alpha, im, im + term[1])
    else:
        old = tl.where(beta[0] == 0, 0.0, beta[0] * a[0])
        result = tl.where(alpha[0] == 0, old, old + alpha[0] * x[0] * y[0]), a[1]
    return result
