"""How a call is cut into blocks. Their shape never depends on the batch or on the threads."""

from geru.plugin import Problem, maximum, minimum
from geru_numba import _words as w
from geru_numba._layout import Layout
from geru_numba._passes import BUFFER_LENGTH
from geru_numba._stages import PRODUCT_BLOCK, Stages
from geru_numba._values import COLUMNS, ROWS

#: The bytes of a product's factors that the inner loop reads again and again, and that so should be in the first cache.
_FACTOR_BYTES = 16384


class Blocks:
    def __init__(self, problem: Problem, layout: Layout, stages: Stages, block_bytes: int) -> None:
        self._layout, self._itemsize, self._is_deep = layout, problem.a.itemsize, stages.is_deep
        self.elements, program = block_bytes // problem.a.itemsize, stages.program
        self._rereads = bool(stages.keeps_state or program.probe.results)
        self.have_whole_rows = self._rereads or bool(program.reductions or program.norms.results)
        arrays = [layout.array(k) for k in range(len(problem.operands)) if k not in layout.integers.values()]
        self._is_crossed = any(0 < abs(a.steps[1 - layout.inner]) < abs(a.steps[layout.inner]) for a in arrays)
        #: Whether the inner loop ends so soon that the processor would not have found its stream.
        self.are_narrow = (layout.depth or 0) > 1 or self._is_crossed or (self._rereads and layout.inner == ROWS)

    def shape(self, call_shape: tuple[int, ...]) -> tuple[int, int]:
        """The rows of a block, and the columns of a chunk."""
        layout, depth = self._layout, self._layout.depth or 0
        sizes = [maximum(1, call_shape[layout.axes[coordinate]]) for coordinate in (w.ROW, w.COLUMN)]
        if self._is_deep:
            outer, inner = PRODUCT_BLOCK
        elif depth > 1:
            outer, inner = 256, _FACTOR_BYTES // self._itemsize // depth // 32 * 32
        elif self._is_crossed:  # an operand lies across the matrix, so both must stay in the cache
            outer, inner = 256, 64
        elif self._rereads and layout.inner == COLUMNS:
            outer, inner = maximum(1, self.elements // sizes[COLUMNS]), BUFFER_LENGTH
        elif self._rereads:
            outer, inner = BUFFER_LENGTH, maximum(64, self.elements // sizes[COLUMNS] // 32 * 32)
        else:
            inner = BUFFER_LENGTH
            outer = maximum(16, self.elements // minimum(inner, sizes[layout.inner]))
        rows, columns = (inner, outer) if layout.inner == ROWS else (outer, inner)
        return minimum(minimum(rows, BUFFER_LENGTH), sizes[ROWS]), minimum(
            minimum(columns, BUFFER_LENGTH), sizes[COLUMNS]
        )
