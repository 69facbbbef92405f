"""The kernels for a call that multiplies two factors: the walk "product"."""

import math
from dataclasses import replace

from geru._base.positions import OUT, A, X, Y
from geru._base.types import ITEMSIZES
from geru._ops.problem import Operand
from geru._protocol.target import Target
from geru._schedule import strips
from geru._schedule.pieces import Sizes
from geru._schedule.space import VECTOR_BYTES, Space, ceil_div, divisor, power_of_two
from geru._schedule.strips import Strip
from geru._schedule.variant import Factor, Geometry, Product, Slot, Variant
from geru._schedule.work import Launchable, Work, blocks_that_fit, check_grid, needs_64_bits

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


class Products:
    """For one space and one k, and any sizes that have the same axes of length 1."""

    def __init__(self, space: Space, shape: Sizes, work: Work, target: Target, conjugates: bool) -> None:
        x, y = (operand for operand in space.operands[X : Y + 1] if operand)
        self._work, self._target, self._k = work, target, x.shape[-1]
        *batch, m, n = range(len(shape))
        is_row_major = shape[m] == 1 or (shape[n] > 1 and abs(space.axes[n][OUT]) <= abs(space.axes[m][OUT]))
        #: The caller's axes in the kernel's order.
        self._order = [*((n, m) if is_row_major else (m, n)), *reversed(batch)]
        self._space = space = space.with_axes([space.axes[d] for d in self._order])
        self._may_pack = space.width > 1 and all(space.alignment(k, space.width) for k in (A, OUT))

        # The factor of the kernel's columns comes first.
        factors = [(Y, y, y.conj != conjugates), (X, x, x.conj)][:: 1 if is_row_major else -1]
        self._factors = [self._factor(axis, *factor) for axis, factor in enumerate(factors)]
        self._depth_strides = tuple(operand.strides[-1] for _, operand, _ in factors)
        self._parts = [1 + operand.is_complex for _, operand, _ in factors]

        is_narrow = x.dtype == y.dtype and x.itemsize == 2 and space.itemsize <= 4 and x.dtype in target.tensor_types
        self._dtype = x.dtype if is_narrow else work.real
        self._tensor_cores = is_narrow or (self._k > SMALL_K and work.real in target.tensor_types)
        self._variants: dict[tuple[object, ...], Variant] = {}

    def _factor(self, axis: int, position: int, operand: Operand, conjugated: bool) -> Factor:
        """Its vector is the longest that k and the strides allow. The number of lines may still rule that out."""
        across_lines, along_line = self._space.axes[axis][position], operand.strides[-1]
        along_depth = across_lines == 0 or 0 < abs(along_line) <= abs(across_lines)
        finest, other = (along_line, across_lines) if along_depth else (across_lines, along_line)
        leads = other, self._k * along_depth, *(batch[position] for batch in self._space.axes[2:])
        vector_bytes = math.gcd(VECTOR_BYTES, operand.misalignment, *(lead * operand.itemsize for lead in leads))
        vector = max(1, vector_bytes // operand.itemsize) if finest == 1 and not operand.is_complex else 1
        return Factor(position, along_depth, vector, finest == 1, conjugated and operand.is_complex)

    def _is_packed(self, columns: int) -> bool:
        return self._may_pack and columns % self._space.width == 0

    def best(self, shape: Sizes) -> Strip:
        itemsizes = self._space.itemsize, ITEMSIZES[self._dtype]
        if itemsizes[0] <= 4 and self._k <= 32 and not self._is_packed(shape[self._order[0]]):
            return strips.PIECEMEAL
        by_tensor_cores = strips.BY_64_ROWS if self._target.tensor_rows == 64 else strips.ON_TENSOR_CORES
        return strips.best_strip(by_tensor_cores if self._tensor_cores else strips.BY_FMAS, itemsizes, self._k)

    def reason(self) -> str:
        if self._tensor_cores:
            return f"tensor cores multiply the factors, as {self._dtype}"
        return "k is small enough for FMAs" if self._k <= SMALL_K else f"it uses no tensor cores for {self._dtype}"

    def _fitted(self, sizes: Sizes, strip: Strip) -> Strip:
        """Other tiles for narrow, flat or tiny matrices, if there is enough work to be worth another kernel."""
        columns, rows, *batch = sizes
        if ceil_div(columns, strip.width) * ceil_div(rows, strip.height) * math.prod(batch) < FEW_BLOCKS:
            return strip
        if 2 * columns > strip.width and 2 * rows > strip.height:
            return strip
        area = strip.width * strip.height
        width = min(strip.width, max(LEAST_EDGE, power_of_two(columns)))
        height = min(area // width, 128, max(LEAST_EDGE, power_of_two(rows)))
        threads = max(self._target.warp, strip.threads * width * height // area)
        return strip._replace(threads=threads, width=width, height=height)

    def _layer_bytes(self, strip: Strip) -> int:
        """What both factors take of shared memory for each step along k."""
        return (strip.width * self._parts[0] + strip.height * self._parts[1]) * ITEMSIZES[self._dtype]

    def _depth(self, strip: Strip) -> int:
        """All of k if shared memory holds that. Otherwise less, as the next chunk of both then waits in registers."""
        layers = min(FACTOR_BYTES, self._target.shared_bytes // 4) // self._layer_bytes(strip)
        least, most = (LEAST_EDGE, 128) if self._tensor_cores else (2, 16)
        room = min(most, power_of_two(layers + 1) // 2)
        return max(least, power_of_two(self._k) if self._k <= room else min(room, max(room // 2, 16)))

    def _resident_blocks(self, strip: Strip, depth: int) -> int:
        """How many blocks fit on a multiprocessor. With tensor cores, the results take shared memory too."""
        results = strip.width * strip.height * ITEMSIZES[self._work.real] * max(self._parts) * self._tensor_cores
        by_memory = self._target.shared_bytes // (self._layer_bytes(strip) * depth + results + RESERVED_BYTES)
        return max(1, min(by_memory, blocks_that_fit(strip.threads, strip.registers)))

    def launch(self, shape: Sizes, strip: Strip) -> Launchable:
        sizes = tuple([shape[d] for d in self._order])
        strip = self._fitted(sizes, strip)
        depth, column_tiles, row_tiles = self._depth(strip), *map(ceil_div, sizes, (strip.width, strip.height))
        is_streamed, resident = strip.tiles > 1 and self._k <= depth, self._resident_blocks(strip, depth)
        abreast, at_once = column_tiles * math.prod(sizes[2:]), resident * max(1, self._target.processors)
        tiles = _tiles_for_full_waves(abreast, row_tiles, strip.tiles, at_once) if is_streamed else 1
        grid = column_tiles, ceil_div(row_tiles, tiles), *sizes[2:]
        check_grid(math.prod(grid), self._target)

        bounds = sizes[0], sizes[1], self._k, ceil_div(self._k, depth), tiles, *self._depth_strides
        is_long = needs_64_bits(bounds, self._space.strides)
        each = zip(self._factors, sizes[:2], strict=True)
        vectors = tuple([f.vector if f.along_depth or lines % f.vector == 0 else 1 for f, lines in each])
        key = strip._replace(tiles=0), is_streamed, self._is_packed(sizes[0]), vectors, is_long
        variant = self._variants.get(key) or self._variants.setdefault(key, self._variant(*key))
        return Launchable(variant, Geometry(math.prod(grid), bounds, tuple(map(divisor, grid)), self._space.strides))

    def _variant(self, strip: Strip, streamed: bool, packed: bool, vectors: tuple[int, ...], long: bool) -> Variant:
        space, rank, depth = self._space, len(self._order), self._depth(strip)
        vector = space.width if packed else max(1, min(space.width, 4, strip.width // self._target.warp))
        across = strip.width // vector
        down = strip.threads // across
        operands = space.tiled_slots(vector, packed, ragged=False)
        for axis, factor in enumerate(self._factors):
            operands[factor.position] = Slot(operands[factor.position].dtype, (axis, *range(2, rank)))
        product = Product(
            of_columns=replace(self._factors[0], vector=vectors[0]),
            of_rows=replace(self._factors[1], vector=vectors[1]),
            depth=depth,
            dtype=self._dtype,
            tensor_cores=self._tensor_cores,
            streamed=streamed,
            shared_bytes=self._target.shared_bytes - RESERVED_BYTES,
        )
        tile = {"across": across, "down": down, "unroll": strip.height // down, "vector": vector, "packed": packed}
        pace = {"resident_blocks": self._resident_blocks(strip, depth), "ahead": int(streamed and strip.prefetches)}
        return self._work.variant(
            operands, walk="product", rank=rank, looped=self._k > depth, long=long, product=product, **tile, **pace
        )


def _tiles_for_full_waves(abreast: int, row_tiles: int, most: int, at_once: int) -> int:
    """How many tiles each block should take.

    A card runs `at_once` blocks, and then the next wave of them. Long blocks make few waves, so a last one that is
    nearly empty would cost much. Setting a block up costs about as much as a tile.
    """
    fewest = ceil_div(abreast * ceil_div(row_tiles, most), at_once)
    choices = (ceil_div(row_tiles, waves * at_once // abreast) for waves in range(fewest, fewest + 3))
    return min(choices, key=lambda tiles: ceil_div(abreast * ceil_div(row_tiles, tiles), at_once) * (tiles + 1))
