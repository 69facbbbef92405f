"""The `ger` family: elementwise updates. Its two kernels differ only in which elements they give to a thread."""

import functools
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from geru.toolkit import GerSpec, TensorSpec, Tile
from geru_cute._kernel import BaseKernel, unravel
from geru_cute._memory import Coord, Fragment, Registers
from geru_cute._primitives import PART_TYPES, evaluate
from geru_cute._tile import TileFragment, moved, tiling

CACHE_LINE_BYTES = 128


def update(fragment: Fragment) -> None:
    """Load, compute, store. `program.main` is `beta*a + alpha*x*y`, and then any epilogue.

    Every load is issued before the first store: bytes in flight are what fill the memory bus.
    """
    spec = fragment.spec
    assert spec.out is not None
    fragment.store(spec.out, evaluate(spec.program.main, spec.real, fragment.coords, fragment.fetch(spec.inputs)))


class TiledKernel(BaseKernel[GerSpec]):
    """A block takes one tile. A thread has the same columns in several rows, and reads its `y` once for them all."""

    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        thread, block = cute.arch.thread_idx()[0], unravel(cute.arch.block_idx()[0], divisors)
        phase, row_tile, batch = block[1], block[2], block[4:]
        column_tile = block[3] * divisors[0][0] + block[0]

        tensors = self.tensors(arguments, (*bounds, *(size for size, _, _ in divisors[4:])), strides)
        head, body = _head_and_body(self.spec, cute.domain_offset((0, phase, *batch), tensors[0]).iterator, bounds[0])
        corner = (head, phase, *batch)
        self.update_body(tensors, corner, body, divisors[1], (column_tile, row_tile), thread)
        if cutlass.const_expr(self.spec.unaligned):  # noqa: SIM102 (this condition is static, and the next is not)
            if column_tile == 0:
                self.update_head_and_tail(tensors, corner, body, divisors[1][0], row_tile, thread)

    def update_body(self, tensors: Any, corner: Any, body: Int32, period: Any, position: Any, thread: Int32) -> None:
        """Update one tile of the matrix that starts at `corner` and has one row in each period."""
        spec = self.spec
        size = body, unravel(tensors[0].shape[1] - corner[1] + period[0] - 1, (period, period))[1]

        def aligned_part(tensor: cute.Tensor) -> cute.Tensor:
            layout = cute.make_layout(size, stride=(tensor.stride[0], tensor.stride[1] * period[0]))
            return cute.make_tensor(cute.domain_offset(corner, tensor).iterator, layout)

        matrices = [aligned_part(t) if operand.dtype else t for t, operand in zip(tensors, spec.tensors, strict=True)]
        if spec.rotated:
            matrices = moved(spec, matrices, (self.rotation(matrices[0], body, position, thread), 0))
        fragment = _TransposingFragment(spec, matrices, size, position, thread)
        self.wait_for_previous_kernel()
        update(fragment)

    def rotation(self, matrix: cute.Tensor, body: Int32, position: Any, thread: Int32) -> Int32:
        """How far a thread moves along its row, if the row's body is rotated to begin at its first whole cache line."""
        tile = self.spec.tile
        thread_n, thread_m = cute.idx2crd(thread, (tile.threads_n, tile.threads_m))
        column, row = position[0] * tile.n + thread_n * tile.vector, position[1] * tile.m + thread_m
        start = cute.domain_offset((0, row), matrix).iterator
        lead = Int32(cutlass.min(_elements_before(start, CACHE_LINE_BYTES, self.spec.tensors[0]), body))
        return Int32(cutlass.select_(column + lead < body, lead, lead - body))

    def update_head_and_tail(
        self, tensors: Any, corner: Any, body: Int32, period: Int32, row_tile: Int32, thread: Int32
    ) -> None:
        """Update what the vectors leave over in the tile's rows, one element per thread."""
        tile, (head, phase, *batch) = self.spec.tile, corner
        (columns, rows), elements = tensors[0].shape[:2], 2 * tile.vector
        for start in range(0, tile.m * elements, tile.threads):
            element, row = (start + thread) & (elements - 1), (start + thread) >> (elements.bit_length() - 1)
            at = (_outside_body(element, head, body), phase + (row_tile * tile.m + row) * period, *batch)
            update(_ScalarFragment(self.spec, tensors, at, (row < tile.m) & (at[0] < columns) & (at[1] < rows)))


