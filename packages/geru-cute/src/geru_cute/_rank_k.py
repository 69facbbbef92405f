"""The `rank_k` family. A block multiplies its parts of the two factors, and updates a tile with the result.

A factor is indexed `(row, k)`. `factor_n` has a row for each column of the matrix, and `factor_m` one for each row.
"""

from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from geru.toolkit import FactorSpec, RankKSpec
from geru_cute._branches import repeat, when
from geru_cute._fragment import Fragment
from geru_cute._kernel import Arguments, BaseKernel, each
from geru_cute._memory import GLOBAL
from geru_cute._multiply import ByFmas, OnTensorCores
from geru_cute._partition import Partition
from geru_cute._primitives import evaluate
from geru_cute._types import parts_of


class RankKKernel(BaseKernel[RankKSpec]):
    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        self.run(args)

    def run(self, args: Arguments) -> None:
        spec, thread = self.spec, cute.arch.thread_idx()[0]
        column_tile, block_m, *batch = map(Int64, args.coordinates(cute.arch.block_idx()[0]))
        columns, rows, k, k_tiles, tiles_per_block, *k_strides = map(Int64, args.bounds)
        mXs = args.tensors((rows, columns, *map(Int64, args.sizes[2:])))  # (M, N, *batch)
        mXs = each(mXs, lambda mX: mX[(None, None, *batch)])  # (M, N)
        multiplier = (OnTensorCores if spec.tensor_cores else ByFmas)(spec, thread)

        def loader(axis: int) -> FactorLoader:
            factor = multiplier.factors[axis]
            mX, mode = mXs[factor.position], 1 - axis
            layout = cute.make_layout((mX.shape[mode], k), stride=(mX.stride[mode], k_strides[axis]))
            whole = parts_of(cute.make_tensor(mX.iterator, layout))[0]
            return FactorLoader(factor, whole, multiplier.destination(axis), thread, spec.threads)

        factor_n, factor_m = loader(0), loader(1)
        # On an H200, asking L2 for the next tile before loading this one is faster in float32, and slower otherwise.
        prefetches_first = spec.mma_dtype == "float32"

        def fragment_at(row_tile: Int64) -> Fragment:
            return Fragment(spec, mXs, Partition(spec.tile, thread), (row_tile, column_tile), (rows, columns))

        def accumulate(row_tile: Int64, k_tile: Any, has_next_tile: Any) -> None:
            """Multiply one tile of each factor. The next ones, along k or further down, are loaded meanwhile."""
            if not spec.streamed:
                factor_n.put()
            factor_m.put()
            cute.arch.sync_threads()
            if spec.looped:
                factor_n.load(column_tile, k_tile + 1)
                factor_m.load(row_tile, k_tile + 1)
            elif spec.streamed:
                factor_m.load(row_tile + 1, 0, has_next_tile)
            if spec.prefetch_distance and not prefetches_first:
                fragment_at(row_tile + spec.prefetch_distance).prefetch(has_next_tile)
            multiplier.accumulate()
            if spec.looped:
                cute.arch.sync_threads()

        def update_tile(row_tile: Int64, has_next_tile: Any) -> None:
            if spec.prefetch_distance and prefetches_first:
                fragment_at(row_tile + spec.prefetch_distance).prefetch(has_next_tile)
            fragment = fragment_at(row_tile)
            inputs = fragment.load(spec.inputs)  # these loads are in flight all through the product
            multiplier.clear()
            if spec.looped:
                repeat(Int32(k_tiles), lambda k_tile: accumulate(row_tile, k_tile, False))
            else:
                accumulate(row_tile, 0, has_next_tile)
            assert spec.out is not None
            fragment.store(spec.out, evaluate(spec, spec.program.main, inputs, multiplier.totals()))

        def update_tiles() -> None:
            first = block_m * tiles_per_block
            factor_n.load(column_tile, 0)
            factor_m.load(first, 0)
            if spec.prefetch_distance:
                fragment_at(first).prefetch(Boolean(True))
            if spec.streamed:
                factor_n.put()
                multiplier.keep_factor_n()
                repeat(Int32(tiles_per_block), lambda n: update_tile(first + n, n + 1 < tiles_per_block))
            else:
                update_tile(first, False)

        self.wait_for_previous_kernel()
        if spec.skipped_by is None:
            update_tiles()
        else:
            when(mXs[spec.skipped_by][0, 0] != 0, update_tiles)


