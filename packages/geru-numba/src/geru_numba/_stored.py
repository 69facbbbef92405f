"""Between the types in memory and the arithmetic type. Those that a processor may lack go by their bits."""

from typing import Any, NamedTuple

from llvmlite import ir

from geru_numba._machine import converts_float16
from geru_numba._vectors import FLOATS, INT8, INT16, INT32, INT64, Primitives, Vector, filled, of

_FLOAT = FLOATS["float32"]
#: The type of each part of an element in memory.
PARTS = FLOATS | {"complex64": _FLOAT, "complex128": FLOATS["float64"], "float16": INT16, "bfloat16": INT16}
PARTS |= dict.fromkeys(("int8", "float8_e4m3fn", "float8_e5m2"), INT8) | {"int32": INT32, "int64": INT64}
BYTES = {
    name: {_FLOAT: 4, FLOATS["float64"]: 8, INT64: 8, INT32: 4, INT16: 2, INT8: 1}[part] for name, part in PARTS.items()
}


class _Narrow(NamedTuple):
    mantissa: int
    bias: int
    #: What anything larger becomes. float8 saturates, and float16 rounds this to Inf.
    limit: float


_NARROW = {
    "float16": _Narrow(10, 15, 65536.0),
    "float8_e4m3fn": _Narrow(3, 7, 448.0),
    "float8_e5m2": _Narrow(2, 15, 57344.0),
}


def _cast(builder: Any, v: Vector, element: Any) -> Vector:
    if v.type.element == element:
        return v
    return (builder.fpext if element == FLOATS["float64"] else builder.fptrunc)(v, of(v, element))


def decoded(primitives: Primitives, v: Vector, dtype: str, real: str) -> Vector:
    b = primitives.builder
    if dtype == "int32":
        v = b.sitofp(v, of(v, FLOATS[real]))
    elif dtype == "bfloat16":
        v = b.bitcast(b.shl(b.zext(v, of(v, INT32)), filled(v, 16, INT32)), of(v, _FLOAT))
    elif dtype == "float16" and converts_float16():
        v = b.fpext(b.bitcast(v, of(v, ir.HalfType())), of(v, _FLOAT))
    elif dtype == "float16":
        v = _from_float16(b, b.zext(v, of(v, INT32)))
    return _cast(b, v, FLOATS[real])


def _from_float16(b: Any, bits: Vector) -> Vector:
    """In the place of a float32's fields they mean 2⁻¹¹² times as much, subnormal numbers too."""
    fields = b.shl(b.and_(bits, filled(bits, 0x7FFF)), filled(bits, 13))
    size = b.fmul(b.bitcast(fields, of(bits, _FLOAT)), filled(bits, 2.0**112, _FLOAT))
    is_finite = b.icmp_signed("<", fields, filled(bits, 0x7C00 << 13))
    size = b.select(is_finite, b.bitcast(size, bits.type), b.or_(fields, filled(bits, 0xFF << 23)))
    return b.bitcast(b.or_(size, b.shl(b.and_(bits, filled(bits, 0x8000)), filled(bits, 16))), of(bits, _FLOAT))


def encoded(primitives: Primitives, v: Vector, dtype: str) -> Vector:
    """Rounded to nearest even. Core has done that already for int8, and from float64 to the narrow types."""
    b, part = primitives.builder, PARTS[dtype]
    if part in FLOATS.values():
        return _cast(b, v, part)
    v = _cast(b, v, _FLOAT)
    if dtype in ("int8", "int32"):
        return b.trunc(b.fptosi(v, of(v, INT32)), of(v, part))
    if dtype == "float16" and converts_float16():
        return b.bitcast(b.fptrunc(v, of(v, ir.HalfType())), of(v, part))
    bits = b.bitcast(v, of(v, INT32))
    rounded = _shortened(b, bits, 16) if dtype == "bfloat16" else _to_narrow(primitives, v, _NARROW[dtype], part.width)
    nan = filled(bits, (1 << part.width - 1) - 1)
    return b.trunc(b.select(b.fcmp_unordered("uno", v, v), nan, rounded), of(v, part))


def _shortened(b: Any, bits: Vector, count: int) -> Vector:
    """Without that many last bits. Adding just under a half, and the last bit that stays, sends a tie to even."""
    last = b.and_(b.lshr(bits, filled(bits, count)), filled(bits, 1))
    return b.lshr(b.add(b.add(bits, last), filled(bits, (1 << count - 1) - 1)), filled(bits, count))


def _to_narrow(primitives: Primitives, v: Vector, narrow: _Narrow, width: int) -> Vector:
    b, integers, dropped = primitives.builder, of(v, INT32), 23 - narrow.mantissa
    size = primitives.min(primitives.intrinsic("fabs", v), filled(v, narrow.limit))
    normal = _shortened(b, b.sub(b.bitcast(size, integers), filled(v, 127 - narrow.bias << 23, INT32)), dropped)
    # The last place of this number is the spacing of the narrow type's subnormal ones, so the sum does the rounding.
    shift = filled(v, 2.0 ** (1 - narrow.bias + dropped))
    subnormal = b.sub(b.bitcast(b.fadd(size, shift), integers), b.bitcast(shift, integers))
    fields = b.select(b.fcmp_ordered("<", size, filled(v, 2.0 ** (1 - narrow.bias))), subnormal, normal)
    sign = b.lshr(b.bitcast(v, integers), filled(fields, 31))
    return b.or_(fields, b.shl(sign, filled(fields, width - 1)))