class FlatKernel(BaseKernel[GerSpec]):
    """A block takes the next vectors in memory, whatever rows and matrices they fall in."""

    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        tensors = self.tensors(arguments, tuple(size for size, _, _ in divisors), strides)
        head, body = _head_and_body(self.spec, tensors[0].iterator, bounds[0])
        fragment = _FlatFragment(self.spec, tensors, divisors, head, body)
        self.wait_for_previous_kernel()
        update(fragment)
        if cutlass.const_expr(self.spec.unaligned):  # noqa: SIM102 (this condition is static, and the next is not)
            if cute.arch.block_idx()[0] == 0:
                self.update_head_and_tail(tensors, divisors, head, body, bounds[0])

    def update_head_and_tail(self, tensors: Any, divisors: Any, head: Int32, body: Int32, count: Int32) -> None:
        number = _outside_body(cute.arch.thread_idx()[0], head, body)
        update(_ScalarFragment(self.spec, tensors, unravel(number, divisors), number < count))


def _elements_before(pointer: cute.Pointer, boundary: int, operand: TensorSpec) -> Int32:
    """How many elements lie from the pointer to the next multiple of `boundary` bytes."""
    return Int32(-pointer.toint() & (boundary - 1)) >> (operand.itemsize.bit_length() - 1)


def _head_and_body(spec: GerSpec, first: cute.Pointer, length: Int32) -> tuple[Int32, Int32]:
    """Of `length` contiguous elements, how many precede the first 16-byte boundary, and how many then fill vectors."""
    head = Int32(0)
    if spec.unaligned:
        head = Int32(cutlass.min(_elements_before(first, 16, spec.tensors[0]), length))
    return head, (length - head) & -spec.tile.vector if spec.tile.vectorized else length


def _outside_body(k: Int32, head: Int32, body: Int32) -> Int32:
    """The position of element `k` of the head and the tail. Together they are shorter than two vectors."""
    return Int32(cutlass.select_(k < head, k, k + body))


class _ScalarFragment(Fragment):
    """One element of a head or a tail."""

    def __init__(self, spec: GerSpec, arguments: Sequence[Any], at: Any, inside: Boolean) -> None:
        super().__init__(spec, arguments)
        self.at, self.inside = at, inside

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        return cute.domain_offset(self.at, self.arguments[k]).iterator

    def has(self, operand: TensorSpec, coord: Coord) -> Boolean:
        return self.inside


class _FlatFragment(Fragment):
    """A thread's vectors in the flat kernel. The block's threads take neighbouring vectors, several times over."""

    spec: GerSpec

    def __init__(self, spec: GerSpec, tensors: Any, divisors: Any, head: Int32, body: Int32) -> None:
        super().__init__(spec, tensors)
        tile = spec.tile
        self.elements, self.rows = tile.vector, tile.rows_per_thread
        thread, block, blocks = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        # This maps (thread, row of the fragment, block) to how far into the body a vector starts.
        numbering = cute.make_layout(
            (tile.threads_n, self.rows, blocks), stride=(tile.vector, tile.n, tile.n * self.rows)
        )
        starts = [numbering((thread, row, block)) for row in range(self.rows)]
        self._firsts, self._inside = [head + start for start in starts], [start < body for start in starts]
        self._coordinates = functools.cache(lambda element, row: unravel(self._firsts[row] + element, divisors))

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        (element, row), tensor, operand = coord, self.arguments[k], self.spec.tensors[k]
        if operand.is_contiguous:
            return tensor.iterator + (self._firsts[row] + element) * operand.parts
        if not self.spec.unaligned:
            column, *others = self._coordinates(0, row)
            return cute.domain_offset((column + element, *others), tensor).iterator
        # Here a vector may straddle rows of the matrix, so each of its elements needs coordinates of its own.
        return cute.domain_offset(self._coordinates(element, row), tensor).iterator

    def has(self, operand: TensorSpec, coord: Coord) -> Boolean:
        return self._inside[coord[1]] if operand.per_row else Boolean(True)


