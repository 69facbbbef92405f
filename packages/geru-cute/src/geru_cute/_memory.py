"""Copies between global memory and registers, under predicates.

Each tensor here is `(vector, count)`: the elements that are neighbours in memory, and how many such runs there are.
`inside(element, n)` says whether an element exists.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass._mlir.dialects import llvm

from geru.toolkit import TensorSpec
from geru_cute._types import bits_of, parts_of

GLOBAL = (getattr(cutlass, "AddressSpace", None) or cute.AddressSpace).gmem

Predicate = Callable[[int, int], Boolean]


def load(operand: TensorSpec, memory: cute.Tensor, registers: cute.Tensor, inside: Predicate) -> None:
    """An element that does not exist reads as zero."""
    if operand.itemsize == 2 and not operand.alignment:
        return _load_one_by_one(memory, registers, inside)
    # ptxas assumes that a value loaded from one address is the same in the whole warp. If a skipped copy left
    # registers that differ, a branch on them would leave the warp diverged.
    for part in parts_of(registers):
        bits_of(part).fill(0)
    _copy(operand, memory, registers, inside)


def store(operand: TensorSpec, registers: cute.Tensor, memory: cute.Tensor, inside: Predicate) -> None:
    _copy(operand, registers, memory, inside)


def is_wanted(operand: TensorSpec, operands: Sequence[Any]) -> Boolean:
    """An operand that is multiplied by zero is not loaded, as `A` is not if `beta` is 0."""
    return functools.reduce(operator.or_, [operands[k] != 0 for k in operand.scaled_by] or [Boolean(True)])


def prefetch(pointer: cute.Pointer, wanted: Boolean) -> None:
    """Ask L2 for the memory there. DSL 4.3.5 has no function for that."""
    code = "{ .reg .pred go; setp.ne.b32 go, $1, 0; @go prefetch.global.L2 [$0]; }"
    operands = [pointer.toint().ir_value(), Int32(wanted).ir_value()]
    llvm.inline_asm(None, operands, code, "l,r", has_side_effects=True)


def _load_one_by_one(memory: cute.Tensor, registers: cute.Tensor, inside: Predicate) -> None:
    """16-bit elements, in PTX. Given a `cute.copy`, the compilers wait for each before they start the next."""
    code = "{ .reg .pred go; setp.ne.b32 go, $2, 0; mov.b32 $0, 0; @go ld.global.u16 $0, [$1]; }"
    for n, element in itertools.product(*map(range, memory.shape[::-1])):
        address = cute.domain_offset((element, n), memory).iterator.toint()
        operands = [address.ir_value(), Int32(inside(element, n)).ir_value()]
        word = Int32(llvm.inline_asm(Int32.mlir_type, operands, code, "=&r,l,r", has_side_effects=True))
        bits_of(registers)[element, n] = cutlass.Int16(word)


def _width(operand: TensorSpec, vector: int) -> int:
    """How many elements one instruction moves."""
    return operand.alignment // operand.itemsize if operand.alignment and vector > 1 else 1


def _by_instruction(operand: TensorSpec, tensor: cute.Tensor) -> cute.Tensor:
    """The tensor as `((the real numbers that move together, instructions), count)`.

    In global memory its type also gains the alignment. The DSL cannot derive that from strides and offsets that it only
    learns at run time, but core has checked it.
    """
    (vector, count), part = tensor.shape, bits_of(parts_of(tensor)[0])
    width, start = _width(operand, vector), part.iterator
    together = width * operand.parts
    strides = (together if width > 1 else part.stride[0], part.stride[1])
    if tensor.memspace == GLOBAL:
        start = cute.make_ptr(part.element_type, start.toint(), GLOBAL, assumed_align=width * operand.itemsize)
        strides = tuple(own if cute.is_static(own) else cute.assume(own, divby=together) for own in strides)
    layout = cute.make_layout(((together, vector // width), count), stride=((1, strides[0]), strides[1]))
    return cute.make_tensor(start, layout)


def _copy(operand: TensorSpec, source: cute.Tensor, destination: cute.Tensor, inside: Predicate) -> None:
    (vector, count), width = source.shape, _width(operand, source.shape[0])
    predicates = cute.make_rmem_tensor((vector // width, count), Boolean)  # one for each instruction
    for k, n in itertools.product(range(vector // width), range(count)):
        predicates[k, n] = inside(k * width, n)
    source, destination = _by_instruction(operand, source), _by_instruction(operand, destination)
    bits = 8 * width * operand.itemsize
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), source.element_type, num_bits_per_copy=bits)
    cute.copy(atom, source, destination, pred=predicates)
