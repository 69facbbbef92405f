"""The `ger` family, for calls that sum nothing. Its thresholds come from sweeps on an H100 and an H200.

The axes are first sorted by the target's strides, made to run forwards, and merged where they can be. Row-major,
column-major, reversed and permuted arrays all come out alike, so no kernel knows of them.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from geru._base.positions import OUT, A
from geru._base.symbolic import computed, maximum, minimum
from geru._ir.program import inputs_of
from geru._kernels.job import TUNED_BLOCKS, Job, KernelConfig, KernelLaunch
from geru._kernels.sizes import (
    CACHE_LINE_BYTES,
    VECTOR_BYTES,
    aligned_half,
    blocks_that_fit,
    ceil_div,
    common_vector,
    divisors,
    power_of_two,
)
from geru._kernels.space import Space, Tensor, contiguous_strides
from geru._kernels.specs import GerSpec, LaunchArgs, TensorSpec, Tile

#: Up to this many elements the launch takes longer than the work, so one scalar kernel serves every layout.
SMALL_ELEMENTS = 1 << 18
#: With shorter rows, or fewer of them, too many threads of a tile would idle at an unaligned edge.
SHORT_ROW_BYTES, FEW_ROWS = 1024, 128
#: The flat kernel reads `y` again for every row. From rows of this many bytes on, that no longer comes from L1.
LONG_ROW_BYTES = 128 << 10
#: Up to this many bytes it still comes from L2, which costs less than tiles whose edges split cache lines.
CACHED_ROW_BYTES = 4 << 20
#: Tiles finish this many bytes of every row before they move right, so a long `y` is read from memory once.
PANEL_BYTES = 1 << 20
#: With a transposed operand a panel is this many tiles wide, so that the tiles in flight make runs in both directions.
PANEL_TILES = 32


@dataclass(frozen=True)
class GerConfig(KernelConfig):
    family = "ger"
    #: "scalar" is the flat kernel, assuming nothing of strides or alignment.
    kernel: Literal["scalar", "flat", "tiled"]
    threads: int
    #: Of 16 bytes each. With shorter vectors a thread takes more rows.
    rows_per_thread: int


SCALAR, FLAT, TILED = GerConfig("scalar", 128, 1), GerConfig("flat", 128, 2), GerConfig("tiled", 256, 2)


def candidates(job: Job) -> list[GerConfig]:
    pieces = _pieces(job)
    best = _best(pieces[0]) if pieces else SCALAR
    others = [GerConfig(kernel, *block) for block in TUNED_BLOCKS for kernel in ("tiled", "flat")]
    return list(dict.fromkeys([best, TILED, FLAT, *others, SCALAR]))


def launches(job: Job, config: GerConfig) -> list[KernelLaunch]:
    return [(_tiled if config.kernel == "tiled" else _flat)(piece, config) for piece in _pieces(job)]


def _pieces(job: Job) -> list[Job]:
    """The job in the order of memory. It has several pieces only if some offset would be too large for one launch."""
    space = job.space
    if 0 in space.shape:
        return []
    reaches = [[(size - 1) * abs(s) for size, s in zip(space.shape, own, strict=True)] for own in space.strides]
    if all(sum(own) <= job.device.max_offset - 1 for own in reaches):
        return [replace(job, space=_in_memory_order(space))]
    axis = max(range(len(space.shape)), key=lambda axis: max(own[axis] for own in reaches))
    half = aligned_half(space.shape[axis])
    halves = space.sliced(axis, 0, half), space.sliced(axis, half, space.shape[axis] - half)
    return [piece for own in halves for piece in _pieces(replace(job, space=own))]


def _in_memory_order(space: Space) -> Space:
    """If an operand is transposed, the axis along which it lies comes second, so that a tile can have runs of both."""
    order = [axis for axis in space.finest_first(OUT) if space.shape[axis] > 1]
    for strides in space.strides if order else ():
        nearest = min((axis for axis in order if strides[axis]), key=lambda axis: abs(strides[axis]), default=order[0])
        if abs(strides[nearest]) < abs(strides[order[0]]):
            order.insert(1, order.pop(order.index(nearest)))
            break
    kept: list[int] = []
    for axis in order:
        if space.tensors[OUT].strides[axis] < 0:
            space = _reversed(space, axis)
        finer = kept[-1] if kept else None
        if finer is not None and all(own[axis] == own[finer] * space.shape[finer] for own in space.strides):
            space = space.with_size(finer, space.shape[finer] * space.shape[axis])
        else:
            kept.append(axis)
    return space.permuted(kept + [len(space.shape)] * (2 - len(kept)))


def _reversed(space: Space, axis: int) -> Space:
    def backwards(tensor: Tensor) -> Tensor:
        strides = tuple(-stride if own == axis else stride for own, stride in enumerate(tensor.strides))
        return tensor.moved(axis, space.shape[axis] - 1)._replace(strides=strides)

    return space._replace(tensors=tuple(map(backwards, space.tensors)))


def _has_vectors(space: Space) -> bool:
    """Whether 16-byte vectors can serve: rows are contiguous, and `a` meets its boundaries where `out` does."""
    return space.widest_vector((A, OUT), unaligned=True) == space.full_vector


def _is_contiguous(space: Space, position: int) -> bool:
    return space.tensors[position].strides == contiguous_strides(space.shape, range(len(space.shape)))


def _is_one_run(space: Space) -> bool:
    return _is_contiguous(space, A) and _is_contiguous(space, OUT) and _has_vectors(space)


def _row_vector(space: Space) -> int:
    """The longest vector of which every row has a whole number, from column 0 on."""
    return common_vector(max(1, space.widest_vector((A, OUT))), space.shape[0])


def _best(job: Job) -> GerConfig:
    """Tiles leave threads idle at the edges, and must treat the ends of unaligned rows apart.

    The flat kernel instead divides to find coordinates: once for each vector if rows are aligned, and otherwise for
    each element, which is slow in 16-bit types.
    """
    space = job.space
    if math.prod(space.shape) <= SMALL_ELEMENTS:
        return SCALAR
    if _square_tile(job, square := _square_config(job)):
        return square
    (columns, rows), itemsize = space.shape[:2], space.itemsize
    is_one_run, has_short_rows = _is_one_run(space), columns < SHORT_ROW_BYTES // itemsize
    has_long_rows = columns > LONG_ROW_BYTES // itemsize
    # A long `y` comes from L2, and unaligned 16-bit elements come one by one. So more rows should share each load.
    tiled = replace(TILED, rows_per_thread=4) if has_long_rows and itemsize == 2 else TILED
    if is_one_run and columns % (CACHE_LINE_BYTES // itemsize) and columns <= CACHED_ROW_BYTES // itemsize:
        divides_too_often = itemsize == 2 and columns >= 4096 and _row_vector(space) < space.full_vector
        return tiled if divides_too_often else FLAT
    if has_long_rows:
        return tiled
    if not is_one_run and not has_short_rows and rows >= FEW_ROWS:
        return TILED
    if _row_vector(space) == space.full_vector and _has_vectors(space):
        tile = _tile(job, TILED, unaligned=False)
        covered = ceil_div(columns, tile.n) * tile.n * ceil_div(rows, tile.m) * tile.m
        return TILED if 10 * columns * rows >= 9 * covered else FLAT
    # For single 16-bit elements the flat kernel is so slow that even tiles that often idle are better.
    return TILED if itemsize == 2 and not is_one_run and _row_vector(space) < 4 and rows >= 32 else FLAT


def _flat(job: Job, config: GerConfig) -> KernelLaunch:
    space, every_axis = job.space, tuple(range(len(job.space.shape)))
    vector, unaligned = 1, False
    if config.kernel == "flat":
        # Unaligned vectors are longer, but each of their elements needs coordinates of its own.
        # On one matrix of wide elements that costs nothing, and then one kernel serves every width.
        is_cheap = space.itemsize in (4, 8) and len(space.shape) == 2 and space.shape[0] >= 256
        unaligned = _is_one_run(space) and (is_cheap or not _has_whole_vectors(space, min(space.full_vector, 4)))
        vector = space.full_vector if unaligned else _row_vector(space)

    def spec(position: int, tensor: Tensor) -> TensorSpec:
        if config.kernel == "scalar":
            return TensorSpec(tensor.dtype, every_axis, per_element=True, per_row=True)
        axes = tuple(axis for axis in every_axis if position in space.matrices or tensor.strides[axis])
        is_contiguous = axes == every_axis and _is_contiguous(space, position)
        may_be_wide = vector > 1 and (is_contiguous or not unaligned)
        alignment = space.alignment(position, vector, unaligned) if may_be_wide else 0
        per_element, has_unit_stride = bool(axes) if unaligned else 0 in axes, tensor.strides[0] == 1
        return TensorSpec(
            tensor.dtype, axes, per_element, bool(axes), alignment, has_unit_stride, is_contiguous and alignment > 0
        )

    # Short vectors carry few bytes, so twice as many are kept in flight.
    tile = Tile(config.threads, 1, config.rows_per_thread * (2 if vector < space.full_vector else 1), vector, True)
    tensors = [spec(k, tensor) if tensor.dtype else TensorSpec() for k, tensor in enumerate(space.tensors)]
    count = math.prod(space.shape)
    blocks = maximum(1, ceil_div(count // vector, tile.threads * tile.rows_per_thread))
    return KernelLaunch(
        GerSpec(flat=True, tile=tile, unaligned=unaligned, **job.spec_fields(tensors)),
        LaunchArgs(blocks, (count,), divisors(space.shape), space.strides),
        space.tensors,
    )


def _has_whole_vectors(space: Space, vector: int) -> bool:
    """Whether `_row_vector` is at least that. This asks no more, so its guards hold for more sizes."""
    return space.shape[0] % vector == 0 and space.widest_vector((A, OUT), vector) == vector


def _tiled(job: Job, config: GerConfig) -> KernelLaunch:
    space, (columns, rows, *batch) = job.space, job.space.shape
    if tile := _square_tile(job, config):
        transposed, unaligned, panel = _transposed_operands(job), False, PANEL_TILES * tile.n
    else:
        # The views of a factorisation take on every alignment in turn. One kernel serves them all, except in 16 bits.
        is_view = space.itemsize in (4, 8) and not _is_contiguous(space, OUT)
        unaligned = _has_vectors(space) and (is_view or not _has_whole_vectors(space, space.full_vector))
        tile = _tile(job, config, unaligned)
        transposed, unaligned, panel = (), unaligned and tile.vectorized, PANEL_BYTES // space.itemsize

    tensors = space.tiled_specs(tile.vector, tile.vectorized, unaligned)
    for k in transposed:  # a padding of one bank spreads a column over all the banks of shared memory
        tensors[k] = replace(tensors[k], shared_pitch=tile.n + max(1, 4 // tensors[k].itemsize) * (tile.n >= 8))
    strides = space.tensors[A].strides
    may_rotate = tile.vectorized and not transposed and strides == space.tensors[OUT].strides
    in_a_cache_line = CACHE_LINE_BYTES // space.itemsize
    spec = GerSpec(
        flat=False,
        tile=tile,
        unaligned=unaligned,
        rotated=may_rotate and (unaligned or any(stride % in_a_cache_line for stride in strides[1:])),
        # A block that transposes waits at a barrier between its loads and its stores, so several must fit.
        min_blocks_per_sm=blocks_that_fit(tile.threads, 85) if transposed else 0,
        **job.spec_fields(tensors),
    )
    period = 1
    if unaligned:  # after this many rows their misalignment repeats, and in 16 bits it pays to find the fewest
        period = space.full_vector // (computed(math.gcd, space.full_vector, strides[1]) if space.itemsize == 2 else 1)
        period = minimum(period, rows)
    column_tiles = ceil_div(_in_tiles(columns, tile), tile.n)
    panels = 1 if columns <= panel else ceil_div(column_tiles * tile.n, panel)
    grid = ceil_div(column_tiles, panels), period, ceil_div(rows, period * tile.m), panels, *batch
    # With one panel of one matrix, nothing is left over after the row tile, and so that needs no division.
    by_grid = divisors(grid) if batch or columns > panel else (*divisors(grid[:3]), (1, 0, 0))
    return KernelLaunch(spec, LaunchArgs(math.prod(grid), (columns, rows), by_grid, space.strides), space.tensors)


def _tile(job: Job, config: GerConfig, unaligned: bool) -> Tile:
    """Two shapes are enough, and keep the kernels few: one row of threads, or a warp for each row."""
    space, warp, threads = job.space, job.device.warp, config.threads
    (columns, rows), vector, rows_per_thread = space.shape[:2], space.full_vector, config.rows_per_thread
    # Short unaligned rows of 16-bit elements would not fill a warp with vectors.
    vectorized = _has_vectors(space) and not (unaligned and space.itemsize == 2 and columns < 256)
    if not vectorized:  # a thread holds as many bytes as it would in vectors
        vector, rows_per_thread = min(vector, 4), rows_per_thread * vector // min(vector, 4)
        if (width := max(8, power_of_two(columns, most=warp * vector))) < warp * vector:
            threads_n = min(warp, width)
            rows_per_thread = min(16, rows_per_thread * vector * threads_n // width)
            return Tile(threads_n, threads // threads_n, rows_per_thread, width // threads_n, False)
    wide, tall = (Tile(n, threads // n, rows_per_thread, vector, vectorized) for n in (threads, warp))
    if rows < 4 * tall.m and columns > wide.n // 2:
        return wide
    return wide if 10 * (-_in_tiles(columns, wide) % wide.n) <= columns else tall


def _in_tiles(columns: int, tile: Tile) -> int:
    """How many columns the tiles must cover. The elements after the last whole vector are the first tile's."""
    return maximum(1, columns - (tile.vector - 1)) if tile.vectorized else columns