class _TransposingFragment(TileFragment):
    """A fragment of a tile in which some operands may be transposed. With none, it is a plain `TileFragment`.

    The block loads such an operand with a second partition of the tile, in which neighbouring threads hold neighbouring
    rows, so that a warp's reads are still contiguous. Each thread then picks its own elements out of shared memory.
    """

    def __init__(self, spec: GerSpec, matrices: Sequence[Any], size: Any, position: Any, thread: Int32) -> None:
        self._shared = {k: _shared_tiles(spec.tile, own) for k, own in enumerate(spec.tensors) if own.shared_pitch}
        super().__init__(spec, matrices, size, position, thread)
        self._thread = thread
        self._transposed = {
            k: _ColumnMajorFragment(spec, matrices, k, self.remaining, position, thread) for k in self._shared
        }

    def load_all(self, arrays: Sequence[int]) -> dict[int, Registers]:
        """Every load is issued before any is waited for."""
        loaded = {k: self._transposed.get(k, self).load(k) for k in arrays}
        return {k: self._exchanged(k, own) if k in self._transposed else own for k, own in loaded.items()}

    def _exchanged(self, k: int, loaded: Registers) -> Registers:
        operand = self.spec.tensors[k]
        (_, thread_value), dtype = tiling(self.spec.tile), PART_TYPES[str(operand.dtype)]
        for part, shared in enumerate(self._shared[k]):
            to_write = self._transposed[k].thr_copy.partition_D(shared)  # (1, columns, rows)
            for (_, number), registers in loaded.items():
                to_write[number] = registers[part]
        cute.arch.sync_threads()

        own = {coord: cute.make_rmem_tensor(operand.parts, dtype) for coord in self.coords}
        for part, shared in enumerate(self._shared[k]):
            to_read = cute.composition(shared, thread_value)[self._thread, (None, None)]  # (elements, rows)
            for coord, registers in own.items():
                registers[part] = to_read[coord]
        return own


def _shared_tiles(tile: Tile, operand: TensorSpec) -> list[cute.Tensor]:
    """Shared memory for a transposed operand: an `(n, m)` tensor of its real parts, and one of any imaginary ones."""
    layout, dtype = cute.make_layout((tile.n, tile.m), stride=(1, operand.shared_pitch)), PART_TYPES[str(operand.dtype)]
    starts = [cute.arch.alloc_smem(dtype, cute.cosize(layout), alignment=16) for _ in range(operand.parts)]
    return [cute.make_tensor(start, layout) for start in starts]


class _ColumnMajorFragment(Fragment):
    """What a thread loads of the transposed operand `k`. Its vectors have one element each."""

    def __init__(
        self, spec: GerSpec, matrices: Sequence[Any], k: int, remaining: Any, position: Any, thread: Int32
    ) -> None:
        """`remaining` and `position` are as in `TileFragment`."""
        super().__init__(spec, matrices)
        tile = spec.tile
        self.rows, tiler = tile.vector * tile.rows_per_thread, (tile.n, tile.m)
        self.thr_copy = _column_major_copy(tile, matrices[k].element_type).get_slice(thread)
        self._global = self.thr_copy.partition_S(cute.local_tile(matrices[k], tiler, position))  # (1, columns, rows)
        self._coords = self.thr_copy.partition_S(cute.make_identity_tensor(tiler))  # likewise
        self._remaining = remaining

    def pointer(self, k: int, coord: Coord) -> cute.Pointer:
        return self._global.iterator + self._global.layout(coord[1])

    def has(self, operand: TensorSpec, coord: Coord) -> Boolean:
        column, row = self._coords[coord[1]]
        return (column < self._remaining[0]) & (row < self._remaining[1])


def _column_major_copy(tile: Tile, dtype: Any) -> cute.TiledCopy:
    """Each thread copies one element, and the block repeats that until the tile is covered."""
    threads_m = min(tile.m, tile.threads)
    threads = cute.make_ordered_layout((tile.threads // threads_m, threads_m), order=(1, 0))
    return cute.make_tiled_copy_tv(
        cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype), threads, cute.make_layout((1, 1))
    )
