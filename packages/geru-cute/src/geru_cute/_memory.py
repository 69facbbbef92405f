"""Moving a fragment between memory and registers. A fragment is what one thread holds: a vector in each of its rows."""

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass._mlir.dialects import llvm

from geru.toolkit import KernelSpec, TensorSpec
from geru_cute._primitives import PART_TYPES, bit_cast

GLOBAL = (getattr(cutlass, "AddressSpace", None) or cute.AddressSpace).gmem

#: Which of a thread's values is meant: `(element of the vector, row of the fragment)`.
Coord = tuple[int, int]
#: The values that a formula gave, for each element of a fragment.
Results = dict[Coord, list[Any]]
#: What was loaded of an operand, by the first element of each copy.
Registers = dict[Coord, cute.Tensor]


def copy(source: cute.Tensor, destination: cute.Tensor, inside: Boolean) -> None:
    """Copy `((values of one instruction, 1), instructions)` under a predicate."""
    dtype = source.element_type
    bits = cute.size(source, mode=[0]) * dtype.width
    predicate = cute.make_rmem_tensor((1, cute.size(source, mode=[1])), Boolean)
    for k in range(cute.size(predicate)):
        predicate[k] = inside
    cute.copy(
        cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=bits),
        source,
        destination,
        pred=predicate,
    )


def prefetch(pointer: cute.Pointer, wanted: Boolean) -> None:
    """Ask L2 for the memory there."""
    code = "{ .reg .pred go; setp.ne.b32 go, $1, 0; @go prefetch.global.L2 [$0]; }"
    operands = [pointer.toint().ir_value(), Int32(wanted).ir_value()]
    llvm.inline_asm(None, operands, code, "l,r", has_side_effects=True)


def _load_narrow(source: cute.Tensor, destination: cute.Tensor, inside: Boolean) -> None:
    """One 16-bit value, or zero. Given many such copies, the compilers wait for each before they start the next."""
    code = "{ .reg .pred go; setp.ne.b32 go, $2, 0; mov.b32 $0, 0; @go ld.global.u16 $0, [$1]; }"
    operands = [source.iterator.toint().ir_value(), Int32(inside).ir_value()]
    bits = Int32(llvm.inline_asm(Int32.mlir_type, operands, code, "=&r,l,r", has_side_effects=True))
    destination[0] = bit_cast(cutlass.Int16(bits), destination.element_type)


