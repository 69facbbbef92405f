"""The elementwise steps of an epilogue. Each takes the value so far, then its operands."""

import inspect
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
    return functions.rectified(v)


@_step
def gelu(v: Value) -> Value:
    return functions.times_normal_cdf(_finite_below(v))


@_step
def gelu_tanh(v: Value) -> Value:
    return functions.times_tanh_cdf(_finite_below(v))


@_step
def silu(v: Value) -> Value:
    return functions.times_sigmoid(_finite_below(v))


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
