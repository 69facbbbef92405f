"""A tile with operands that lie the other way in memory.

The block loads such an operand with a second partition of the tile, in which neighbouring threads hold neighbouring
rows, so that a warp still reads one run. Each thread then picks its own elements out of shared memory.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Int32, cute

from geru.toolkit import Slot, Variant
from geru_cute._memory import Coord, Patch, Registers
from geru_cute._primitives import PART_TYPES
from geru_cute._shared import Shared
from geru_cute._tile import Tile, tiling


def _copy_down_the_rows(v: Variant, dtype: Any) -> cute.TiledCopy:
    """Each thread copies one element, and the block repeats that until the tile is covered."""
    height = min(v.down * v.unroll, v.threads)
    threads = cute.make_ordered_layout((v.threads // height, height), order=(1, 0))
    return cute.make_tiled_copy_tv(
        cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype), threads, cute.make_layout((1, 1))
    )


class _DownTheRows(Patch):
    """A thread's part of one operand's tile, in that second partition. It has one element in each turn."""

    def __init__(self, v: Variant, matrices: Sequence[Any], k: int, left: Any, tile: Any, thread: Int32) -> None:
        """`left` is as in `Tile`."""
        super().__init__(v, matrices)
        self.turns, (tiler, _) = v.vector * v.unroll, tiling(v)
        self.thr_copy = _copy_down_the_rows(v, matrices[k].element_type).get_slice(thread)
        self._global = self.thr_copy.partition_S(cute.local_tile(matrices[k], tiler, tile))  # (1, columns, rows)
        self._coords = self.thr_copy.partition_S(cute.make_identity_tensor(tiler))  # likewise
        self._left = left

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        return self._global.iterator + self._global.layout(coord[1])

    def has(self, operand: Slot, coord: Coord) -> Boolean:
        column, row = self._coords[coord[1]]
        return (column < self._left[0]) & (row < self._left[1])


class CrosswiseTile(Tile):
    """With no such operands it is a plain `Tile`."""

    def __init__(
        self, v: Variant, matrices: Sequence[Any], size: Any, tile: Any, thread: Int32, shared: Shared
    ) -> None:
        super().__init__(v, matrices, size, tile, thread)
        self._thread, self._planes = thread, shared.planes
        self._turned = {k: _DownTheRows(v, matrices, k, self.left, tile, thread) for k in shared.planes}

    def load_all(self, arrays: Sequence[int]) -> dict[int, Registers]:
        """Every load is issued before any is waited for."""
        loaded = {k: self._turned.get(k, self).load(k) for k in arrays}
        return {k: self._exchanged(k, own) if k in self._turned else own for k, own in loaded.items()}

    def _exchanged(self, k: int, loaded: Registers) -> Registers:
        v, operand = self.variant, self.variant.slots[k]
        (_, thread_value), dtype, planes = tiling(v), PART_TYPES[str(operand.dtype)], self._planes[k]
        if v.looped:
            cute.arch.sync_threads()  # other warps may still be reading the previous tile
        for part, plane in enumerate(planes):
            to_write = self._turned[k].thr_copy.partition_D(plane)  # (1, columns, rows)
            for (_, turn), registers in loaded.items():
                to_write[turn] = registers[part]
        cute.arch.sync_threads()

        own = {coord: cute.make_rmem_tensor(operand.parts, dtype) for coord in self.coords}
        for part, plane in enumerate(planes):
            to_read = cute.composition(plane, thread_value)[self._thread, (None, None)]  # (elements, turns)
            for coord, registers in own.items():
                registers[part] = to_read[coord]
        return own