def _half_of_a_pair(registers: cute.Tensor, position: int) -> Float32:
    """A bfloat16 is the upper half of a float32: one instruction, where the DSL's conversion takes up to two."""
    pair = cute.recast_tensor(registers, Int32)[position // 2]
    return bit_cast(pair & -0x10000 if position % 2 else pair << 16, Float32)


def _to_float8(exact: cute.Tensor, rounded: cute.Tensor) -> None:
    """Four values at a time, in PTX: the conversion of DSL 4.3 and 4.4 does not compile for sm_89."""
    convert = f"cvt.rn.satfinite.{'e4m3' if rounded.element_type is cutlass.Float8E4M3FN else 'e5m2'}x2.f32"
    code = f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
    words = cute.recast_tensor(rounded, Int32)
    for k in range(cute.size(words)):
        values = [exact[4 * k + position].ir_value() for position in range(4)]
        words[k] = Int32(llvm.inline_asm(Int32.mlir_type, values, code, "=r,f,f,f,f"))


class Fragment(ABC):
    """A subclass says where the thread's elements lie, and which of them exist. This class loads and stores them.

    The flat and the chunk kernels place a thread's vectors in ways of their own, and count each vector as a row.
    """

    elements = rows = 1

    def __init__(self, spec: KernelSpec, arguments: Sequence[Any]) -> None:
        #: For each operand a number, or a tensor over the whole space that points at real parts.
        self.spec, self.arguments = spec, arguments

    @abstractmethod
    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        """Where an element of operand `k` lies."""

    @abstractmethod
    def has(self, operand: TensorSpec, coord: Coord) -> Boolean:
        """Whether it exists."""

    @property
    def coords(self) -> list[Coord]:
        return [(element, row) for row in range(self.rows) for element in range(self.elements)]

    def _width(self, operand: TensorSpec) -> int:
        """How many elements move together: a whole vector if it is aligned, which makes 16-byte copies."""
        return self.elements if operand.alignment else 1

    def memory(self, k: int, coord: Coord) -> cute.Tensor:
        operand = self.spec.tensors[k]
        dtype, width = PART_TYPES[str(operand.dtype)], self._width(operand)
        size = operand.alignment if width > 1 else operand.itemsize
        # The DSL cannot derive the alignment from strides that it only learns at run time. Core checked it.
        start = cute.make_ptr(dtype, self.pointer(k, coord).toint(), GLOBAL, assumed_align=size)
        return cute.make_tensor(
            start, cute.make_layout(((8 * size // dtype.width, 1), width * operand.itemsize // size))
        )

    def is_wanted(self, k: int) -> Boolean:
        """If not, the operand reads as zeros."""
        factors = [self.arguments[number] != 0 for number in self.spec.tensors[k].scaled_by]
        return functools.reduce(operator.or_, factors or [Boolean(True)])

    def load(self, k: int) -> Registers:
        operand = self.spec.tensors[k]
        elements = range(0, self.elements if operand.per_element else 1, self._width(operand))
        has_many = operand.per_element or (operand.per_row and not self.spec.tile.vectorized)
        is_scalar_16_bit = operand.itemsize == 2 and has_many and not operand.alignment
        loaded, load, wanted = {}, _load_narrow if is_scalar_16_bit else copy, self.is_wanted(k)
        for row, element in itertools.product(range(self.rows if operand.per_row else 1), elements):
            memory = self.memory(k, (element, row))
            registers = loaded[element, row] = cute.make_rmem_tensor(memory.layout, memory.element_type)
            # Clear the registers in case the copy is skipped. ptxas assumes that a value loaded from one address is
            # the same in the whole warp, so a branch on leftovers that differ would leave the warp diverged.
            registers.fill(0)
            load(memory, registers, self.has(operand, (element, row)) & wanted)
        return loaded

    def load_all(self, arrays: Sequence[int]) -> dict[int, Registers]:
        return {k: self.load(k) for k in arrays}

    def fetch(self, inputs: Sequence[int]) -> Callable[[Coord, int, int], Any]:
        """Load these inputs. Returns what reads `(coord, operand, part)` from the registers, in the arithmetic type."""
        spec = self.spec
        loaded = self.load_all([k for k in inputs if spec.tensors[k].dtype])

        @functools.cache
        def widened(k: int, coord: Coord, position: int) -> Any:
            registers = loaded[k][coord]
            # Skip the trick when registers are capped: ptxas would widen every pair at once, and delay other loads.
            paired = spec.tensors[k].dtype == "bfloat16" and cute.size(registers) > 1 and not spec.min_blocks_per_sm
            return (_half_of_a_pair(registers, position) if paired else registers[position]).to(PART_TYPES[spec.real])

        def read(coord: Coord, k: int, part: int) -> Any:
            operand = spec.tensors[k]
            if operand.dtype is None:
                return self.arguments[k]
            element, row = coord[0] * operand.per_element, coord[1] * operand.per_row
            within = element % self._width(operand)
            return widened(k, (element - within, row), within * operand.parts + part)

        return read

    def prefetch(self, wanted: Boolean) -> None:
        """Ask L2 for the memory around each vector of the matrix."""
        for coord in ((0, row) for row in range(self.rows)):
            prefetch(self.pointer(0, coord), wanted & self.has(self.spec.tensors[0], coord))

    def store(self, k: int, results: Results, first: int = 0) -> None:
        """Round and write the results from number `first` on."""
        operand = self.spec.tensors[k]
        width = self._width(operand)
        through = PART_TYPES["float32" if operand.itemsize < 4 else self.spec.real]
        for row, start in itertools.product(range(self.rows), range(0, self.elements, width)):
            values = [
                part
                for element in range(width)
                for part in results[start + element, row][first : first + operand.parts]
            ]
            memory = self.memory(k, (start, row))
            # Convert all values together, so that one instruction rounds two. float8 converts only four at a time.
            exact = cute.make_rmem_tensor(max(len(values), 4 if operand.itemsize == 1 else 1), through)
            for position in range(cute.size(exact)):
                exact[position] = values[position % len(values)].to(through)
            rounded = cute.make_rmem_tensor(exact.layout, memory.element_type)
            if str(operand.dtype).startswith("float8"):
                _to_float8(exact, rounded)
            else:
                rounded.store(exact.load().to(memory.element_type))
            copy(cute.make_tensor(rounded.iterator, memory.layout), memory, self.has(operand, (start, row)))
