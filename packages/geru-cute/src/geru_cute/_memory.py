"""Single instructions on global memory, each under a predicate.

A load or a store moves one `run`: an element, or the aligned vector of up to 16 bytes that begins with it.
"""

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass._mlir.dialects import llvm

from geru_cute._types import bits_of, parts_of

GLOBAL = (getattr(cutlass, "AddressSpace", None) or cute.AddressSpace).gmem
# Newer versions of the DSL have moved it, and deprecate the old name.
SmemAllocator = getattr(cutlass, "memory", cutlass.utils).SmemAllocator


def run(start: cute.Pointer, width: int) -> cute.Tensor:
    """So many neighbouring elements, in global memory or in registers, as the real numbers that they are made of."""
    parts = parts_of(cute.make_tensor(start, cute.make_layout((width, 1))))
    start, count = bits_of(parts[0]).iterator, width * len(parts)
    if count > 1 and start.memspace == GLOBAL:
        # The DSL cannot derive the alignment from strides and offsets that it only learns at run time. Core checked it.
        start = cute.make_ptr(start.dtype, start.toint(), GLOBAL, assumed_align=count * start.dtype.width // 8)
    return cute.make_tensor(start, cute.make_layout(((count, 1), 1)))  # ((values, 1), instructions), as a copy takes


def copy(source: cute.Tensor, destination: cute.Tensor, inside: Boolean) -> None:
    dtype, predicate = source.element_type, cute.make_rmem_tensor((1, 1), Boolean)
    predicate[0] = inside
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=cute.size(source) * dtype.width)
    cute.copy(atom, source, destination, pred=predicate)


def load(memory: cute.Tensor, registers: cute.Tensor, inside: Boolean) -> None:
    """A run that does not exist reads as zeros.

    A load that may be skipped is written in PTX. `cute.copy` would put it in a branch, and the compilers then often
    wait for one load before they start the next. They do so for copies of 16 bits too, even with no branch.
    """
    bits = cute.size(memory) * memory.element_type.width
    always_exists = isinstance(inside.value, int) and inside.value
    if always_exists and bits > 16:
        copy(memory, registers, inside)
    else:
        dtype = cutlass.Int16 if bits == 16 else Int32
        words = cute.make_tensor(cute.recast_ptr(registers.iterator, dtype=dtype), bits // dtype.width)
        for k, word in enumerate(_load_words(memory.iterator, bits, inside)):
            words[k] = word.to(dtype)


def _load_words(pointer: cute.Pointer, bits: int, inside: Boolean) -> list[Int32]:
    """Clear some registers of 32 bits, and then load them under a predicate."""
    kind, count = {16: "u16", 32: "b32", 64: "v2.b32", 128: "v4.b32"}[bits], max(1, bits // 32)
    *words, address, condition = (f"${k}" for k in range(count + 2))
    clear = " ".join(f"mov.b32 {word}, 0;" for word in words)
    instruction = f"ld.global.{kind} {{{', '.join(words)}}}, [{address}];"
    code = f"{{ .reg .pred go; setp.ne.b32 go, {condition}, 0; {clear} @go {instruction} }}"
    operands = [pointer.toint().ir_value(), Int32(inside).ir_value()]
    result_type = llvm.StructType.get_literal([Int32.mlir_type] * count) if count > 1 else Int32.mlir_type
    result = llvm.inline_asm(result_type, operands, code, "=&r," * count + "l,r", has_side_effects=True)
    return [Int32(llvm.extractvalue(Int32.mlir_type, result, [k]) if count > 1 else result) for k in range(count)]


def load_to_shared(source: cute.Pointer, destination: cute.Pointer, size: int, inside: Boolean) -> None:
    """Start copying so many bytes, or zeros if they do not exist. `wait_for_shared` waits for all such copies."""
    code = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    operands = [Int32(destination.toint()), source.toint(), Int32(inside) * size]
    llvm.inline_asm(None, [operand.ir_value() for operand in operands], code, "r,l,r,~{memory}", has_side_effects=True)


def wait_for_shared() -> None:
    llvm.inline_asm(None, [], "cp.async.wait_all;", "~{memory}", has_side_effects=True)


def prefetch(pointer: cute.Pointer, wanted: Boolean) -> None:
    """Ask L2 for the memory there. DSL 4.3.5 has no function for that."""
    code = "{ .reg .pred go; setp.ne.b32 go, $1, 0; @go prefetch.global.L2 [$0]; }"
    operands = [pointer.toint().ir_value(), Int32(wanted).ir_value()]
    llvm.inline_asm(None, operands, code, "l,r", has_side_effects=True)
