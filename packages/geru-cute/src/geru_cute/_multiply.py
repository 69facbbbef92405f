"""Multiplying two tiles of factors that lie in shared memory, with a `TiledMma`.

The rows are its M, the columns its N, and k its K. An `axis` of 0 means `factor_n`, and 1 means `factor_m`.
"""

from abc import ABC, abstractmethod

from cutlass import Float16, Float32, Int32, cute
from cutlass.cute.nvgpu import warp

from geru.toolkit import RankKSpec
from geru_cute._kernel import WARP
from geru_cute._memory import SmemAllocator
from geru_cute._mma import wide_gemm
from geru_cute._partition import Partition
from geru_cute._types import TYPES

#: With at most this many threads on a multiprocessor, each can have as many registers as any thread may.
THREADS_WITH_ALL_REGISTERS = 256


class Multiplier(ABC):
    def __init__(self, spec: RankKSpec, thread: Int32) -> None:
        self.spec, self.tile, self.thread, self.dtype = spec, spec.tile, thread, TYPES[spec.mma_dtype]
        self.factors, self.extents = (spec.factor_n, spec.factor_m), (spec.tile.n, spec.tile.m)
        self.mma, self.memory = self.tiled_mma(), SmemAllocator()
        self.steps = range(spec.tile_k // self.mma.shape_mnk[2])
        #: For each factor and each of its parts, a tile `(row, k)`.
        self.shared = [
            [
                self.memory.allocate_tensor(self.dtype, self.layout(axis), byte_alignment=16)
                for _ in range(spec.tensors[factor.position].parts)
            ]
            for axis, factor in enumerate(self.factors)
        ]
        shape = self.mma.partition_shape_C(self.extents[::-1])
        #: The thread's share of each part of the product.
        self.sums = [cute.make_rmem_tensor(shape, TYPES[spec.real]) for _ in range(spec.tensors[0].parts)]
        self.kept: list[list[cute.Tensor]] = []

    @abstractmethod
    def tiled_mma(self) -> cute.TiledMma: ...

    @abstractmethod
    def layout(self, axis: int) -> cute.Layout:
        """The layout of a factor's tile in shared memory."""

    @abstractmethod
    def totals(self) -> list[cute.TensorSSA]:
        """Each part of the product, as the thread's `(rows, columns)`. After this the block may put other factors."""

    def destination(self, axis: int) -> list[cute.Tensor]:
        """Where a factor's parts are to be put."""
        return self.shared[axis]

    def partition(self, axis: int, tile: cute.Tensor) -> cute.Tensor:
        """The thread's `(values, instructions down the rows, steps along k)`."""
        mine = self.mma.get_slice(self.thread)
        return mine.partition_A(tile) if axis else mine.partition_B(tile)

    def fragment(self, axis: int, tile: cute.Tensor, step: int) -> cute.Tensor:
        """Load the thread's values for one step along k."""
        source = self.partition(axis, tile)[None, None, step]
        registers = cute.make_rmem_tensor(source.shape, self.dtype)
        cute.autovec_copy(source, registers)
        return registers

    def fragments(self, axis: int, step: int) -> list[cute.Tensor]:
        return [self.fragment(axis, tile, step) for tile in self.shared[axis]]

    def gemm(self, sums: cute.Tensor, a: cute.Tensor, b: cute.Tensor) -> None:
        cute.gemm(self.mma, sums, a, b, sums)

    def keep_factor_n(self) -> None:
        """Hold `factor_n` in registers from now on, if so few threads run that there is room."""
        if self.spec.threads * self.spec.min_blocks_per_sm <= THREADS_WITH_ALL_REGISTERS:
            cute.arch.sync_threads()
            self.kept = [self.fragments(0, step) for step in self.steps]

    def clear(self) -> None:
        for sums in self.sums:
            sums.fill(0)

    def accumulate(self) -> None:
        """Add the product of what shared memory holds to the sums."""
        for step in self.steps:
            factor_n, factor_m = self.kept[step] if self.kept else self.fragments(0, step), self.fragments(1, step)
            for p, a in enumerate(factor_m):
                for q, b in enumerate(factor_n):
                    if p and q:  # two imaginary parts give a real one, negated
                        a.store(-a.load())
                    self.gemm(self.sums[p ^ q], a, b)


class ByFmas(Multiplier):
    """Each thread computes its own fragment of the tile, as an outer product for each k.

    The rows of a factor that it needs are made neighbours in shared memory, so that it loads them as vectors.
    """

    def by_thread(self, axis: int) -> cute.Layout:
        tile = self.tile
        threads, values = (tile.threads_m, tile.rows_per_thread) if axis else (tile.threads_n, tile.vector)
        return cute.make_layout((threads, values), stride=(values, 1))

    def tiled_mma(self) -> cute.TiledMma:
        threads = cute.make_layout((self.tile.threads_m, self.tile.threads_n, 1), stride=(self.tile.threads_n, 1, 0))
        permutation = self.by_thread(1), self.by_thread(0), None
        return cute.make_tiled_mma(cute.nvgpu.MmaUniversalOp(self.dtype), threads, permutation)

    def layout(self, axis: int) -> cute.Layout:
        rows = self.extents[axis]
        return cute.make_layout((rows, self.spec.tile_k), stride=(1, rows + 128 // self.dtype.width))

    def destination(self, axis: int) -> list[cute.Tensor]:
        if axis == 0 and self.tile.vectorized:  # those are neighbours already
            return self.shared[axis]
        tiler = self.by_thread(axis), cute.make_layout(self.spec.tile_k)
        return [cute.composition(tile, tiler) for tile in self.shared[axis]]

    def totals(self) -> list[cute.TensorSSA]:
        if self.spec.streamed:
            cute.arch.sync_threads()
        return [sums.load().reshape((self.tile.rows_per_thread, self.tile.vector)) for sums in self.sums]


class OnTensorCores(Multiplier):
    """A warp makes 16×8 results with one instruction, and each of its threads gets 2×2 of them.

    That shape allows no 16-byte accesses, so the results go through shared memory into the layout of a `Fragment`.
    """

    def tiled_mma(self) -> cute.TiledMma:
        (width, height), warps, is_narrow = self.extents, self.spec.threads // WARP, self.dtype.width == 16
        # Of the ways to arrange the warps, the one with the squarest shares reads least from shared memory.
        ways = [(warps >> n, 1 << n) for n in range(warps.bit_length())]
        ways = [(warps_m, warps_n) for warps_m, warps_n in ways if min(height // warps_m, width // warps_n) >= 16]
        warps_m, warps_n = min(ways, key=lambda way: height // way[0] + width // way[1])
        if is_narrow:  # one ldmatrix serves two instructions along the columns
            op = warp.MmaF16BF16Op(self.dtype, Float32, (16, 8, 16))
            return cute.make_tiled_mma(op, (warps_m, warps_n, 1), (16 * warps_m, 16 * warps_n, 16))
        op = warp.MmaF16BF16Op(Float16, Float32, (16, 8, 8))  # it only partitions the operands: see `_mma.py`
        return cute.make_tiled_mma(op, (warps_m, warps_n, 1))

    def layout(self, axis: int) -> cute.Layout:
        """It keeps the order of global memory. The padding spreads a warp's reads over all the banks."""
        rows = self.extents[axis]
        strides = (self.spec.tile_k + 8, 1) if self.factors[axis].k_major else (1, rows + 128 // self.dtype.width)
        return cute.make_layout((rows, self.spec.tile_k), stride=strides)

    def fragment(self, axis: int, tile: cute.Tensor, step: int) -> cute.Tensor:
        if self.dtype.width > 16:
            return super().fragment(axis, tile, step)
        atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(not self.factors[axis].k_major, 4), self.dtype)
        copy = (cute.make_tiled_copy_A if axis else cute.make_tiled_copy_B)(atom, self.mma)
        mine, this_step = copy.get_slice(self.thread), cute.local_tile(tile, (self.extents[axis], 16), (0, step))
        registers = cute.make_rmem_tensor(self.partition(axis, this_step).shape, self.dtype)
        cute.copy(copy, mine.partition_S(this_step), mine.retile(registers))
        return registers[None, None, 0]

    def gemm(self, sums: cute.Tensor, a: cute.Tensor, b: cute.Tensor) -> None:
        (super().gemm if self.dtype.width == 16 else wide_gemm)(sums, a, b)

    def result_buffer(self) -> cute.Tensor:
        """Shared memory for one part of the tile. It is laid out to avoid bank conflicts."""
        width, height = self.extents
        layout = cute.make_layout((height, width), stride=(width + 8, 1))
        if self.tile.vectorized and self.tile.vector == 8:
            # The two halves of a vector lie apart, so that a warp's read of either is contiguous.
            layout = cute.make_layout((height, (4, 2, width // 8)), stride=(width + 8, (1, width // 2 + 4, 4)))
        return self.memory.allocate_tensor(TYPES[self.spec.real], layout, byte_alignment=16)

    def totals(self) -> list[cute.TensorSSA]:
        buffers, results = [self.result_buffer() for _ in self.sums], []
        for sums, buffer in zip(self.sums, buffers, strict=True):
            cute.autovec_copy(sums, self.mma.get_slice(self.thread).partition_C(buffer))
        cute.arch.sync_threads()
        partition = Partition(self.tile, self.thread)
        for buffer in buffers:
            registers = partition.registers(buffer.element_type)
            cute.autovec_copy(partition.by_vector(partition(buffer)), partition.by_vector(registers))
            results.append(registers.load())
        return results
