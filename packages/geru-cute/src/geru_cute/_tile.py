"""A thread's fragment of a tile. Matrices are indexed `(column, row)`: CuTe's first mode varies fastest."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass._mlir.dialects import llvm

from geru.toolkit import KernelSpec, TensorSpec, Tile
from geru_cute._memory import GLOBAL, Coord, Fragment


def tiling(tile: Tile) -> tuple[tuple[int, int], cute.Layout]:
    """The shape of a tile, and the layout that maps `(thread, value)` to a coordinate in it.

    In a vectorized tile a thread has neighbouring columns, so that a warp copies 512 contiguous bytes. Otherwise a
    thread's elements lie apart, so that each of a warp's scalar copies is still contiguous.
    """
    thread_step, element_step = (tile.vector, 1) if tile.vectorized else (1, tile.threads_n)
    shape = (tile.threads_n, tile.threads_m), (tile.vector, tile.rows_per_thread)
    strides = (thread_step, tile.n), (element_step, tile.n * tile.threads_m)
    return (tile.n, tile.m), cute.make_layout(shape, stride=strides)


def moved(spec: KernelSpec, matrices: Sequence[Any], by: tuple[Any, Any]) -> list[Any]:
    """The operands, with each array starting so many columns and rows later."""
    each = zip(matrices, spec.tensors, strict=True)
    return [cute.domain_offset(by, matrix) if operand.dtype else matrix for matrix, operand in each]


def _stepped(address: Int64, stride: Int32, factor: int) -> Int64:
    """`address + stride * factor` in one instruction, where the compilers would take four."""
    code, operands = f"mad.wide.s32 $0, $1, {factor}, $2;", [stride.ir_value(), address.ir_value()]
    return Int64(llvm.inline_asm(Int64.mlir_type, operands, code, "=l,r,l"))


class TileFragment(Fragment):
    def __init__(self, spec: KernelSpec, matrices: Sequence[Any], size: Any, position: Any, thread: Int32) -> None:
        """`matrices` has a 2-D tensor for each array, and `position` counts tiles. Elements past `size` are masked."""
        super().__init__(spec, matrices)
        self.elements, self.rows = spec.tile.vector, spec.tile.rows_per_thread
        tiler, thread_value = tiling(spec.tile)

        def mine(block_tile: cute.Tensor) -> cute.Tensor:  # (n, m)
            by_thread = cute.composition(block_tile, thread_value)  # (threads, (elements, rows))
            return by_thread[thread, (None, None)]  # (elements, rows)

        self._mine = {
            k: mine(cute.local_tile(matrices[k], tiler, position))
            for k, operand in enumerate(spec.tensors)
            if operand.dtype
        }
        # Tiles may hang over the edges. A tensor of coordinates, cut the same way, says which elements do.
        coords = mine(cute.make_identity_tensor(tiler))
        left = [whole - index * extent for whole, index, extent in zip(size, position, tiler, strict=True)]
        #: How many columns and rows the matrix has from the tile's corner on.
        self.remaining = columns, rows = [Int32(cutlass.min(count, type(count)(1 << 30))) for count in left]
        self.first_column = coords[0, 0][0]
        self.has_element = [
            coords[0 if spec.tile.vectorized else element, 0][0] < columns for element in range(self.elements)
        ]
        self.has_row = [coords[0, row][1] < rows for row in range(self.rows)]

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        tile, mine, operand = self.spec.tile, self._mine[k], self.spec.tensors[k]
        if tile.vectorized or self.spec.int64_indexing:
            return cute.domain_offset(coord, mine).iterator
        # Scalar accesses need many addresses, and so each must be cheap.
        address = mine.iterator.toint()
        for axis, steps in ((1, coord[1] * tile.threads_m), (0, coord[0] * tile.threads_n)):
            stride = self.arguments[k].stride[axis]  # in real parts
            if isinstance(stride, int):
                address += steps * stride // operand.parts * operand.itemsize
            elif steps:
                address = _stepped(address, Int32(stride >> (operand.parts - 1)), steps * operand.itemsize)
        return cute.make_ptr(mine.element_type, address, GLOBAL)

    def has(self, operand: TensorSpec, coord: Coord) -> Boolean:
        return (self.has_element[coord[0]] if operand.per_element else Boolean(True)) & (
            self.has_row[coord[1]] if operand.per_row else Boolean(True)
        )
