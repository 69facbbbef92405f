"""The types of memory, and converting registers between those and the type of the arithmetic."""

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
    if registers.element_type is not cutlass.BFloat16:
        return [part.load().to(real) for part in parts_of(registers)]
    # A bfloat16 is the upper half of a float32. DSL 4.3.5 takes more instructions, and fails on a vector of one.
    return [bit_cast(bits_of(registers).load().to(Int32) * 0x10000, Float32).to(real)]


def bit_cast(values: cute.TensorSSA, to: Any) -> cute.TensorSSA:
    return cute.TensorSSA(arith.bitcast(ir.VectorType.get(values.type.shape, to.mlir_type), values), values.shape, to)


def round_into(registers: cute.Tensor, parts: Sequence[cute.TensorSSA]) -> None:
    """The inverse of `widened`."""
    for part, values in zip(parts_of(registers), parts, strict=True):
        if part.element_type.width >= 32:
            part.store(values.broadcast_to(part.shape).to(part.element_type))
            continue
        # Neighbours in memory are converted together, since one instruction rounds two of them.
        count = cute.size(part)
        exact = cute.make_rmem_tensor(count, Float32)
        cute.make_tensor(exact.iterator, part.layout).store(values.broadcast_to(part.shape).to(Float32))
        if part.element_type.width == 8 and part.element_type.is_float:
            _to_float8(exact, cute.make_tensor(cute.recast_ptr(part.iterator, dtype=cutlass.Int8), count), part)
        else:
            cute.make_tensor(part.iterator, count).store(exact.load().to(part.element_type))


def _to_float8(exact: cute.Tensor, rounded: cute.Tensor, like: cute.Tensor) -> None:
    """Four values at a time, in PTX: the conversion of DSL 4.3 and 4.4 does not compile for sm_89."""
    convert = f"cvt.rn.satfinite.{'e4m3' if like.element_type is cutlass.Float8E4M3FN else 'e5m2'}x2.f32"
    code = f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
    count = cute.size(exact)
    words = cute.make_rmem_tensor(cute.ceil_div(count, 4), Int32)
    for k in range(cute.size(words)):
        values = [exact[(4 * k + position) % count].ir_value() for position in range(4)]
        words[k] = Int32(llvm.inline_asm(Int32.mlir_type, values, code, "=r,f,f,f,f"))
    rounded.store(cute.make_tensor(cute.recast_ptr(words.iterator, dtype=cutlass.Int8), count).load())
