"""The symmetric and Hermitian updates: `syr` and `her` of rank 1, and `syr2` and `her2` of rank 2.

The plain update rounds `(alpha*x[i]) * x[j]`, which is not `(alpha*x[j]) * x[i]`. Here the elements (i, j) and (j, i)
go through the same roundings, so a symmetric matrix stays exactly symmetric. A GPU's compiler may fuse a product with
the sum that takes it, and so skip a rounding. So in a kernel each term is the result of a multiply-add, or goes into
one.
"""

from collections.abc import Callable, Sequence
from typing import Any

from geru._base.positions import ALPHA, BETA, OUT, A, X, Y
from geru._ir.functions import scaled
from geru._ir.lowering import Lowering, Number
from geru._ir.pair import Pair
from geru._ir.tape import Value, apply
from geru._ops.operation import BLOCK, FRESH, Call, Operation, Parameter, Parts

_MUST_BE_REAL = "{name} is {dtype}, but must be real for A to stay Hermitian; pass {name}.real"
#: The positions of the operands that a query adds.
_QUERY, _RESULT = OUT + 1, OUT + 2
#: An update of rank 2 takes each vector again, along the other axis of the matrix.
_Y_BY_ROW, _X_BY_COLUMN = OUT + 1, OUT + 2


def syr(
    A: Any, x: Any, alpha: Any = 1.0, *, beta: Any = 1.0, query: Any = None, out: Any = None, backend: str | None = None
) -> Call:
    """Write `beta*A + alpha * x xᵀ` into `A`, or into `out`, and return what was written.

    `A` is square, real or complex, and both triangles are read and written. If it is finite and exactly symmetric,
    it stays so. The other arguments are as in `geru`.

    Args:
        query: `(..., n)`. With it, the call returns the new matrix times `query`, from the same pass and before the
            matrix is rounded. That result is new, and has the type of `x`, or of `A` if complex.
    """
    if query is None:
        return "syr", backend, (A, x, x, alpha, beta, out)
    return "syr query", backend, (A, x, x, alpha, beta, out, query, FRESH)


def her(
    A: Any, x: Any, alpha: Any = 1.0, *, beta: Any = 1.0, query: Any = None, out: Any = None, backend: str | None = None
) -> Call:
    """`syr` for a Hermitian matrix: `beta*A + alpha * x xᴴ`.

    A complex `alpha` or `beta` is a TypeError. `query` is not conjugated.
    """
    if query is None:
        return "her", backend, (A, x, x, alpha, beta, out)
    return "her query", backend, (A, x, x, alpha, beta, out, query, FRESH)


def syr2(
    A: Any, x: Any, y: Any, alpha: Any = 1.0, *, beta: Any = 1.0, out: Any = None, backend: str | None = None
) -> Call:
    """Write `beta*A + alpha * (x yᵀ + y xᵀ)` into `A`, or into `out`, in one pass, and return what was written.

    `A` is as in `syr`, and likewise stays exactly symmetric. The other arguments are as in `geru`.
    """
    return "syr2", backend, (A, x, y, alpha, beta, out, y, x)


def her2(
    A: Any, x: Any, y: Any, alpha: Any = 1.0, *, beta: Any = 1.0, out: Any = None, backend: str | None = None
) -> Call:
    """`syr2` for a Hermitian matrix: `beta*A + alpha * x yᴴ + conj(alpha) * y xᴴ`. A complex `beta` is a TypeError."""
    return "her2", backend, (A, x, y, alpha, beta, out, y, x)


class Symmetric(Operation):
    """What the two ranks share."""

    is_only_arithmetic = True

    def __init__(self, arguments: Callable[..., Call], conjugates: bool, with_real_y: str = "") -> None:
        super().__init__(arguments.__name__, arguments, with_real_y)
        self.conjugates, self._if_complex = conjugates, _MUST_BE_REAL if conjugates else ""

    def returns_matrix(self, parts: Parts) -> bool:
        return "query" not in parts

    def _first_parameters(self, parts: Parts, name_of_y: str, if_alpha_is_complex: str = "") -> list[Parameter]:
        return [
            Parameter("A", ("m", "n"), is_square=BLOCK not in parts),
            Parameter("x", ("m",)),
            Parameter(name_of_y, ("n",)),
            Parameter("alpha", may_be_number=True, if_complex=if_alpha_is_complex),
            Parameter("beta", may_be_number=True, if_complex=self._if_complex),
            Parameter("out", ("m", "n"), types=None, written=True),
        ]

    def _transposed(self, element: Number) -> Number:
        """An element of `vᵀ`, or of `vᴴ`, given that of `v`."""
        return element.conjugate() if self.conjugates else element


class Rank1(Symmetric):
    """Its parts are "query" and `BLOCK`."""

    is_update = True

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        found = self._first_parameters(parts, "x", self._if_complex)
        if parts in (("query",), ("query", BLOCK)):
            return [*found, Parameter("query", ("n",), sums_rows=True), Parameter("the result", ("m",), written=True)]
        return found if parts in ((), (BLOCK,)) else None

    def features(self, parts: Parts) -> dict[str, str]:
        return {"symmetric": "symmetric updates"} | _features_of(parts)

    def lower(self, call: Lowering, parts: Parts) -> Number:
        alpha, x_i, x_j = _balanced(call, X, Y)
        x_j = self._transposed(x_j)
        new = _updated(call, alpha, _commuting_product(x_i, x_j) if call.in_pairs else _product(call, x_i, x_j))
        if "query" in parts:
            call.write_row(_RESULT, call.reduce("sum", new, call.read(_QUERY)))
        return new

    def formula(self, parts: Parts) -> str:
        new = f"beta*A + alpha * x x{'ᴴ' if self.conjugates else 'ᵀ'}"
        return f"T = {new}; return T @ query" if "query" in parts else new


