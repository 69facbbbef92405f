"""The "tiles" walk. A thread owns one vector of columns in several rows, and keeps its `y` in registers."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from geru_cute._elements import combine, decode, load, needs_a, scalar, store
from geru_cute._walk import Operands, Walk, rim, unravel


class Tiles(Walk):
    """Matrices are indexed `(column, row)` here: CuTe's first mode is the one that varies fastest."""

    def tiling(self) -> tuple[tuple[int, int], cute.Layout]:
        """The shape of a tile, and the layout that maps `(thread, value)` to a place in it.

        Neighbouring threads hold neighbouring vectors, so a warp's copy is one run of 512 bytes.
        """
        v = self.variant
        threads, values = cute.make_layout((v.across, v.down)), cute.make_layout((v.vector, v.unroll))
        width = v.across * v.vector
        strides = (v.vector, width * v.unroll), (1, width)
        return (width, v.down * v.unroll), cute.make_layout((threads.shape, values.shape), stride=strides)

    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        v = self.variant
        thread, block = cute.arch.thread_idx()[0], unravel(cute.arch.block_idx()[0], divisors)
        phase, row_tile, batch = block[1], block[2], block[4:]
        column_tile = block[3] * divisors[0][0] + block[0]
        period = divisors[1][0]

        operands = self.tensors(arguments, (*bounds, *(size for size, _, _ in divisors[4:])), strides)
        head, body = self.split(cute.domain_offset((0, phase, *batch), operands.a).iterator, bounds[0])
        self.update_body(operands, (head, phase, *batch), body, period, (column_tile, row_tile), thread)
        if cutlass.const_expr(v.ragged):  # noqa: SIM102 (this condition is static, and the next is not)
            if column_tile == 0:
                self.update_rim(operands, (head, phase, *batch), body, period, row_tile, thread)

    def update_body(self, operands: Operands, corner: Any, body: Int32, period: Int32, tile: Any, thread: Int32) -> None:
        """Update one tile of the matrix that starts at `corner` and has every `period`-th row."""
        v, (a, x, y, alpha, beta, out) = self.variant, operands
        tiler, thread_value = self.tiling()
        shape = (body, a.shape[1])  # an upper bound on the rows, which the predicates make exact

        def aligned_part(tensor: cute.Tensor) -> cute.Tensor:
            layout = cute.make_layout(shape, stride=(tensor.stride[0], tensor.stride[1] * period))
            return cute.make_tensor(cute.domain_offset(corner, tensor).iterator, layout)

        def mine(matrix: cute.Tensor) -> cute.Tensor:
            block_tile = cute.local_tile(matrix, tiler, tile)  # (width, height)
            by_thread = cute.composition(block_tile, thread_value)  # (threads, (vector, unroll))
            return by_thread[thread, (None, None)]  # (vector, unroll)

        # Tiles may hang over the edges. A tensor of coordinates, cut the same way, says which vectors do.
        places = mine(cute.make_identity_tensor(shape))
        rows = range(v.unroll)
        in_columns = places[0, 0][0] < body
        inside = [in_columns & (corner[1] + places[0, r][1] * period < a.shape[1]) for r in rows]
        my_a, my_x, my_y, my_out = (mine(aligned_part(tensor)) for tensor in (a, x, y, out))

        # Every load is issued before the first store: bytes in flight are what fill the memory bus.
        vector_bytes = v.vector * v.a.itemsize
        old = [load(my_a[None, r], inside[r] & needs_a(beta, v), v.a, vector_bytes) for r in rows]
        xs = [load(cute.make_tensor(my_x[None, r].iterator, 1), inside[r], v.x) for r in rows]
        ys = decode(load(my_y[None, 0], in_columns, v.y, v.y_alignment), v.y, v)
        scalars = scalar(alpha, corner, in_columns, v.alpha, v), scalar(beta, corner, in_columns, v.beta, v)

        for r in rows:
            (x_value,) = decode(xs[r], v.x, v)
            pairs = zip(decode(old[r], v.a, v), ys, strict=True)
            store([combine(p, x_value, q, *scalars) for p, q in pairs], my_out[None, r], inside[r], v.out)

    def update_rim(self, operands: Operands, corner: Any, body: Int32, period: Int32, row_tile: Int32, thread: Int32) -> None:
        """Update what the vectors leave over in these rows, one element per thread."""
        v, (head, phase, *batch) = self.variant, corner
        columns, rows = operands.a.shape[:2]
        height, lanes = v.down * v.unroll, 2 * v.vector
        for start in range(0, height * lanes, v.threads):
            lane, row = (start + thread) & (lanes - 1), (start + thread) >> (lanes.bit_length() - 1)
            at = (rim(lane, head, body), phase + (row_tile * height + row) * period, *batch)
            self.update_one(operands, at, (row < height) & (at[0] < columns) & (at[1] < rows))
