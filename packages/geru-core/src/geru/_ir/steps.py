"""The elementwise steps of an epilogue. Each takes the value so far, then its operands."""

import inspect
import math
from collections.abc import Callable

from geru._ir import functions
from geru._ir.tape import Value, apply

STEPS: dict[str, Callable[..., Value]] = {}


def _step(function: Callable[..., Value]) -> Callable[..., Value]:
    STEPS[function.__name__] = function
    return function


def operands_of(step: str) -> list[str]:
    return list(inspect.signature(STEPS[step]).parameters)[1:]


def _finite_below(v: Value) -> Value:
    """A gate is exactly 0 long before -1e4. Stopping there keeps -Inf times that 0 from making a NaN."""
    return apply("max", v, -1e4)


@_step
def scale(v: Value, s: Value) -> Value:
    return v * s


@_step
def bias(v: Value, b: Value) -> Value:
    return v + b


@_step
def residual(v: Value, r: Value) -> Value:
    return v + r


@_step
def relu(v: Value) -> Value:
    return v.unless(v <= 0, 0)


@_step
def gelu(v: Value) -> Value:
    v = _finite_below(v)
    return v * apply("fma", apply("erf", v * math.sqrt(0.5)), 0.5, 0.5)


@_step
def gelu_tanh(v: Value) -> Value:
    """`(1 + tanh(u)) / 2` is `sigmoid(2u)`, which is half the work."""
    v, slope = _finite_below(v), 2 * math.sqrt(2 / math.pi) * functions.SIGMOID_SCALE
    return v * functions.gate(v * apply("fma", v * v, slope * 0.044715, slope))


@_step
def silu(v: Value) -> Value:
    v = _finite_below(v)
    return v * functions.sigmoid(v)


@_step
def tanh(v: Value) -> Value:
    return functions.tanh(v)


@_step
def clamp(v: Value, low: Value, high: Value) -> Value:
    return functions.clamped(v, low, high)


@_step
def quantize(v: Value, scale: Value) -> Value:
    """The lowering saturates and rounds, since it knows the type of `out`."""
    return functions.quotient(v, scale)
