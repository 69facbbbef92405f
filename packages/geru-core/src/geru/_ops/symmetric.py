"""The symmetric and Hermitian updates, `beta*A + alpha * x xᵀ` and `beta*A + alpha * x xᴴ`.

The plain update rounds `(alpha*x[i]) * x[j]`, which is not `(alpha*x[j]) * x[i]`. Here the elements (i, j) and (j, i)
go through the same roundings, so a symmetric matrix stays exactly symmetric.
"""

from collections.abc import Callable, Sequence
from typing import Any

from geru._base.positions import ALPHA, BETA, A, X, Y
from geru._ir.functions import scaled
from geru._ir.lowering import Lowering, Number
from geru._ir.pair import Pair
from geru._ir.tape import Value, apply
from geru._ops.operation import Call, Operation, Parameter, Parts

_MUST_BE_REAL = "{name} is {dtype}, but must be real for A to stay Hermitian; pass {name}.real"


def syr(A: Any, x: Any, alpha: Any = 1.0, *, beta: Any = 1.0, out: Any = None, backend: str | None = None) -> Call:
    """Write `beta*A + alpha * x xᵀ` into `A`, or into `out`, and return what was written.

    `A` is square, real or complex, and both triangles are read and written. If it is finite and exactly symmetric,
    it stays so. The arguments are as in `geru`.
    """
    return "syr", backend, (A, x, x, alpha, beta, out)


def her(A: Any, x: Any, alpha: Any = 1.0, *, beta: Any = 1.0, out: Any = None, backend: str | None = None) -> Call:
    """`syr` for a Hermitian matrix: `beta*A + alpha * x xᴴ`. A complex `alpha` or `beta` is a TypeError."""
    return "her", backend, (A, x, x, alpha, beta, out)


class Symmetric(Operation):
    is_update = True
    is_only_arithmetic = True

    def __init__(self, arguments: Callable[..., Call], conjugates: bool) -> None:
        super().__init__(arguments.__name__, arguments, with_real_y="syr")
        self.conjugates = conjugates

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        if parts:
            return None
        if_complex = _MUST_BE_REAL if self.conjugates else ""
        return [
            Parameter("A", ("m", "n"), is_square=True),
            Parameter("x", ("m",)),
            Parameter("x", ("n",)),
            Parameter("alpha", may_be_number=True, if_complex=if_complex),
            Parameter("beta", may_be_number=True, if_complex=if_complex),
            Parameter("out", ("m", "n"), types=None, written=True),
        ]

    def features(self, parts: Parts) -> dict[str, str]:
        return {"symmetric": "symmetric updates"}

    def lower(self, call: Lowering, parts: Parts) -> Number:
        alpha, x = call.read(ALPHA), call.read(X)
        y = call.read(Y).conjugate() if self.conjugates else call.read(Y)
        # `x * y` alone could overflow or underflow where the term does not. Moving a power of two rounds nothing.
        root = _near_square_root(alpha, call)
        inverse = apply("rcp", root)
        alpha, x, y = _times(_times(alpha, inverse), inverse), _times(x, root), _times(y, root)
        if not call.for_kernel:
            return _product(call.read(BETA), call.read(A)) + _product(alpha, _product(x, y, drops_at_zero=False))
        old = call.scaled_matrix()
        new = old + alpha * _commuting_product(x, y) if call.in_pairs else apply("fma", alpha, x * y, old)
        return new.unless(alpha.equals(0), old)

    def formula(self, parts: Parts) -> str:
        return f"beta*A + alpha * x x{'ᴴ' if self.conjugates else 'ᵀ'}"


def _near_square_root(alpha: Number, call: Lowering) -> Value:
    """The power of two at or just below √|alpha|, or 1 if that is not finite."""
    size = apply("max", apply("abs", alpha.re), apply("abs", alpha.im)) if call.in_pairs else apply("abs", alpha)
    if call.for_kernel:  # a GPU's quick `rsqrt` takes a subnormal number for zero
        size = apply("max", size, 2.0**-1022 if call.tape.is_double else 2.0**-126)
    root = size * apply("rsqrt", size)
    return apply("where", (root - root).equals(0), apply("binade", root), 1)


def _times(number: Number, real: Value) -> Number:
    return Pair(number.re * real, number.im * real) if isinstance(number, Pair) else number * real


def _commuting_product(x: Pair, y: Pair) -> Pair:
    """A fused multiply-add rounds only one of the two products in the imaginary part, so this averages both orders."""
    xy, yx = x * y, y * x
    return Pair(xy.re, (xy.im + yx.im) * 0.5)


def _product(factor: Value, value: Value, drops_at_zero: bool = True) -> Value:
    """`factor * value` in an array library, rounded alike in every element.

    A library may fuse the operations of a complex product in its vector loop, and not in the loop's tail. With a
    purely real or imaginary factor there is nothing to fuse.
    """
    times = scaled if drops_at_zero else Value.__mul__
    if not value.tape.is_complex:
        return times(factor, value)
    half = factor * 0.5
    return times(half + half.conjugate(), value) + times(half - half.conjugate(), value)


SYR = Symmetric(syr, conjugates=False)
HER = Symmetric(her, conjugates=True)
