"""A tile with operands of which the block's part is one run of memory.

The block moves that run 16 bytes at a time, wherever its rows begin and end, and each thread reaches its own elements
in shared memory. There the run lies as far past a 16-byte boundary as it does in global memory.
"""

import math
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import Slot, Variant
from geru_cute._groups import Group
from geru_cute._memory import SHARED, Coord, Patch, Registers, Results, copy
from geru_cute._primitives import PART_TYPES
from geru_cute._tile import Tile, tiling
from geru_cute._walk import rim


def _extent(tile: "StagedTile", matrix: cute.Tensor) -> tuple[Int32, Int32]:
    """How many elements a block's run has, and how many of them belong to the groups before this thread's."""
    v = tile.variant
    if v.stack > 1:  # each group has a whole matrix
        size = Int32(matrix.shape[0]) * Int32(matrix.shape[1])
        return tile.group.count * size, tile.group.place * size
    most_lines = Int32(tiling(v)[0][1 - v.reduced])
    lines = Int32(cutlass.max(cutlass.min(tile.left[1 - v.reduced], most_lines), Int32(0)))
    return lines * Int32(matrix.shape[v.reduced]), Int32(0)


def _copies(v: Variant, itemsize: int, phase: Int32, count: Int32) -> list[tuple[Int32, int, Boolean]]:
    """A thread's copies of a run that starts `phase` bytes past a boundary: first element, bytes, and if it exists.

    They are some vectors of the aligned body, and one element of the rim before and after that.
    """
    thread, vector = cute.arch.thread_idx()[0], 16 // itemsize
    head = Int32(cutlass.min((-phase & 15) >> (itemsize.bit_length() - 1), count))
    body = (count - head) & -vector
    starts = [(turn * v.threads + thread) * vector for turn in range(math.ceil(v.vector * v.unroll / vector))]
    single = rim(thread, head, body)
    return [*((head + start, 16, start < body) for start in starts), (single, itemsize, single < count)]


class _Run(Patch):
    """One operand's run. As a patch, it is the thread's own elements in shared memory."""

    space = SHARED

    def __init__(self, tile: "StagedTile", k: int) -> None:
        super().__init__(tile.variant, tile.arguments)
        self.elements, self.turns, self._tile, self._k = tile.elements, tile.turns, tile, k
        matrix, operand, (tiler, thread_value) = tile.arguments[k], tile.variant.slots[k], tiling(tile.variant)
        self._dtype, self._parts = PART_TYPES[str(operand.dtype)], operand.parts
        count, before = _extent(tile, matrix)

        # Where the run starts in each kind of memory.
        self._global = cute.local_tile(matrix, tiler, tile.position).iterator + Int64(-before * operand.parts)
        phase = Int32(self._global.toint()) & 15
        self._shared = cute.make_ptr(self._dtype, tile.stage.toint() + phase, SHARED, assumed_align=operand.itemsize)
        self._copies = _copies(tile.variant, operand.itemsize, phase, count)

        strides = tuple(stride if isinstance(stride, int) else Int32(stride) for stride in matrix.stride)
        group_tile = cute.make_tensor(self._shared + before * operand.parts, cute.make_layout(tiler, stride=strides))
        self._mine = cute.composition(group_tile, thread_value)[tile.group.member, (None, None)]  # (elements, turns)

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        """An element that does not exist still lies within the buffer."""
        return cute.domain_offset(coord, self._mine).iterator

    def has(self, operand: Slot, coord: Coord) -> Boolean:
        return self._tile.has(operand, coord)

    def _piece(self, run: cute.Pointer, first: Int32, size: int) -> cute.Tensor:
        dtype = Int32 if size == 16 else self._dtype
        start = cute.make_ptr(dtype, (run + first * self._parts).toint(), run.memspace, assumed_align=size)
        return cute.make_tensor(start, cute.make_layout(((8 * size // dtype.width, 1), 1)))

    def _read(self, run: cute.Pointer, wanted: Boolean) -> list[cute.Tensor]:
        loaded = []
        for first, size, exists in self._copies:
            piece = self._piece(run, first, size)
            loaded.append(cute.make_rmem_tensor(piece.layout, piece.element_type))
            cute.recast_tensor(loaded[-1], cutlass.Int8 if size == 1 else piece.element_type).fill(0)
            copy(piece, loaded[-1], exists & wanted)
        return loaded

    def _write(self, run: cute.Pointer, loaded: list[cute.Tensor]) -> None:
        for (first, size, exists), registers in zip(self._copies, loaded, strict=True):
            copy(registers, self._piece(run, first, size), exists)

    def start_loading(self) -> list[cute.Tensor]:
        return self._read(self._global, self.is_wanted(self._k))

    def own_elements(self, loaded: list[cute.Tensor]) -> Registers:
        cute.arch.sync_threads()  # other warps may still be using the buffer for another operand
        self._write(self._shared, loaded)
        cute.arch.sync_threads()
        own = {}
        for coord in self.coords:
            element = self.memory(self._k, coord)
            own[coord] = cute.make_rmem_tensor(element.layout, element.element_type)
            copy(element, own[coord], Boolean(True))
        return own

    def store_through_shared(self, results: Results) -> None:
        cute.arch.sync_threads()
        self.store(self._k, results)
        cute.arch.sync_threads()
        self._write(self._global, self._read(self._shared, Boolean(True)))


class StagedTile(Tile):
    def __init__(
        self, variant: Variant, matrices: Sequence[Any], size: Any, tile: Any, group: Group, stage: cute.Pointer
    ) -> None:
        super().__init__(variant, matrices, size, tile, group.member)
        self.position, self.group, self.stage = tile, group, stage

    def load_all(self, arrays: Sequence[int]) -> dict[int, Registers]:
        """Every load is issued before any is waited for."""
        runs = {k: _Run(self, k) for k in arrays if self.variant.slots[k].staged}
        started = {k: run.start_loading() for k, run in runs.items()}
        loaded = {k: self.load(k) for k in arrays if k not in runs}
        return loaded | {k: run.own_elements(started[k]) for k, run in runs.items()}

    def store(self, k: int, results: Results, first: int = 0) -> None:
        if self.variant.slots[k].staged:
            _Run(self, k).store_through_shared(results)
        else:
            super().store(k, results, first)
