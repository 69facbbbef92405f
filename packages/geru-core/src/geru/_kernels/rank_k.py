"""The `rank_k` family, for calls that multiply two factors."""

import math
from collections.abc import Iterator
from dataclasses import replace

from geru._base.positions import ALPHA, OUT, A, X, Y
from geru._base.symbolic import computed
from geru._base.types import ITEMSIZES
from geru._ir.program import after_product, only_product
from geru._kernels import rank_k_configs, recurrent
from geru._kernels.job import Job, KernelLaunch
from geru._kernels.rank_k_configs import RankKConfig
from geru._kernels.sizes import (
    VECTOR_BYTES,
    aligned_half,
    blocks_that_fit,
    ceil_div,
    check_grid,
    common_vector,
    divisors,
    needs_64_bits,
    power_of_two,
)
from geru._kernels.space import Space
from geru._kernels.specs import FactorSpec, LaunchArgs, RankKSpec, TensorSpec, Tile
from geru._ops.buffer import FOLD

#: Up to this k, plain FMAs keep up with memory, unless the factors have 16 bits.
SMALL_K = 4
#: Tensor cores take no less than this on any axis.
LEAST_EDGE = 16
#: With fewer blocks than this a card has room to spare, so a tile need not fit the matrix well.
FEW_BLOCKS = 256
#: The most that a block's factors take of shared memory.
FACTOR_BYTES = 48 << 10
#: The shared memory that CUDA keeps for itself, for each block.
RESERVED_BYTES = 1 << 10
#: A product whose rows are summed is made in parts of at most this size, which the L2 cache holds.
PART_BYTES = 16 << 20


