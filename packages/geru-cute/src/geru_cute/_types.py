"""The types of memory, and converting registers between those and the type of the arithmetic."""

import math
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Float64, Int32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm
from cutlass.cutlass_dsl import Int128

#: The DSL has no complex type. A complex number moves as an integer of its width, and is taken apart in registers.
TYPES = {
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": Float32,
    "float64": Float64,
    "complex64": cutlass.Int64,
    "complex128": Int128,
    "int8": cutlass.Int8,
    "int32": Int32,
    "int64": cutlass.Int64,
}
_PART_TYPES = {TYPES["complex64"]: Float32, TYPES["complex128"]: Float64}


def parts_of(tensor: cute.Tensor) -> list[cute.Tensor]:
    """Views of the real and the imaginary parts of a complex tensor. A real tensor is its own only part."""
    if tensor.element_type not in _PART_TYPES:
        return [tensor]
    start = cute.recast_ptr(tensor.iterator, dtype=_PART_TYPES[tensor.element_type])
    layout = cute.make_layout(tensor.shape, stride=tuple(2 * stride for stride in tensor.stride))
    return [cute.make_tensor(start + part, layout) for part in range(2)]


def bits_of(tensor: cute.Tensor) -> cute.Tensor:
    """A view of a narrow tensor as integers. The compiler of DSL 4.3.5 fails on many moves of bfloat16 vectors."""
    integer = {8: cutlass.Int8, 16: cutlass.Int16}.get(tensor.element_type.width)
    return cute.make_tensor(cute.recast_ptr(tensor.iterator, dtype=integer), tensor.layout) if integer else tensor


def widened(registers: cute.Tensor, real: Any) -> list[cute.TensorSSA]:
    """The values of each part, in the type of the arithmetic."""
    return [part.load().to(real) for part in parts_of(registers)]


def bit_cast(values: cute.TensorSSA, to: Any) -> cute.TensorSSA:
    return cute.TensorSSA(arith.bitcast(ir.VectorType.get(values.type.shape, to.mlir_type), values), values.shape, to)


def round_into(registers: cute.Tensor, parts: Sequence[cute.TensorSSA]) -> None:
    """The inverse of `widened`."""
    for part, values in zip(parts_of(registers), parts, strict=True):
        values = values.broadcast_to(part.shape)
        if part.element_type.width >= 32:
            part.store(values.to(part.element_type))
        else:
            exact = cute.make_rmem_tensor(part.layout, Float32)
            exact.store(values.to(Float32))
            _round_neighbours(exact, part)


def _round_neighbours(exact: cute.Tensor, rounded: cute.Tensor) -> None:
    """One instruction rounds two elements. Converting a word at a time also takes the fewest registers."""
    dtype, count = rounded.element_type, cute.size(rounded)
    step = math.gcd(count, 32 // dtype.width)
    for k in range(0, count, step):
        values = cute.make_tensor(exact.iterator + k, step).load()
        if dtype.width == 8 and dtype.is_float:
            cute.make_tensor(bits_of(rounded).iterator + k, step).store(_to_float8(values, dtype))
        else:
            cute.make_tensor(rounded.iterator + k, step).store(values.to(dtype))


def _to_float8(values: cute.TensorSSA, dtype: Any) -> cute.TensorSSA:
    """The bits of up to four values, in PTX: the conversion of DSL 4.3 and 4.4 does not compile for sm_89."""
    convert = f"cvt.rn.satfinite.{'e4m3' if dtype is cutlass.Float8E4M3FN else 'e5m2'}x2.f32"
    code = f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
    count, word = cute.size(values.shape), cute.make_rmem_tensor(1, Int32)
    operands = [values[k % count].ir_value() for k in range(4)]
    word[0] = Int32(llvm.inline_asm(Int32.mlir_type, operands, code, "=r,f,f,f,f"))
    return cute.make_tensor(cute.recast_ptr(word.iterator, dtype=cutlass.Int8), count).load()
