"""Single instructions on global memory, each under a predicate.

A load or a store moves one `run`: an element, or the aligned vector of up to 16 bytes that begins with it.
"""

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass._mlir.dialects import llvm

from geru_cute._types import bits_of, parts_of

GLOBAL = (getattr(cutlass, "AddressSpace", None) or cute.AddressSpace).gmem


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
    """A run that does not exist reads as zeros."""
    if cute.size(memory) * memory.element_type.width == 16:
        # Given many copies of 16 bits, the compilers wait for each before they start the next. In PTX they do not.
        code = "{ .reg .pred go; setp.ne.b32 go, $2, 0; mov.b32 $0, 0; @go ld.global.u16 $0, [$1]; }"
        operands = [memory.iterator.toint().ir_value(), Int32(inside).ir_value()]
        word = Int32(llvm.inline_asm(Int32.mlir_type, operands, code, "=&r,l,r", has_side_effects=True))
        cute.recast_tensor(registers, cutlass.Int16)[0] = cutlass.Int16(word)
    else:
        # ptxas assumes that a value loaded from one address is the same in the whole warp. If a skipped copy left
        # registers that differ, a branch on them would leave the warp diverged.
        registers.fill(0)
        copy(memory, registers, inside)


def prefetch(pointer: cute.Pointer, wanted: Boolean) -> None:
    """Ask L2 for the memory there. DSL 4.3.5 has no function for that."""
    code = "{ .reg .pred go; setp.ne.b32 go, $1, 0; @go prefetch.global.L2 [$0]; }"
    operands = [pointer.toint().ir_value(), Int32(wanted).ir_value()]
    llvm.inline_asm(None, operands, code, "l,r", has_side_effects=True)
