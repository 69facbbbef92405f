"""A thread's part of a tile. Matrices are indexed `(column, row)`: CuTe's first mode varies fastest."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from geru.toolkit import Slot, Variant
from geru_cute._memory import Patch, Place


def tiling(v: Variant) -> tuple[tuple[int, int], cute.Layout]:
    """The shape of a tile, and the layout that maps `(thread, value)` to a place in it.

    A packed vector is neighbouring columns, so that a warp's copy is one run of 512 bytes. Otherwise a
    thread's lanes lie apart, so that each of a warp's narrow copies is still one run.
    """
    width = v.across * v.vector
    thread_step, lane_step = (v.vector, 1) if v.packed else (1, v.across)
    shape = (v.across, v.down), (v.vector, v.unroll)
    strides = (thread_step, width), (lane_step, width * v.down)
    return (width, v.down * v.unroll), cute.make_layout(shape, stride=strides)


class Tile(Patch):
    def __init__(self, variant: Variant, matrices: Sequence[Any], size: Any, tile: Any, thread: Int32) -> None:
        """`matrices` has a 2-D tensor for each array. Elements at or past `size` are left alone."""
        super().__init__(variant, matrices)
        self.lanes, self.turns = variant.vector, variant.unroll
        tiler, thread_value = tiling(variant)

        def mine(block_tile: cute.Tensor) -> cute.Tensor:  # (width, height)
            by_thread = cute.composition(block_tile, thread_value)  # (threads, (lanes, turns))
            return by_thread[thread, (None, None)]  # (lanes, turns)

        self._mine = {
            k: mine(cute.local_tile(matrices[k], tiler, tile)) for k, slot in enumerate(variant.slots) if slot.dtype
        }
        # Tiles may hang over the edges. A tensor of coordinates, cut the same way, says which elements do.
        places = mine(cute.make_identity_tensor(tiler))
        left = [whole - index * extent for whole, index, extent in zip(size, tile, tiler, strict=True)]
        columns, rows = (Int32(cutlass.min(count, type(count)(1 << 30))) for count in left)
        self.has_lane = [places[0 if variant.packed else lane, 0][0] < columns for lane in range(self.lanes)]
        self.has_turn = [places[0, turn][1] < rows for turn in range(self.turns)]
        if variant.even:  # then only an index can make a line empty
            lane, turn = (
                n > 0 if variant.index and axis == variant.reduced else Boolean(True) for axis, n in enumerate(size)
            )
            self.has_lane, self.has_turn = [lane] * self.lanes, [turn] * self.turns

    def pointer(self, k: int, place: Place) -> cute.Pointer:
        return cute.domain_offset(place, self._mine[k]).iterator

    def has(self, slot: Slot, place: Place) -> Boolean:
        return (self.has_lane[place[0]] if slot.by_lane else Boolean(True)) & (
            self.has_turn[place[1]] if slot.by_turn else Boolean(True)
        )
