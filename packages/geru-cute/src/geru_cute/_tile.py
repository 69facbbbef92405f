"""A thread's part of a tile. Matrices are indexed `(column, row)`: CuTe's first mode varies fastest."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from geru.toolkit import Slot, Variant
from geru_cute._memory import Coord, Patch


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
        columns, rows = (Int32(cutlass.min(count, type(count)(1 << 30))) for count in left)
        self.has_element = [
            coords[0 if variant.packed else element, 0][0] < columns for element in range(self.elements)
        ]
        self.has_turn = [coords[0, turn][1] < rows for turn in range(self.turns)]
        if variant.even:  # no tile hangs over an edge, so only the padding entries of an index need a mask
            element, turn = (
                n > 0 if variant.index and axis == variant.reduced else Boolean(True) for axis, n in enumerate(size)
            )
            self.has_element, self.has_turn = [element] * self.elements, [turn] * self.turns

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        return cute.domain_offset(coord, self._mine[k]).iterator

    def has(self, operand: Slot, coord: Coord) -> Boolean:
        return (self.has_element[coord[0]] if operand.by_lane else Boolean(True)) & (
            self.has_turn[coord[1]] if operand.by_turn else Boolean(True)
        )
