"""The "product" walk. A block multiplies its parts of the two factors, and updates a tile with the result."""

from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from geru_cute._factors import Staged
from geru_cute._multiply import ByFmas, OnTensorCores
from geru_cute._primitives import evaluate
from geru_cute._tile import Tile
from geru_cute._walk import Walk, repeat, unravel


class Products(Walk):
    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        self.update_strip(arguments, bounds, divisors, strides)

    def update_strip(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        v, product, thread = self.variant, self.variant.product, cute.arch.thread_idx()[0]
        assert product
        column_tile, strip, *batch = map(Int64, unravel(cute.arch.block_idx()[0], divisors))
        columns, rows, k, chunks, tiles, *along_k = map(Int64, bounds)
        matrices = self.matrices(arguments, (columns, rows), batch, divisors, strides)
        multiplier = (OnTensorCores if product.tensor_cores else ByFmas)(v, thread)

        def staged(axis: int) -> Staged:
            factor = multiplier.factors[axis]
            matrix, parts = matrices[factor.position], v.slots[factor.position].parts
            layout = cute.make_layout((matrix.shape[axis], k), stride=(matrix.stride[axis], along_k[axis] * parts))
            return Staged(v, factor, cute.make_tensor(matrix.iterator, layout), multiplier.destination(axis), thread)

        of_columns, of_rows = staged(0), staged(1)

        def tile_at(row_tile: Int64) -> Tile:
            return Tile(v, matrices, (columns, rows), (column_tile, row_tile), thread)

        def add_chunk(row_tile: Int64, chunk: Any, has_next_tile: Any) -> None:
            """What comes next, be it a chunk of a long k or a tile, is on its way while this is multiplied."""
            if not product.streamed:
                of_columns.put()
            of_rows.put()
            cute.arch.sync_threads()
            if v.looped:
                of_columns.load(column_tile, chunk + 1)
                of_rows.load(row_tile, chunk + 1)
            elif product.streamed:
                of_rows.load(row_tile + 1, 0, has_next_tile)
            if v.ahead:
                tile_at(row_tile + v.ahead).prefetch(has_next_tile)
            multiplier.accumulate()
            if v.looped:
                cute.arch.sync_threads()

        def update_tile(row_tile: Int64, has_next_tile: Any) -> None:
            tile = tile_at(row_tile)
            read = tile.fetch(v.inputs)  # the matrix is on its way all through the product
            multiplier.clear()
            if v.looped:
                repeat(Int32(chunks), lambda chunk: add_chunk(row_tile, chunk, False))
            else:
                add_chunk(row_tile, 0, has_next_tile)
            assert v.out is not None
            tile.store(v.out, evaluate(v.program.main, v.real, tile.coords, read, multiplier.totals()))

        first = strip * tiles
        self.wait_for_previous_kernel()
        of_columns.load(column_tile, 0)
        of_rows.load(first, 0)
        if v.ahead:
            tile_at(first).prefetch(Boolean(True))
        if product.streamed:
            of_columns.put()
            multiplier.keep_columns()
            repeat(Int32(tiles), lambda n: update_tile(first + n, n + 1 < tiles))
        else:
            update_tile(first, False)
