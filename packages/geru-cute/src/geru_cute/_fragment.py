"""Fragments: the elements of each operand that one thread loads and stores.

A `Fragment` is a partition of a tile. A `Gather` is for elements whose places are not a layout. Both hold `count`
vectors, and load an operand into a tensor of registers that has length 1 on any mode along which it is constant.
"""

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from geru.toolkit import KernelSpec, TensorSpec
from geru_cute import _memory
from geru_cute._kernel import each
from geru_cute._partition import Partition
from geru_cute._types import TYPES, round_into

#: By position, the registers of some operands.
Registers = dict[int, cute.Tensor]


class BaseFragment(ABC):
    def __init__(self, spec: KernelSpec, operands: Sequence[Any], vector: int, count: int) -> None:
        self.spec, self.operands, self.vector, self.count = spec, operands, vector, count

    @abstractmethod
    def locate(self, k: int, element: int, n: int) -> tuple[cute.Pointer, Boolean]:
        """Where an element of vector `n` of operand `k` lies, and whether it exists."""

    def as_matrix(self, registers: cute.Tensor) -> cute.Tensor:
        """The view of `(vector, count)` that the kernel computes on."""
        return registers

    def load(self, positions: Iterable[int]) -> Registers:
        """Start the loads of those operands. Nothing waits for them until the registers are read."""
        return {k: self.as_matrix(self._load(k)) for k in positions}

    def _registers(self, operand: TensorSpec) -> cute.Tensor:
        """A thread holds `y` once for all its rows, and `x` once for all its columns."""
        shape = self.vector if operand.per_element else 1, self.count if operand.per_row else 1
        return cute.make_rmem_tensor(shape, TYPES[operand.dtype or self.spec.real])

    def shape_of(self, k: int) -> tuple[int, int]:
        """That of what `load` gives for the operand."""
        return self.as_matrix(self._registers(self.spec.tensors[k])).shape

    def _load(self, k: int) -> cute.Tensor:
        operand = self.spec.tensors[k]
        registers = self._registers(operand)
        if operand.dtype is None:
            registers.fill(self.operands[k])
        else:
            for memory, own, inside in self._runs(k, registers):
                _memory.load(memory, own, inside & self._is_wanted(operand))
        return registers

    def store(self, k: int, parts: Sequence[cute.TensorSSA], wanted: Any = True) -> None:
        """Round the values to the operand's type, and write them."""
        registers = self._registers(self.spec.tensors[k])
        round_into(self.as_matrix(registers), parts)
        for memory, own, inside in self._runs(k, registers):
            _memory.copy(own, memory, inside & wanted)

    def prefetch(self, wanted: Boolean, k: int = 0, count: int = 0) -> None:
        """Ask L2 for the memory around each vector of the matrix, or around the first few of another operand."""
        for n in range(count or self.count):
            pointer, inside = self.locate(k, 0, n)
            _memory.prefetch(pointer, inside & wanted & self._is_wanted(self.spec.tensors[k]))

    def _runs(self, k: int, registers: cute.Tensor) -> Iterator[tuple[cute.Tensor, cute.Tensor, Boolean]]:
        """What each instruction moves: its memory, its registers, and whether it exists."""
        operand, (vector, count) = self.spec.tensors[k], registers.shape
        width = min(vector, operand.alignment // operand.itemsize or 1)
        for n, element in itertools.product(range(count), range(0, vector, width)):
            pointer, inside = self.locate(k, element, n)
            yield _memory.run(pointer, width), _memory.run(registers.iterator + (element + n * vector), width), inside

    def _is_wanted(self, operand: TensorSpec) -> Boolean:
        """An operand that is multiplied by zero is not loaded, as `A` is not if `beta` is 0."""
        return functools.reduce(operator.or_, [self.operands[k] != 0 for k in operand.scaled_by] or [Boolean(True)])


class Fragment(BaseFragment):
    """A thread's `(rows, columns)` of one tile."""

    def __init__(self, spec: KernelSpec, mXs: Sequence[Any], partition: Partition, position: Any, size: Any) -> None:
        """`mXs` are the operands as matrices, and `position` counts tiles. Elements past `size` are masked."""
        gXs = each(mXs, lambda mX: cute.local_tile(mX, partition.tiler, position))  # (tile_m, tile_n)
        tXgXs = each(gXs, lambda gX: partition.by_vector(partition(gX)))  # (vector, count)
        super().__init__(spec, tXgXs, *cute.product_each(tXgXs[0].shape))
        self.partition = partition

        # A tile may hang over the edges. A tensor of coordinates, partitioned like the data, says which elements do.
        tXcX, (rows, columns) = partition(cute.make_identity_tensor(partition.tiler)), partition.shape
        left = [whole - index * extent for whole, index, extent in zip(size, position, partition.tiler, strict=True)]
        rows_left, columns_left = (Int32(cutlass.min(count, type(count)(1 << 30))) for count in left)
        self.has_row = [tXcX[i, 0][0] < rows_left for i in range(rows)]
        self.has_column = [tXcX[0, j][1] < columns_left for j in range(columns)]
        has_element = self._masks()[0]  # neighbours are all inside or all outside, so one comparison serves them
        has_element[:] = [has_element[element - element % partition.run] for element in range(self.vector)]

    def _masks(self) -> tuple[list[Boolean], list[Boolean]]:
        """Those of a vector's elements, and those of the vectors."""
        return (self.has_row, self.has_column) if self.partition.is_column_major else (self.has_column, self.has_row)

    def locate(self, k: int, element: int, n: int) -> tuple[cute.Pointer, Boolean]:
        operand, (has_element, has_vector) = self.spec.tensors[k], self._masks()
        inside = has_element[element] if operand.per_element else Boolean(True)
        inside &= has_vector[n] if operand.per_row else Boolean(True)
        return cute.domain_offset((element, n), self.operands[k]).iterator, inside

    def as_matrix(self, registers: cute.Tensor) -> cute.Tensor:
        return self.partition.by_vector(registers)


class Gather(BaseFragment):
    """A thread's `(vector, count)` elements.

    `place(operand, element, n)` gives an element's coordinates in that operand's tensor, and whether it exists.
    """

    def __init__(self, spec: KernelSpec, mXs: Sequence[Any], shape: tuple[int, int], place: Callable[..., Any]) -> None:
        super().__init__(spec, mXs, *shape)
        self.shape, self._place = shape, place

    def locate(self, k: int, element: int, n: int) -> tuple[cute.Pointer, Boolean]:
        coordinates, inside = self._place(self.spec.tensors[k], element, n)
        return cute.domain_offset(coordinates, self.operands[k]).iterator, inside