def candidates(job: Job) -> list[RankKConfig]:
    if job.program.reductions:
        job = _into_the_workspace(job, next(_parts(job, job.space)))
    best = _Product(job).best()
    taller = replace(best, tile_n=best.tile_n // 2, tile_m=best.tile_m * 2)
    others = (replace(config, tiles_per_block=tiles) for config in (best, taller) for tiles in (1, 4, 16))
    return list(dict.fromkeys([best, *others]))


def launches(job: Job, config: RankKConfig) -> list[KernelLaunch]:
    """If rows are summed, one launch leaves a part of the product in the workspace, and the next reads that as `X`."""
    if not job.program.reductions:
        return [] if 0 in job.space.shape else [_Product(job).launch(config)]
    found: list[KernelLaunch] = []
    for part in _parts(job, job.space):
        job.workspace.used = 0
        product = _into_the_workspace(job, part)
        space, program = part.with_tensor(X, product.space.tensors[OUT]), after_product(job.program, X)
        summing = replace(job, space=space, program=program)
        found += launches(product, config)
        found += recurrent.launches(summing, job.first_supported(recurrent.candidates(summing)))
    return found


def _parts(job: Job, space: Space) -> Iterator[Space]:
    """Rows stay whole, and batch axes are cut first."""
    axes = [axis for axis, size in enumerate(space.shape[:-1]) if size > 1]
    if not axes or math.prod(space.shape) <= PART_BYTES // ITEMSIZES[job.real]:
        yield space
    else:
        half = aligned_half(space.shape[axes[0]])
        yield from _parts(job, space.sliced(axes[0], 0, half))
        yield from _parts(job, space.sliced(axes[0], half, space.shape[axes[0]] - half))


def _into_the_workspace(job: Job, part: Space) -> Job:
    product = job.workspace.allocate(part.shape, part.finest_first(OUT), job.real)
    return job.derived(part.with_tensor(A, product).with_tensor(OUT, product), only_product(), OUT)


class _Product:
    def __init__(self, job: Job) -> None:
        problem, shape, strides = job.problem, job.space.shape, job.space.strides[OUT]
        *batch, m, n = range(len(shape))
        is_row_major = shape[m] == 1 or (shape[n] > 1 and abs(strides[n]) <= abs(strides[m]))
        self._space = space = job.space.permuted([*((n, m) if is_row_major else (m, n)), *reversed(batch)])
        self._job, self._device, self._k = replace(job, space=space), job.device, problem.x.shape[-1]
        #: The positions of the factor of the kernel's columns, and of that of its rows.
        self._positions = (Y, X) if is_row_major else (X, Y)
        self._parts = [1 + space.tensors[k].is_complex for k in self._positions]

        vector = space.full_vector
        self._vectorized = vector > 1 and space.shape[0] % vector == 0 and space.widest_vector((A, OUT)) == vector
        x, mma_types = problem.x, job.device.mma_types
        is_narrow = x.dtype == problem.y.dtype and x.itemsize == 2 and space.itemsize <= 4 and x.dtype in mma_types
        self._dtype = x.dtype if is_narrow else job.real
        self._tensor_cores = is_narrow or (job.real in mma_types and self._k > SMALL_K)

    def best(self) -> RankKConfig:
        if self._space.itemsize <= 4 and not self._vectorized and self._k <= 32:
            return rank_k_configs.SCALAR
        on_tensor_cores = rank_k_configs.BY_64_ROWS if self._device.mma_rows == 64 else rank_k_configs.ON_TENSOR_CORES
        table = on_tensor_cores if self._tensor_cores else rank_k_configs.BY_FMAS
        by_k = table[self._space.itemsize, ITEMSIZES[self._dtype]]
        return by_k[next((most for most in by_k if self._k <= most), max(by_k))]

    def launch(self, config: RankKConfig) -> KernelLaunch:
        space, device, config = self._space, self._device, self._fitted(config)
        (columns, rows, *batch), tile_k = space.shape, self._tile_k(config)
        column_tiles, row_tiles = ceil_div(columns, config.tile_n), ceil_div(rows, config.tile_m)
        looped, blocks_per_sm = self._k > tile_k, self._blocks_per_sm(config, tile_k)
        streamed, tiles = config.tiles_per_block > 1 and not looped, 1
        if streamed:
            side_by_side, at_once = column_tiles * math.prod(batch), blocks_per_sm * max(1, device.processors)
            tiles = computed(_tiles_for_full_waves, side_by_side, row_tiles, config.tiles_per_block, at_once)
        grid = column_tiles, ceil_div(row_tiles, tiles), *batch
        check_grid(math.prod(grid), device)
        bounds = columns, rows, self._k, ceil_div(self._k, tile_k), tiles, *map(self._stride_along_k, self._positions)
        args = LaunchArgs(math.prod(grid), bounds, divisors(grid), space.strides)

        vector = space.full_vector
        vector = vector if self._vectorized else max(1, min(vector, 4, config.tile_n // device.warp))
        threads_m = config.threads // (config.tile_n // vector)
        tensors = space.tiled_specs(vector, self._vectorized)
        for axis, k in enumerate(self._positions):
            tensors[k] = TensorSpec(tensors[k].dtype, (axis, *range(2, len(space.shape))))
        spec = RankKSpec(
            tile=Tile(config.tile_n // vector, threads_m, config.tile_m // threads_m, vector, self._vectorized),
            factor_n=self._factor(0),
            factor_m=self._factor(1),
            tile_k=tile_k,
            mma_dtype=self._dtype,
            tensor_cores=self._tensor_cores,
            looped=looped,
            streamed=streamed,
            prefetch_distance=int(streamed and config.prefetch),
            shared_bytes=device.shared_bytes - RESERVED_BYTES,
            skipped_by=ALPHA if self._job.problem.recipe == FOLD.name and self._job.problem.alpha else None,
            min_blocks_per_sm=blocks_per_sm,
            int64_indexing=needs_64_bits(args),
            **self._job.spec_fields(tensors),
        )
        return KernelLaunch(spec, args, space.tensors)

    def _stride_along_k(self, position: int) -> int:
        return (self._job.problem.x if position == X else self._job.problem.y).strides[-1]

    def _factor(self, axis: int) -> FactorSpec:
        """Its vector is the longest that its sizes, its strides and its address allow."""
        position, problem = self._positions[axis], self._job.problem
        tensor, along_k = self._space.tensors[position], self._stride_along_k(position)
        along_axis = tensor.strides[axis]
        k_major = along_axis == 0 or 0 < abs(along_k) <= abs(along_axis)
        finest, other = (along_k, along_axis) if k_major else (along_axis, along_k)
        vector = 1
        if finest == 1 and not tensor.is_complex:
            leads = tensor.misalignment // tensor.itemsize, other, self._k * k_major, *tensor.strides[2:]
            vector = common_vector(VECTOR_BYTES // tensor.itemsize, *leads)
            vector = vector if k_major or self._space.shape[axis] % vector == 0 else 1
        conjugated = problem.x.conj if position == X else problem.y.conj != problem.conjugate
        return FactorSpec(position, k_major, vector, finest == 1, conjugated and tensor.is_complex)

    def _fitted(self, config: RankKConfig) -> RankKConfig:
        """Other tiles for narrow, flat or tiny matrices, if there is enough work to be worth another kernel."""
        columns, rows, *batch = self._space.shape
        if 2 * columns > config.tile_n and 2 * rows > config.tile_m:
            return config
        # A fold's bits must not depend on the batch, and so neither may its tile.
        blocks = ceil_div(columns, config.tile_n) * ceil_div(rows, config.tile_m) * math.prod(batch)
        if self._job.problem.recipe != FOLD.name and blocks < FEW_BLOCKS:
            return config
        area = config.tile_n * config.tile_m
        tile_n = max(LEAST_EDGE, power_of_two(columns, most=config.tile_n))
        tile_m = min(area // tile_n, max(LEAST_EDGE, power_of_two(rows, most=128)))
        threads = max(self._device.warp, config.threads * tile_n * tile_m // area)
        return replace(config, threads=threads, tile_n=tile_n, tile_m=tile_m)

    def _bytes_for_each_k(self, config: RankKConfig) -> int:
        """What both factors take of shared memory."""
        return (config.tile_n * self._parts[0] + config.tile_m * self._parts[1]) * ITEMSIZES[self._dtype]

    def _tile_k(self, config: RankKConfig) -> int:
        """All of k if shared memory holds that. Otherwise less, as the next tile of both then waits in registers."""
        fitting = min(FACTOR_BYTES, self._device.shared_bytes // 4) // self._bytes_for_each_k(config)
        least, most = (LEAST_EDGE, 128) if self._tensor_cores else (2, 16)
        room = min(most, power_of_two(fitting + 1) // 2)
        return max(least, power_of_two(self._k) if self._k <= room else min(room, max(room // 2, 16)))

    def _blocks_per_sm(self, config: RankKConfig, tile_k: int) -> int:
        """With tensor cores, the results take shared memory too."""
        results = config.tile_n * config.tile_m * ITEMSIZES[self._job.real] * max(self._parts) * self._tensor_cores
        by_memory = self._device.shared_bytes // (self._bytes_for_each_k(config) * tile_k + results + RESERVED_BYTES)
        return max(1, min(by_memory, blocks_that_fit(config.threads, config.max_registers)))


def _tiles_for_full_waves(side_by_side: int, row_tiles: int, most: int, at_once: int) -> int:
    """How many tiles each block should take.

    A card runs `at_once` blocks, and then the next wave of them. Long blocks make few waves, so a last one that is
    nearly empty would cost much. Setting a block up costs about as much as a tile.
    """
    fewest = ceil_div(side_by_side * ceil_div(row_tiles, most), at_once)
    choices = (ceil_div(row_tiles, waves * at_once // side_by_side) for waves in range(fewest, fewest + 3))
    return min(choices, key=lambda tiles: ceil_div(side_by_side * ceil_div(row_tiles, tiles), at_once) * (tiles + 1))
