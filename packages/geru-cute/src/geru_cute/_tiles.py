"""The "tiles" walk. A thread owns one vector of columns in several rows, and reads its `y` once for them all."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from geru_cute._crosswise import CrosswiseTile
from geru_cute._memory import Single
from geru_cute._shared import Shared
from geru_cute._tile import moved, tiling
from geru_cute._walk import Walk, elements_before, rim, unravel

CACHE_LINE_BYTES = 128


class Tiles(Walk):
    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        thread, block = cute.arch.thread_idx()[0], unravel(cute.arch.block_idx()[0], divisors)
        phase, row_tile, batch = block[1], block[2], block[4:]
        column_tile = block[3] * divisors[0][0] + block[0]

        tensors = self.tensors(arguments, (*bounds, *(size for size, _, _ in divisors[4:])), strides)
        head, body = self.split(cute.domain_offset((0, phase, *batch), tensors[0]).iterator, bounds[0])
        corner = (head, phase, *batch)
        self.update_body(tensors, corner, body, divisors[1], (column_tile, row_tile), thread)
        if cutlass.const_expr(self.variant.ragged):  # noqa: SIM102 (this condition is static, and the next is not)
            if column_tile == 0:
                self.update_rim(tensors, corner, body, divisors[1][0], row_tile, thread)

    def update_body(self, tensors: Any, corner: Any, body: Int32, period: Any, tile: Any, thread: Int32) -> None:
        """Update one tile of the matrix that starts at `corner` and has one row in each period."""
        size = body, unravel(tensors[0].shape[1] - corner[1] + period[0] - 1, (period, period))[1]

        def aligned_part(tensor: cute.Tensor) -> cute.Tensor:
            layout = cute.make_layout(size, stride=(tensor.stride[0], tensor.stride[1] * period[0]))
            return cute.make_tensor(cute.domain_offset(corner, tensor).iterator, layout)

        matrices = [
            aligned_part(t) if operand.dtype else t for t, operand in zip(tensors, self.variant.slots, strict=True)
        ]
        v, shared = self.variant, Shared(self.variant)
        if v.rotated:
            matrices = moved(v, matrices, (self.rotation(matrices[0], body, tile, thread), 0))
        mine = CrosswiseTile(v, matrices, size, tile, thread, shared)
        self.wait_for_previous_kernel()
        mine.update()

    def rotation(self, matrix: cute.Tensor, body: Int32, tile: Any, thread: Int32) -> Int32:
        """How far a thread moves along its row, if the row's body is rotated to begin at its first whole cache line."""
        v, ((width, height), _) = self.variant, tiling(self.variant)
        across, down = cute.idx2crd(thread, (v.across, v.down))
        column, row = tile[0] * width + across * v.vector, tile[1] * height + down
        start = cute.domain_offset((0, row), matrix).iterator
        lead = Int32(cutlass.min(elements_before(start, CACHE_LINE_BYTES, v.slots[0]), body))
        return Int32(cutlass.select_(column + lead < body, lead, lead - body))

    def update_rim(self, tensors: Any, corner: Any, body: Int32, period: Int32, row_tile: Int32, thread: Int32) -> None:
        """Update what the vectors leave over in these rows, one element per thread."""
        v, (head, phase, *batch) = self.variant, corner
        columns, rows = tensors[0].shape[:2]
        height, elements = v.down * v.unroll, 2 * v.vector
        for start in range(0, height * elements, v.threads):
            element, row = (start + thread) & (elements - 1), (start + thread) >> (elements.bit_length() - 1)
            at = (rim(element, head, body), phase + (row_tile * height + row) * period, *batch)
            Single(v, tensors, at, (row < height) & (at[0] < columns) & (at[1] < rows)).update()
