"""A thread's part of a tile. Matrices are indexed `(column, row)`: CuTe's first mode varies fastest."""

import itertools
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass._mlir.dialects import llvm

from geru.toolkit import Slot, Variant
from geru_cute._memory import GLOBAL, Coord, Patch, prefetch

SECTOR_BYTES = 32


def tiling(v: Variant) -> tuple[tuple[int, int], cute.Layout]:
    """The shape of a tile, and the layout that maps `(thread, value)` to a coordinate in it.

    A packed vector is neighbouring columns, so that a warp's copy is one run of 512 bytes. Otherwise a
    thread's elements lie apart, so that each of a warp's narrow copies is still one run.
    """
    width = v.across * v.vector
    thread_step, element_step = (v.vector, 1) if v.packed else (1, v.across)
    shape = (v.across, v.down), (v.vector, v.unroll)
    strides = (thread_step, width), (element_step, width * v.down)
    return (width, v.down * v.unroll), cute.make_layout(shape, stride=strides)


def moved(v: Variant, matrices: Sequence[Any], by: tuple[Any, Any]) -> list[Any]:
    """The operands, with each array starting so many columns and rows later."""
    each = zip(matrices, v.slots, strict=True)
    return [cute.domain_offset(by, matrix) if slot.dtype else matrix for matrix, slot in each]


def _stepped(address: Int64, stride: Int32, factor: int) -> Int64:
    """`address + stride * factor` in one instruction, where the compilers would take four."""
    code, operands = f"mad.wide.s32 $0, $1, {factor}, $2;", [stride.ir_value(), address.ir_value()]
    return Int64(llvm.inline_asm(Int64.mlir_type, operands, code, "=l,r,l"))


class Tile(Patch):
    def __init__(self, variant: Variant, matrices: Sequence[Any], size: Any, tile: Any, thread: Int32) -> None:
        """`matrices` has a 2-D tensor for each array. Elements at or past `size` are left alone."""
        super().__init__(variant, matrices)
        self.elements, self.turns = variant.vector, variant.unroll
        tiler, thread_value = tiling(variant)

        def mine(block_tile: cute.Tensor) -> cute.Tensor:  # (width, height)
            by_thread = cute.composition(block_tile, thread_value)  # (threads, (elements, turns))
            return by_thread[thread, (None, None)]  # (elements, turns)

        self._mine = {
            k: mine(cute.local_tile(matrices[k], tiler, tile))
            for k, operand in enumerate(variant.slots)
            if operand.dtype
        }
        # Tiles may hang over the edges. A tensor of coordinates, cut the same way, says which elements do.
        coords = mine(cute.make_identity_tensor(tiler))
        left = [whole - index * extent for whole, index, extent in zip(size, tile, tiler, strict=True)]
        #: How many columns and rows there are from the tile's corner on.
        self.left = columns, rows = [Int32(cutlass.min(count, type(count)(1 << 30))) for count in left]
        self._first_column = coords[0, 0][0]
        self.has_element = [
            coords[0 if variant.packed else element, 0][0] < columns for element in range(self.elements)
        ]
        self.has_turn = [coords[0, turn][1] < rows for turn in range(self.turns)]
        along, abreast = (self.has_turn, self.has_element) if variant.reduced else (self.has_element, self.has_turn)
        if variant.snug:
            along[:-1] = [Boolean(True)] * (len(along) - 1)
        if variant.even:  # then only the padding entries of an index need a mask: they have no lines
            has_lines = size[1 - variant.reduced] > 0 if variant.index else Boolean(True)
            along[:], abreast[:] = [Boolean(True)] * len(along), [has_lines] * len(abreast)

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        v, mine, operand = self.variant, self._mine[k], self.variant.slots[k]
        if v.packed or v.long:
            return cute.domain_offset(coord, mine).iterator
        # Single elements need many addresses, and so each must be cheap.
        address = mine.iterator.toint()
        for axis, steps in ((1, coord[1] * v.down), (0, coord[0] * v.across)):
            stride = self.arguments[k].stride[axis]  # in real parts
            if isinstance(stride, int):
                address += steps * stride // operand.parts * operand.itemsize
            elif steps:
                address = _stepped(address, Int32(stride >> (operand.parts - 1)), steps * operand.itemsize)
        return cute.make_ptr(mine.element_type, address, GLOBAL)

    def prefetch_rows(self, wanted: Boolean) -> None:
        """Ask L2 for the matrix, whose stride along a row is 1. A thread asks for a run of each of its rows."""
        v, matrix = self.variant, self.variant.slots[0]
        if v.packed:
            return self.prefetch(wanted)
        for turn, start in itertools.product(range(self.turns), range(0, v.vector, SECTOR_BYTES // matrix.itemsize)):
            column = self._first_column * v.vector + start
            pointer = self.pointer(0, (0, turn)) + (column - self._first_column) * matrix.parts
            prefetch(pointer, wanted & self.has_turn[turn] & (column < self.left[0]))

    def has(self, operand: Slot, coord: Coord) -> Boolean:
        return (self.has_element[coord[0]] if operand.by_lane else Boolean(True)) & (
            self.has_turn[coord[1]] if operand.by_turn else Boolean(True)
        )
