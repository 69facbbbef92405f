"""Core's primitives on LLVM's vectors. LLVM maps a vector of any length onto the registers that the processor has."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

#: An LLVM value.
Vector = Any

FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
INT8, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))


def filled(like: Vector, value: float, element: Any = None) -> Vector:
    """A constant of the same length, and by default of the same type."""
    element = element or like.type.element
    return ir.Constant(of(like, element), [ir.Constant(element, value)] * like.type.count)


@functools.lru_cache(maxsize=1024)
def _mask(elements: tuple[int, ...]) -> Vector:
    """The mask of a shuffle. It is cached, because building these is a slow part of compiling."""
    return ir.Constant(ir.VectorType(INT32, len(elements)), list(elements))


def of(like: Vector, element: Any) -> Any:
    """The type of a vector of that length."""
    return ir.VectorType(element, like.type.count)


class Primitives:
    """Each writes its instructions with `builder`. All of their arguments are vectors of one length."""

    def __init__(self, builder: Any, real: str) -> None:
        self.builder, self._is_double = builder, real == "float64"
        self._integer, self._mantissa, self._bias = (INT64, 52, 1023) if self._is_double else (INT32, 23, 127)

    def table(self) -> dict[str, Callable[..., Vector]]:
        b = self.builder
        return {
            "add": b.fadd,
            "sub": b.fsub,
            "mul": b.fmul,
            "div": b.fdiv,
            "neg": b.fneg,
            "abs": functools.partial(self.intrinsic, "fabs"),
            "fma": self.fma,
            "min": self.min,
            "max": self.max,
            "le": functools.partial(self._condition, "<="),
            "eq": functools.partial(self._condition, "=="),
            "and": b.and_,
            "where": self._where,
            "rcp": self.rcp,
            "rsqrt": lambda v: self.rcp(self.intrinsic("sqrt", v)),
            "exp2": self.exp2,
            "erf": self.erf,
            "binade": self.binade,
        }

    def picked(self, v: Vector, elements: Sequence[int], other: Vector = None) -> Vector:
        """Those elements of `v`. Numbers past its end are those of `other`."""
        return self.builder.shuffle_vector(v, v if other is None else other, _mask(tuple(elements)))

    def intrinsic(self, name: str, *arguments: Vector) -> Vector:
        kind = arguments[0].type
        signature = ir.FunctionType(kind, [kind] * len(arguments))
        full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        return self.builder.call(self.builder.module.declare_intrinsic(full_name, fnty=signature), arguments)

    def _condition(self, comparison: str, p: Vector, q: Vector) -> Vector:
        """Integers of all ones or all zeros. LLVM would build a vector of single bits anew in every step of a loop."""
        return self.builder.sext(self.builder.fcmp_ordered(comparison, p, q), of(p, self._integer))

    def _where(self, condition: Vector, p: Vector, q: Vector) -> Vector:
        b = self.builder
        chosen = b.or_(b.and_(condition, self._bits(p)), b.and_(b.not_(condition), self._bits(q)))
        return b.bitcast(chosen, p.type)

    def fma(self, p: Vector, q: Vector, r: Vector) -> Vector:
        return self.intrinsic("fma", p, q, r)

    def rcp(self, v: Vector) -> Vector:
        return self.builder.fdiv(filled(v, 1), v)

    def binade(self, v: Vector) -> Vector:
        exponent_bits = filled(v, (2 * self._bias + 1) << self._mantissa, self._integer)
        return self.builder.bitcast(self.builder.and_(self._bits(v), exponent_bits), v.type)

    def min(self, p: Vector, q: Vector) -> Vector:
        return self._chosen("<", p, q)

    def max(self, p: Vector, q: Vector) -> Vector:
        return self._chosen(">", p, q)

    def _chosen(self, comparison: str, p: Vector, q: Vector) -> Vector:
        """The first select is one instruction on x86, and gives `p` if either is NaN."""
        b = self.builder
        chosen = b.select(b.fcmp_ordered(comparison, q, p), q, p)
        return chosen if isinstance(q, ir.Constant) else b.select(b.fcmp_unordered("uno", q, q), q, chosen)

    def _bits(self, v: Vector) -> Vector:
        return self.builder.bitcast(v, of(v, self._integer))

    def _polynomial(self, coefficients: Sequence[float], v: Vector) -> Vector:
        """The constant term comes first."""
        total = filled(v, coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.fma(total, v, filled(v, coefficient))
        return total

    def exp2(self, v: Vector) -> Vector:
        """2ⁿ for the nearest integer n, times Taylor's series for the rest. libm would take one element at a time."""
        b, limit = self.builder, 2 * self._bias - 4
        v, shift = self.min(self.max(v, filled(v, -limit)), filled(v, limit)), filled(v, 1.5 * 2**self._mantissa)
        shifted = b.fadd(v, shift)  # which has no room for a fraction, so its last bits are n
        series = [math.log(2) ** k / math.factorial(k) for k in range(14 if self._is_double else 8)]
        result = self._polynomial(series, b.fsub(v, b.fsub(shifted, shift)))
        n = b.sub(self._bits(shifted), self._bits(shift))
        half = b.ashr(n, filled(n, 1))
        for exponent in (half, b.sub(n, half)):  # two factors reach the subnormal numbers and Inf
            power = b.shl(b.add(exponent, filled(n, self._bias)), filled(n, self._mantissa))
            result = b.fmul(result, b.bitcast(power, v.type))
        return result

    def erf(self, v: Vector) -> Vector:
        """`1 - exp(-v²) p(u)`. Its error is a few eps of 1, not of a small result. That is all that gelu needs."""
        b, (limit, degree) = self.builder, (6.0, 19) if self._is_double else (4.0, 8)
        size = self.min(self.intrinsic("fabs", v), filled(v, limit))
        slope, offset, coefficients = _erfc_fit(limit, degree)
        u = self.fma(self.rcp(b.fadd(size, filled(v, 2))), filled(v, slope), filled(v, offset))
        bell = self.exp2(b.fmul(b.fmul(size, size), filled(v, -math.log2(math.e))))
        return self.intrinsic("copysign", self.fma(b.fneg(bell), self._polynomial(coefficients, u), filled(v, 1)), v)


@functools.cache
def _erfc_fit(limit: float, degree: int) -> tuple[float, float, list[float]]:
    """`erfc(v) exp(v²)` is nearly a straight line in `u = slope / (v + 2) + offset`, which runs from 1 to -1."""
    from numpy.polynomial import chebyshev

    slope = 2 / (1 / 2 - 1 / (limit + 2))
    offset = 1 - slope / 2

    def wanted(points: Any) -> Any:
        return [math.erfc(v) * math.exp(v * v) for v in slope / (points - offset) - 2]

    return slope, offset, chebyshev.cheb2poly(chebyshev.chebinterpolate(wanted, degree)).tolist()
