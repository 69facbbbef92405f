"""Fragments: the elements of each operand that one thread loads and stores.

A `Fragment` is cut out of a tile by a `TiledCopy`. A `Gather` is for elements whose places are not a layout.
Both load an operand into a tensor of registers, which has length 1 on any mode along which the operand is constant.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from geru.toolkit import KernelSpec, TensorSpec, Tile
from geru_cute import _memory
from geru_cute._types import TYPES, round_into

#: By position, the registers of some operands.
Registers = dict[int, cute.Tensor]


def transposed(tensor: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, mode=[1, 0]))


class Partition:
    """Which elements of a tile are a thread's. Neighbouring threads take neighbours in memory."""

    def __init__(self, tile: Tile, thread: Int32, is_column_major: bool = False) -> None:
        """`tile` is in the order of memory, so for a column-major matrix its rows are the matrix's columns."""
        self.is_column_major, self.is_vectorized = is_column_major, tile.vectorized and tile.vector > 1
        step = -1 if is_column_major else 1
        #: The rows and the columns of the tile, and of the thread's part.
        self.tiler, self.shape = (tile.m, tile.n)[::step], (tile.rows_per_thread, tile.vector)[::step]
        threads = cute.make_ordered_layout((tile.threads_m, tile.threads_n)[::step], order=(1, 0)[::step])
        values = cute.make_layout((1, tile.vector if tile.vectorized else 1)[::step])
        # This atom only serves to partition. Each operand is copied by one of its own type and width.
        atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), Int32)
        self._thr_copy = cute.make_tiled_copy_tv(atom, threads, values).get_slice(thread)

    def __call__(self, gX: cute.Tensor) -> cute.Tensor:
        """The thread's `(rows, columns)` of a tile."""
        tXgX = self._thr_copy.partition_S(gX)  # ((1, vector), repeats down the tile, repeats along it)
        if not self.is_vectorized:
            return tXgX[0, None, None]
        return tXgX[(0, None), 0, None] if self.is_column_major else transposed(tXgX[(0, None), None, 0])

    def by_vector(self, tensor: cute.Tensor) -> cute.Tensor:
        """Turns `(rows, columns)` into the `(vector, count)` that copies take, and back."""
        return tensor if self.is_column_major else transposed(tensor)

    def registers(self, dtype: Any, shape: tuple[int, int] | None = None) -> cute.Tensor:
        """New registers, in the order of memory."""
        order = (0, 1) if self.is_column_major else (1, 0)
        return cute.make_rmem_tensor(cute.make_ordered_layout(shape or self.shape, order=order), dtype)


class Fragment:
    """A thread's part of one tile, in every operand."""

    def __init__(self, spec: KernelSpec, mXs: Sequence[Any], partition: Partition, position: Any, size: Any) -> None:
        """`mXs` are the operands as matrices, and `position` counts tiles. Elements past `size` are masked."""
        self.spec, self._mXs, self.partition, self._position = spec, mXs, partition, position
        # A tile may hang over the edges. A tensor of coordinates, partitioned like the data, says which elements do.
        tXcX, (rows, columns) = partition(cute.make_identity_tensor(partition.tiler)), partition.shape
        left = [whole - index * extent for whole, index, extent in zip(size, position, partition.tiler, strict=True)]
        rows_left, columns_left = (Int32(cutlass.min(count, type(count)(1 << 30))) for count in left)
        self.has_row = [tXcX[i, 0][0] < rows_left for i in range(rows)]
        self.has_column = [tXcX[0, j][1] < columns_left for j in range(columns)]
        if partition.is_vectorized:  # a vector is all inside or all outside
            along_vector = self.has_row if partition.is_column_major else self.has_column
            along_vector[:] = along_vector[:1] * len(along_vector)

    def _in_memory(self, k: int) -> cute.Tensor:
        gX = cute.local_tile(self._mXs[k], self.partition.tiler, self._position)  # (tile_m, tile_n)
        tXgX, operand = self.partition.by_vector(self.partition(gX)), self.spec.tensors[k]  # (vector, count)
        return cute.make_tensor(tXgX.iterator, cute.make_layout(_distinct(operand, tXgX.shape), stride=tXgX.stride))

    def _inside(self, operand: TensorSpec, wanted: Boolean) -> _memory.Predicate:
        has_element, has_vector = (self.has_row, self.has_column)[:: 1 if self.partition.is_column_major else -1]
        return lambda element, n: (
            wanted & (has_element[element] if operand.per_element else True) & (has_vector[n] if operand.per_row else True)
        )

    def load(self, positions: Iterable[int]) -> Registers:
        """Start the loads of those operands. Nothing waits for them until the registers are read."""
        return {k: self._load(k) if self.spec.tensors[k].dtype else _number(self._mXs[k]) for k in positions}

    def _load(self, k: int) -> cute.Tensor:
        operand, tXgX = self.spec.tensors[k], self._in_memory(k)
        tXrX = cute.make_rmem_tensor(tXgX.shape, tXgX.element_type)
        _memory.load(operand, tXgX, tXrX, self._inside(operand, _memory.is_wanted(operand, self._mXs)))
        return self.partition.by_vector(tXrX)

    def store(self, k: int, parts: Sequence[cute.TensorSSA], wanted: Any = True) -> None:
        """Round the values to the operand's type, and write them."""
        operand, tXgX = self.spec.tensors[k], self._in_memory(k)
        tXrX = cute.make_rmem_tensor(tXgX.shape, tXgX.element_type)
        round_into(self.partition.by_vector(tXrX), parts)
        _memory.store(operand, tXrX, tXgX, self._inside(operand, Boolean(wanted)))

    def prefetch(self, wanted: Boolean) -> None:
        """Ask L2 for the memory around each vector of the matrix."""
        operand = self.spec.tensors[0]
        tAgA, inside = self._in_memory(0), self._inside(operand, wanted & _memory.is_wanted(operand, self._mXs))
        for n in range(tAgA.shape[1]):
            _memory.prefetch(tAgA[None, n].iterator, inside(0, n))


