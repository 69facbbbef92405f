"""The primitives in the DSL. These are plain Python: they run while a kernel is traced, and leave instructions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Float32, Float64, Int32, Int64, cute
from cutlass._mlir.dialects import arith, llvm, math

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
    "int32": Int32,
    "int64": Int64,
}


def _from_mlir(operation: Callable[..., Any]) -> Callable[..., Any]:
    """For what the DSL lacks in some of the versions that we support."""
    return lambda *values: type(values[0])(operation(*(value.ir_value() for value in values)))


def _extreme(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
    """One instruction for float32. DSL 4.3.5 would make two comparisons and a select."""

    def single(*values: Any) -> Any:
        return llvm.inline_asm(Float32.mlir_type, values, f"{name}.NaN.f32 $0, $1, $2;", "=f,f,f")

    return lambda p, q: _from_mlir(single if isinstance(p, Float32) else operation)(p, q)


def bit_cast(value: Any, to: Any) -> Any:
    return to(arith.bitcast(to.mlir_type, value.ir_value()))


def _binade(value: Any) -> Any:
    integer, exponent_bits = (Int64, 0x7FF << 52) if isinstance(value, Float64) else (Int32, 0xFF << 23)
    return bit_cast(bit_cast(value, integer) & integer(exponent_bits), type(value))


TABLE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": _from_mlir(math.fma),
    "rcp": lambda v: cute.arch.rcp_approx(v) if isinstance(v, Float32) else Float64(1) / v,
    "rsqrt": lambda v: type(v)(cute.math.rsqrt(v, fastmath=isinstance(v, Float32))),
    "neg": _from_mlir(arith.negf),
    "abs": _from_mlir(math.absf),
    "min": _extreme("min", arith.minimumf),
    "max": _extreme("max", arith.maximumf),
    "le": operator.le,
    "eq": operator.eq,
    "and": operator.and_,
    "where": lambda condition, p, q: type(p)(cutlass.select_(condition, p, q)),
    "exp2": lambda v: type(v)(cute.math.exp2(v, fastmath=isinstance(v, Float32))),
    "erf": lambda v: type(v)(cute.math.erf(v)),
    "binade": _binade,
}


def evaluate(
    formula: Formula,
    real: str,
    coords: Sequence[Any],
    read: Callable[..., Any],
    total: Callable[..., Any] | None = None,
    norms: Sequence[Any] = (),
) -> dict[Any, list[Any]]:
    """The results at each coordinate, given `read(coord, operand, part)`, `total(coord, k)` and the norms.

    Each instruction is traced for all elements before the next. ptxas keeps close to that order, and so has
    independent work to fill the wait for each result.
    """

    def at_each_coord(function: Callable[..., Any]) -> Callable[..., list[Any]]:
        def apply(*columns: list[Any]) -> list[Any]:
            rows = list(zip(*columns, strict=True))
            distinct = {tuple(map(id, row)): row for row in rows}  # what elements share is traced once
            traced = {key: function(*row) for key, row in distinct.items()}
            return [traced[tuple(map(id, row))] for row in rows]

        return apply

    def constant(number: float) -> list[Any]:
        # Made in MLIR, since the DSL's own cache of constants confuses 0.0 with -0.0.
        return [PART_TYPES[real](arith.constant(PART_TYPES[real].mlir_type, number))] * len(coords)

    table = {name: at_each_coord(function) for name, function in TABLE.items()}
    table["const"] = constant
    table["input"] = lambda operand, part: [read(coord, operand, part) for coord in coords]
    table["norm"] = lambda k: [norms[k]] * len(coords)
    if total:
        table["total"] = lambda k: [total(coord, k) for coord in coords]
    results = formula.evaluate(table)
    return {coord: [values[k] for values in results] for k, coord in enumerate(coords)}