class Rank2(Symmetric):
    """The two terms of the element (i, j) are those of (j, i) in the other order, and a sum of two commutes."""

    is_two_updates = True

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        found = [*self._first_parameters(parts, "y"), Parameter("y", ("m",)), Parameter("x", ("n",))]
        return found if parts in ((), (BLOCK,)) else None

    def features(self, parts: Parts) -> dict[str, str]:
        return {"symmetric-rank-2": "symmetric updates of rank 2"} | _features_of(parts)

    def lower(self, call: Lowering, parts: Parts) -> Number:
        alpha, x_i, y_j, y_i, x_j = _balanced(call, X, Y, _Y_BY_ROW, _X_BY_COLUMN)
        if not call.tape.is_complex:
            return _updated(call, alpha, _unfused_product(call, x_i, y_j) + _unfused_product(call, x_j, y_i))
        # The second term of `her2` needs the conjugate of `alpha`, which it gets if `alpha` goes with `x`.
        first = _product(call, _product(call, alpha, x_i), self._transposed(y_j))
        second = _product(call, self._transposed(_product(call, alpha, x_j)), y_i)
        old = _scaled_matrix(call)
        return (old + (first + second)).unless(alpha.equals(0), old)

    def formula(self, parts: Parts) -> str:
        return "beta*A + alpha * x yᴴ + conj(alpha) * y xᴴ" if self.conjugates else "beta*A + alpha * (x yᵀ + y xᵀ)"


def _features_of(parts: Parts) -> dict[str, str]:
    """A backend with arithmetic of its own knows these operations only without parts."""
    found = {"programs": f"a {parts[0]} of a symmetric update"} if parts else {}
    return found | ({"step": "sums along rows"} if "query" in parts else {})


def _balanced(call: Lowering, *vectors: int) -> list[Number]:
    """`alpha` brought near 1, and then an element of the vector at each position, scaled to make up for that.

    The product of two vectors could overflow or underflow where the term does not. A power of two rounds nothing.
    """
    alpha = call.read(ALPHA)
    root = _near_square_root(alpha, call)
    inverse = apply("rcp", root)
    return [_times(_times(alpha, inverse), inverse), *(_times(call.read(k), root) for k in vectors)]


def _near_square_root(alpha: Number, call: Lowering) -> Value:
    """The power of two at or just below √|alpha|, or 1 if that is not finite."""
    size = apply("max", apply("abs", alpha.re), apply("abs", alpha.im)) if call.in_pairs else apply("abs", alpha)
    if call.for_kernel:  # a GPU's quick `rsqrt` takes a subnormal number for zero
        size = apply("max", size, 2.0**-1022 if call.tape.is_double else 2.0**-126)
    root = size * apply("rsqrt", size)
    return apply("where", (root - root).equals(0), apply("binade", root), 1)


def _times(number: Number, real: Value) -> Number:
    return Pair(number.re * real, number.im * real) if isinstance(number, Pair) else number * real


def _scaled_matrix(call: Lowering) -> Number:
    return call.scaled_matrix() if call.for_kernel else _in_arrays(scaled, call.read(BETA), call.read(A))


def _updated(call: Lowering, alpha: Number, term: Number) -> Number:
    """`beta*A + alpha*term`, where a zero scalar drops what it multiplies."""
    old = _scaled_matrix(call)
    if not call.for_kernel:
        return old + _in_arrays(scaled, alpha, term)
    new = old + alpha * term if call.in_pairs else apply("fma", alpha, term, old)
    return new.unless(alpha.equals(0), old)


def _product(call: Lowering, p: Number, q: Number) -> Number:
    """`p * q`, rounded alike in every element."""
    return p * q if call.for_kernel else _in_arrays(Value.__mul__, p, q)


def _unfused_product(call: Lowering, p: Value, q: Value) -> Value:
    """A real `p * q` that is rounded even if a sum takes it.

    A compiler cannot turn this multiply-add back into a product, because adding 0 changes -0.
    """
    return apply("fma", p, q, 0.0) if call.for_kernel else p * q


def _commuting_product(x: Pair, y: Pair) -> Pair:
    """A fused multiply-add rounds only one of the two products in the imaginary part, so this averages both orders."""
    xy, yx = x * y, y * x
    return Pair(xy.re, (xy.im + yx.im) * 0.5)


def _in_arrays(times: Callable[[Value, Value], Value], factor: Value, value: Value) -> Value:
    """`times(factor, value)` in an array library, rounded alike in every element.

    A library may fuse the operations of a complex product in its vector loop, and not in the loop's tail. With a
    purely real or imaginary factor there is nothing to fuse.
    """
    if not value.tape.is_complex:
        return times(factor, value)
    half = factor * 0.5
    return times(half + half.conjugate(), value) + times(half - half.conjugate(), value)


SYR = Rank1(syr, conjugates=False)
HER = Rank1(her, conjugates=True, with_real_y="syr")
SYR2 = Rank2(syr2, conjugates=False)
HER2 = Rank2(her2, conjugates=True)
