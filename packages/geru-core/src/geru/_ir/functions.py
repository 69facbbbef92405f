"""Functions built from the primitives."""

import math
from collections.abc import Sequence
from typing import Any

from geru._base.locks import preparing
from geru._ir.tape import Value, apply, derived

SIGMOID_SCALE = -math.log2(math.e)
# For each narrow floating type: its largest number, its smallest normal one, and the spacing of its numbers at 1.
_NARROW = {
    "float8_e4m3fn": (448.0, 2.0**-6, 2.0**-3),
    "float8_e5m2": (57344.0, 2.0**-14, 2.0**-2),
    "float16": (65504.0, 2.0**-14, 2.0**-10),
    "bfloat16": (255 * 2.0**120, 2.0**-126, 2.0**-7),
}


@derived
def scaled(beta: Any, a: Any) -> Any:
    """`beta * a`. A select, not the product, drops the term at zero, so that its NaN and Inf go with it."""
    return scaled_if_loaded(beta, a.unless(beta.equals(0), 0))


def scaled_if_loaded(beta: Any, a: Any) -> Any:
    """`scaled`, for an `a` that reads as zeros where `beta` is zero."""
    # A complex 1 times Inf would make a NaN.
    return (beta * a).unless(beta.equals(1), a) if beta.tape.is_complex else beta * a


@derived
def add_outer(old: Any, alpha: Any, x: Any, y: Any) -> Any:
    """`old + alpha*x*y`, or exactly `old` where `alpha` is zero."""
    dropped = alpha.equals(0)
    if old.tape.is_complex:
        return (old + alpha * x * y).unless(dropped, old)
    # Selecting the factors is cheaper, as many elements share each. Adding -0 changes nothing, not even -0.
    return apply("fma", (alpha * x).unless(dropped, -0.0), y.unless(dropped, 0), old)


def add_product(old: Any, x: Any, y: Any) -> Any:
    """`old + x*y`, in one instruction if it is real."""
    return old + x * y if old.tape.is_complex or old.tape.natives else apply("fma", x, y, old)


def clamped(v: Value, low: Value | float, high: Value | float) -> Value:
    return apply("min", apply("max", v, low), high)


def quotient(v: Value, divisor: Value) -> Value:
    """`v / divisor`, where 0 / 0 is 0, for a divisor that many elements share.

    A GPU's division is a long routine, and longer still for a zero. One reciprocal and a correction by the
    exact residual (Markstein, 1990) give the same rounding, except close to underflow.
    """
    if "quotient" in v.tape.natives:  # which is plain division
        return apply("quotient", v, divisor.unless(apply("and", v.equals(0), divisor.equals(0)), 1))
    one, huge = v.tape.record("const", 1.0), 2.0 ** (1023 if v.tape.is_double else 127)
    size = apply("abs", divisor)
    boost = one.unless(size <= 2.0**-100, 2.0**64).unless(apply("le", 2.0**100, size), 2.0**-64)  # keeps 1/x normal
    # Dividing by zero becomes two huge factors: 0 stays 0 and the rest overflow, with no test on each element.
    boost = boost.unless(divisor.equals(0), huge)
    v, divisor = v * boost, divisor * boost
    reciprocal = clamped(apply("div", one, divisor), -huge, huge)
    guess = v * reciprocal
    better = apply("fma", apply("fma", -guess, divisor, v), reciprocal, guess)
    # The correction would turn an infinite guess into NaN, and -0 into 0.
    return guess.unless(apply("le", 2.0**-126, apply("abs", better)), better)


@derived
def gate(w: Value) -> Value:
    """`1 / (1 + 2**w)`: the sigmoid of `w / SIGMOID_SCALE`. A caller can often fold that factor into one of its own."""
    return apply("rcp", apply("exp2", w) + 1)


@derived
def exp(v: Value) -> Value:
    return apply("exp2", v * -SIGMOID_SCALE)


@derived
def sigmoid(v: Value) -> Value:
    return gate(v * SIGMOID_SCALE)


@derived
def rectified(v: Value) -> Value:
    return v.unless(v <= 0, 0)


@derived
def times_sigmoid(v: Value) -> Value:
    return v * sigmoid(v)


@derived
def times_normal_cdf(v: Value) -> Value:
    return v * apply("fma", apply("erf", v * math.sqrt(0.5)), 0.5, 0.5)


@derived
def times_tanh_cdf(v: Value) -> Value:
    """`(1 + tanh(u)) / 2` is `sigmoid(2u)`, which is half the work."""
    slope = 2 * math.sqrt(2 / math.pi) * SIGMOID_SCALE
    return v * gate(v * apply("fma", v * v, slope * 0.044715, slope))


def _polynomial(coefficients: Sequence[float], v: Value) -> Value:
    """The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = apply("fma", total, v, coefficient)
    return total


@derived
def softplus(v: Value) -> Value:
    """`max(v, 0) + log(1 + t)`, with `t = exp(-|v|)`.

    A GPU's quick logarithm has few right digits near 1, which is where a slow decay needs them. So this sums the
    series of `2 atanh(s)`, with `s = t / (2 + t)`. As `s` is at most a third, each term is a ninth of the last or less.
    """
    t = apply("exp2", apply("abs", v) * SIGMOID_SCALE)
    s = t * apply("rcp", t + 2)
    series = [2 / (2 * k + 1) for k in range(16 if v.tape.is_double else 7)]
    return apply("fma", s, _polynomial(series, s * s), apply("max", v, 0))


@derived
def tanh(v: Value) -> Value:
    """Near 0, where `2*sigmoid(2v) - 1` loses digits, Lambert's v / (1 + v² / (3 + v² / (5 + ...)))."""
    with preparing:
        from numpy.polynomial import Polynomial

    depth = 9 if v.tape.is_double else 5
    above, below = Polynomial([2 * depth + 1]), Polynomial([1])
    for odd in range(2 * depth - 1, 0, -2):
        above, below = odd * above + Polynomial([0, 1]) * below, above
    square, lead = v * v, above.coef[0]
    near = v * _polynomial((below / lead).coef, square) * apply("rcp", _polynomial((above / lead).coef, square))
    return apply("fma", gate(v * (2 * SIGMOID_SCALE)), 2, -1).unless(square <= 1, near)


@derived
def rint(v: Value) -> Value:
    """The nearest integer, ties to even, for |v| below 2²². The sum has no room for a fraction."""
    shift = 1.5 * 2.0 ** (52 if v.tape.is_double else 23)
    rounded = (v + shift) - shift
    return rounded.unless(rounded.equals(0), v * 0)  # keeps the sign of a zero


def storable(v: Value, dtype: str) -> Value:
    """A value that a plain cast to `dtype` rounds as `v` should be: once.

    Casts from float64 to the narrow types go by way of float32, so there the rounding is done here.
    """
    if dtype == "int8":
        return apply("where", v.equals(v), rint(v), 0)
    if not v.tape.is_double or dtype not in _NARROW:
        return v
    _, smallest, eps = _NARROW[dtype]
    spacing = clamped(apply("binade", v), smallest, 2.0**128) * eps
    return rint(apply("div", v, spacing)) * spacing


def saturated(v: Value, dtype: str) -> Value:
    return clamped(v, -128, 127) if dtype == "int8" else clamped(v, -_NARROW[dtype][0], _NARROW[dtype][0])