@dataclass(frozen=True)
class Gather:
    """A thread's `(vector, count)` elements, in every operand.

    `locate(operand, element, n)` gives an element's coordinates in that operand's tensor, and whether it exists.
    """

    spec: KernelSpec
    mXs: Sequence[Any]
    shape: tuple[int, int]
    locate: Callable[[TensorSpec, int, int], tuple[Any, Boolean]]

    def _runs(self, k: int, registers: cute.Tensor) -> Iterable[tuple[cute.Tensor, cute.Tensor, Boolean]]:
        """For each aligned vector, or else for each element: its memory, its registers, and whether it exists."""
        operand, (vector, count) = self.spec.tensors[k], registers.shape
        run = cute.make_layout((vector if operand.alignment else 1, 1))
        for n in range(count):
            for element in range(0, vector, run.shape[0]):
                coordinates, inside = self.locate(operand, element, n)
                memory, own = cute.domain_offset(coordinates, self.mXs[k]), cute.domain_offset((element, n), registers)
                yield cute.make_tensor(memory.iterator, run), cute.make_tensor(own.iterator, run), inside

    def load(self, positions: Iterable[int]) -> Registers:
        return {k: self._load(k) if self.spec.tensors[k].dtype else _number(self.mXs[k]) for k in positions}

    def _load(self, k: int) -> cute.Tensor:
        operand = self.spec.tensors[k]
        registers = cute.make_rmem_tensor(_distinct(operand, self.shape), TYPES[str(operand.dtype)])
        for memory, own, inside in self._runs(k, registers):
            _memory.load(operand, memory, own, _always(inside & _memory.is_wanted(operand, self.mXs)))
        return registers

    def store(self, k: int, parts: Sequence[cute.TensorSSA]) -> None:
        registers = cute.make_rmem_tensor(self.shape, self.mXs[k].element_type)
        round_into(registers, parts)
        for memory, own, inside in self._runs(k, registers):
            _memory.store(self.spec.tensors[k], own, memory, _always(inside))

    def prefetch(self, wanted: Boolean) -> None:
        """Ask L2 for the memory around each vector of the matrix."""
        for n in range(self.shape[1]):
            coordinates, inside = self.locate(self.spec.tensors[0], 0, n)
            _memory.prefetch(cute.domain_offset(coordinates, self.mXs[0]).iterator, wanted & inside)


def _distinct(operand: TensorSpec, shape: tuple[int, int]) -> tuple[int, int]:
    """`(vector, count)`, but 1 where the operand is constant. So a thread loads `y` once for all its rows."""
    return shape[0] if operand.per_element else 1, shape[1] if operand.per_row else 1


def _number(value: Any) -> cute.Tensor:
    registers = cute.make_rmem_tensor((1, 1), type(value))
    registers[0] = value
    return registers


def _always(inside: Boolean) -> _memory.Predicate:
    return lambda element, n: inside
