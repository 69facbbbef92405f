"""Which of a call's axes are the rows and columns of a block, and how each operand lies along them."""

from geru.plugin import Problem, Recipe
from geru.toolkit import deferral_of
from geru_numba import _words as w
from geru_numba._values import COLUMNS, ROWS, Array

#: The positions of the operands that every call has.
A, X, Y, ALPHA, BETA, OUT = range(6)
_INTEGERS = {"index": w.INDEX, "store": w.STORE, "offsets": w.OFFSETS}


class Layout:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._recipe, shape = problem, Recipe(problem.recipe), problem.shape
        rank, roles = len(shape), problem.roles
        #: By their word in the table, the positions of the index, the store and the offsets.
        self.integers = {_INTEGERS[role.name]: k for k, role in enumerate(roles) if role.name in _INTEGERS}
        self.has_tokens, self.is_packed = self._recipe.has_tokens, w.OFFSETS in self.integers
        self.deferral = deferral_of(problem)
        self.has_entries = self.has_tokens or bool(self.integers)
        self.depth = int(problem.x.shape[-1]) if roles[X].spans == "row factor" else None
        #: The word of the frame for each operand. In complex arithmetic a number takes two.
        self.words, word = [], w.OPERANDS
        for operand in problem.operands:
            self.words.append(word)
            word += 2 if operand is None and problem.a.is_complex else 1

        strides, axes = self._spread(OUT), list(range(self.has_tokens, rank))
        if not (self.has_entries or self._recipe.sums_rows or self.depth is not None):
            # Each element stands alone, so any two axes will do. The two finest make the longest runs in memory.
            axes.sort(key=lambda axis: (shape[axis] > 1, -abs(strides[axis])))
        *batch, rows, columns = axes
        #: By coordinate of the frame, the axis of the call.
        self.axes = {w.ROW: rows, w.COLUMN: columns} | ({w.TOKEN: 0} if self.has_tokens else {})
        if self.has_entries and batch and not self.is_packed:
            self.axes[w.ENTRY] = batch.pop(0)
        self.axes |= dict(zip(range(w.ROW + 1, w.BLOCK_AXES), reversed(batch), strict=False))
        self.has_length = shape[rows] > 1, shape[columns] > 1
        is_across = shape[rows] > 1 and (shape[columns] == 1 or 0 < abs(strides[rows]) < abs(strides[columns]))
        #: The axis of a block that its inner loop runs along.
        self.inner = ROWS if is_across else COLUMNS

    def _spread(self, position: int) -> list[int]:
        """An array's strides in bytes, on each of the call's axes."""
        operand = self._problem.operands[position]
        assert operand is not None
        rank = len(self._problem.shape)
        own = self._recipe.own_axes(position, len(operand.shape), rank)[-rank:]  # packed tokens leave none for updates
        return [0 if axis is None else operand.strides[axis] * operand.itemsize for axis in own]

    def array(self, position: int, slot: int = w.READ_SLOT) -> Array:
        """The operand there, or past the last the length of a row. `slot` is the coordinate that picks in a pool."""
        problem = self._problem
        if position == len(problem.operands):
            return Array("float64", 8, w.SELF, 8 * w.LENGTH)
        operand = problem.operands[position]
        if operand is None:
            return Array("complex128" if problem.a.is_complex else "float64", 8, w.SELF, 8 * self.words[position])
        spread = self._spread(position)
        strides = [spread[self.axes[k]] if k in self.axes else 0 for k in range(w.COORDINATES)]
        at = self.deferral.at if self.deferral else None
        has_updates = at is not None and position in (*at.pending, *(at.new or ()))
        if has_updates:
            strides[w.TOKEN], strides[w.DEPTH] = 0, operand.strides[0] * operand.itemsize
        is_in_pool = position in (A, OUT) or problem.roles[position].spans == "internal"
        if self.has_entries and is_in_pool and len(problem.a.shape) > 2:
            strides[w.ENTRY], strides[w.TOKEN], strides[slot] = 0, 0, operand.strides[has_updates] * operand.itemsize
        if self.depth is not None and position in (X, Y):
            strides[w.DEPTH] = operand.strides[-1] * operand.itemsize
        steps = strides[w.ROW], strides[w.COLUMN], strides[w.DEPTH]
        return Array(operand.dtype, operand.itemsize, self.words[position], 0, tuple(strides), steps)

    def integer_words(self, which: int) -> list[int]:
        """What the table says of the index, the store or the offsets."""
        operand = self._problem.operands[self.integers[which]] if which in self.integers else None
        if operand is None:
            return [0, 0, 0, 0]
        along_entries, along_tokens = operand.strides[-1], 0
        if which == w.STORE and (self.is_packed or len(operand.shape) == 2):
            along_entries, along_tokens = 0 if self.is_packed else along_entries, operand.strides[0]
        size = operand.itemsize
        return [self.words[self.integers[which]], size, along_entries * size, along_tokens * size]
