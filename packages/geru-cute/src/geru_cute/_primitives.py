"""The primitives in the DSL. These are plain Python: they run while a kernel is traced, and leave instructions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Float32, Float64, Int64, cute
from cutlass._mlir.dialects import arith, math

from geru.toolkit import Formula

#: The type of a value in memory. The DSL has no complex type, so memory is seen as real parts.
PART_TYPES = {
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": Float32,
    "float64": Float64,
    "complex64": Float32,
    "complex128": Float64,
    "int8": cutlass.Int8,
    "int32": cutlass.Int32,
    "int64": Int64,
}


def _from_mlir(operation: Callable[..., Any]) -> Callable[..., Any]:
    """For what the DSL lacks in some of the versions that we support."""
    return lambda *values: type(values[0])(operation(*(value.ir_value() for value in values)))


def _binade(v: Float64) -> Float64:
    exponent = Int64(arith.bitcast(Int64.mlir_type, v.ir_value())) & Int64(0x7FF << 52)
    return Float64(arith.bitcast(Float64.mlir_type, exponent.ir_value()))


TABLE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": _from_mlir(math.fma),
    "rcp": lambda v: cute.arch.rcp_approx(v) if isinstance(v, Float32) else Float64(1) / v,
    "neg": _from_mlir(arith.negf),
    "abs": _from_mlir(math.absf),
    "min": _from_mlir(arith.minimumf),
    "max": _from_mlir(arith.maximumf),
    "le": operator.le,
    "eq": operator.eq,
    "and": operator.and_,
    "where": lambda condition, p, q: type(p)(cutlass.select_(condition, p, q)),
    "exp2": lambda v: type(v)(cute.math.exp2(v, fastmath=isinstance(v, Float32))),
    "erf": lambda v: type(v)(cute.math.erf(v)),
    "binade": _binade,
}


class Evaluator:
    """Evaluates formulas for one element after another. What elements share is traced only once."""

    def __init__(self, real: str) -> None:
        self._real = PART_TYPES[real]
        self._known: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._table = {name: self._shared(name, function) for name, function in TABLE.items()}
        self._table["const"] = self._shared("const", self._constant)

    def _constant(self, number: float) -> Any:
        # Made in MLIR, since the DSL's own cache of constants confuses 0.0 with -0.0.
        return self._real(arith.constant(self._real.mlir_type, number))

    def _shared(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def shared(*arguments: Any) -> Any:
            key = (name, *map(id, arguments))
            if key not in self._known:
                self._known[key] = (
                    function(*arguments),
                    arguments,
                )  # kept alive, so that their ids stay theirs
            return self._known[key][0]

        return shared

    def __call__(self, formula: Formula, read: Callable[[int, int], Any], totals: Sequence[Any] = ()) -> list[Any]:
        return formula.evaluate(self._table | {"input": read, "total": totals.__getitem__})