class FactorLoader:
    """Moves a factor's tiles from global memory, through registers, into shared memory.

    `load` and `put` are separate so that one tile can be in flight while the one before it is multiplied.
    """

    def __init__(
        self, factor: FactorSpec, whole: cute.Tensor, shared: list[cute.Tensor], thread: Int32, threads: int
    ) -> None:
        """`whole` points at the real parts. `shared` has a tile for those, and one for any imaginary parts."""
        self.factor, self.whole = factor, whole
        self.tiler = cute.size(shared[0], mode=[0]), cute.size(shared[0], mode=[1])
        self.copy, busy = _tiled_copy(factor, whole.element_type, *self.tiler, threads)
        self.is_busy = thread < busy if busy < threads else Boolean(True)
        self.mine = self.copy.get_slice(thread)
        # Each of these is ((vector, 1), copies down the rows, copies along k).
        self.coords = self.mine.partition_S(cute.make_identity_tensor(self.tiler))
        self.shared = [self.mine.partition_D(tile) for tile in shared]
        self.registers = [cute.make_rmem_tensor(self.coords.shape, whole.element_type) for _ in shared]

    def _tile(self, corner: tuple[Int64, Int64], part: int) -> cute.Tensor:
        """The DSL cannot derive the alignment from strides that it only learns at run time. Core checked it."""
        dtype, vector, strides = self.whole.element_type, self.factor.vector, self.whole.stride
        if vector > 1:
            coarse = cute.assume(strides[0 if self.factor.k_major else 1], divby=vector)
            strides = (coarse, 1) if self.factor.k_major else (1, coarse)
        address = (cute.domain_offset(corner, self.whole).iterator + part).toint()
        start = cute.make_ptr(dtype, address, GLOBAL, assumed_align=vector * dtype.width // 8)
        return cute.make_tensor(start, cute.make_layout(self.tiler, stride=strides))

    def load(self, row_tile: Any, k_tile: Any, wanted: Any = True) -> None:
        """Start loading a tile. What lies past the factor's last row, or past k, comes as zeros."""
        corner = Int64(row_tile) * self.tiler[0], Int64(k_tile) * self.tiler[1]
        rows_left, k_left = (
            Int32(cutlass.min(size - start, Int64(1 << 30)))
            for size, start in zip(self.whole.shape, corner, strict=True)
        )
        _, row_copies, k_copies = (cute.size(self.coords, mode=[mode]) for mode in range(3))
        inside = cute.make_rmem_tensor((1, row_copies, k_copies), Boolean)
        for i in range(row_copies):
            for j in range(k_copies):
                row, k = self.coords[0, i, j]
                inside[0, i, j] = (row < rows_left) & (k < k_left) & self.is_busy & wanted
        for part, registers in enumerate(self.registers):
            _clear(registers)
            cute.copy(self.copy, self.mine.partition_S(self._tile(corner, part)), registers, pred=inside)

    def put(self) -> None:
        """Move what was loaded to shared memory, in the type in which it is multiplied."""
        when(self.is_busy, self._put)

    def _put(self) -> None:
        for part, (registers, shared) in enumerate(zip(self.registers, self.shared, strict=True)):
            if registers.element_type is not shared.element_type or (part and self.factor.conjugated):
                registers = _converted(registers, shared.element_type, bool(part and self.factor.conjugated))
            cute.autovec_copy(registers, shared)


def _tiled_copy(factor: FactorSpec, dtype: Any, rows: int, tile_k: int, threads: int) -> tuple[cute.TiledCopy, int]:
    """A copy in which neighbouring threads take neighbouring vectors, and how many threads it has work for."""
    fine, coarse = (tile_k, rows) if factor.k_major else (rows, tile_k)
    threads_fine = min(threads, fine // factor.vector)
    threads_coarse = min(threads // threads_fine, coarse)
    if factor.k_major:
        by_thread, by_value = cute.make_ordered_layout((threads_coarse, threads_fine), order=(1, 0)), (1, factor.vector)
    else:
        by_thread, by_value = cute.make_ordered_layout((threads_fine, threads_coarse), order=(0, 1)), (factor.vector, 1)
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=factor.vector * dtype.width)
    return cute.make_tiled_copy_tv(atom, by_thread, cute.make_layout(by_value)), threads_fine * threads_coarse


def _clear(registers: cute.Tensor) -> None:
    """Clear one load's registers at a time. Otherwise scalar 16-bit values are paired, which waits for their loads."""
    for i in range(cute.size(registers, mode=[1])):
        for j in range(cute.size(registers, mode=[2])):
            registers[None, i, j].fill(0)


def _converted(registers: cute.Tensor, dtype: Any, negated: bool) -> cute.Tensor:
    converted = cute.make_rmem_tensor(registers.shape, dtype)
    for k in range(cute.size(registers)):
        value = registers[k].to(Float32) if registers.element_type.width == 16 else registers[k]
        converted[k] = -value.to(dtype) if negated else value.to(dtype)
    return converted