def _transposed_operands(job: Job) -> tuple[int, ...]:
    """The inputs that lie the other way in memory, as `A` does if `out` is transposed. Shared memory holds two."""
    strides = job.space.strides
    return tuple(k for k in inputs_of(job.program.main) if 0 < abs(strides[k][1]) < abs(strides[k][0]))[:2]


def _square_config(job: Job) -> GerConfig:
    """A tile of 16 KiB, or of half that if a thread would hold so much that few blocks fit on a multiprocessor."""
    full_size = sum(all(job.space.strides[k][:2]) for k in inputs_of(job.program.main))
    return GerConfig("tiled", 256, 2 if full_size * max(4, job.space.full_vector) >= 12 else 4)


def _square_tile(job: Job, config: GerConfig) -> Tile | None:
    """It gives long runs in both directions. None if no operand is transposed, or if the matrices are tiny."""
    space, transposed = job.space, _transposed_operands(job)
    if not transposed:
        return None
    in_a_vector = VECTOR_BYTES // max(space.tensors[k].itemsize for k in (A, *transposed))
    elements = config.threads * config.rows_per_thread * in_a_vector
    most_columns, most_rows = (power_of_two(size, most=elements) for size in space.shape[:2])
    elements = min(elements, most_columns * most_rows)
    if (per_thread := elements // config.threads) < min(4, config.rows_per_thread):
        return None
    width = min(max(1 << elements.bit_length() // 2, elements // most_rows), most_columns)
    vector = min(space.widest_vector([k for k in (A, OUT) if k not in transposed]), per_thread)
    vectorized = vector > 1 and space.shape[0] % vector == 0
    if not vectorized:
        vector = max(1, min(4, per_thread, width // job.device.warp))
    threads_n = min(width // vector, config.threads)
    return Tile(threads_n, config.threads // threads_n, per_thread // vector, vector, vectorized)
