"""From values to the passes that compute them. What a loop would work out again and again goes into a buffer first."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from geru.toolkit import Formula
from geru_numba import _words as w
from geru_numba._product import Factor, Product, in_whole_patches
from geru_numba._tiles import Access, Output, Tile
from geru_numba._values import COLUMNS, ROWS, UPDATES, Array, Value, in_order, parts, read

#: The most rows that a block, and the most columns that a chunk, may have if the call has buffers.
BUFFER_LENGTH = 8192
#: Up to this many instructions are cheaper to repeat than to buffer: on vectors, and in the outer loop.
_CHEAP_INNER, _CHEAP_OUTER = 2, 12
ITEMSIZES = {"float32": 4, "float64": 8, "complex64": 8, "complex128": 16}
_COMPLEX = {"float32": "complex64", "float64": "complex128"}


class Write(NamedTuple):
    """`how` is "store", with a value for each part; or a reduction, with the two factors of a term."""

    array: Array
    how: str
    values: Sequence[Value]


def stores(arrays: Sequence[Array], results: Iterator[Value]) -> list[Write]:
    return [Write(array, "store", [next(results) for _ in parts(array)]) for array in arrays]


class Pass(NamedTuple):
    tile: Tile | Product
    arrays: tuple[Array, ...]
    #: The axis of each loop. A pass along one axis has None for its outer loop.
    outer: int | None
    inner: int | None


class Passes:
    """Makes the passes of one call, and hands out the memory for their buffers."""

    def __init__(self, real: str, inner: int, has_length: Sequence[bool]) -> None:
        """`has_length` says for each axis whether it is longer than 1."""
        self.real, self._inner, self._has_length = real, inner, has_length
        #: The bytes of a frame so far.
        self.frame_bytes = w.BUFFERS

    def buffer(self, dtype: str, steps: Sequence[int], length: int) -> Array:
        """`steps` and `length` count elements. A spare cache line keeps buffers in different sets of the cache."""
        size, offset = ITEMSIZES[dtype], self.frame_bytes
        self.frame_bytes += (length * size // 64 + 2) * 64
        rows, columns, updates, *_ = (step * size for step in (*steps, 0))
        return Array(dtype, size, w.SELF, offset, steps=(rows, columns, updates))

    def vector(self, axis: int | None, dtype: str = "") -> Array:
        """A buffer with a value for each row, for each column, for each update, or with just one."""
        steps = [axis == own for own in (ROWS, COLUMNS, UPDATES)]
        return self.buffer(dtype or self.real, steps, 1 if axis is None else BUFFER_LENGTH)

    def along(self, axis: int | None, writes: Sequence[Write]) -> list[Pass]:
        """The pass for values that vary along this axis alone; or with None, along neither."""
        return [self._pass(writes, None, axis, {})] if writes else []

    def for_each_update(self, axis: int, writes: Sequence[Write]) -> list[Pass]:
        """The pass along this axis, for one update after another. Each sees what the one before it has stored."""
        return [self._pass(writes, UPDATES, axis, {})] if writes else []

    def over_block(self, writes: Sequence[Write]) -> list[Pass]:
        """The passes for values that vary over a block. The last is over both axes, and any others fill its buffers."""
        if not writes:
            return []
        results, inner = [value for write in writes for value in write.values], self._inner
        passes: list[Pass] = []
        buffered: dict[Value, Value] = {}
        for axis in (ROWS, COLUMNS):
            shared = list(dict.fromkeys(_shared_along(axis, results)))
            if self._has_length[1 - axis] and self._is_worth_buffering(axis, shared):
                fills = self._fills(axis, shared, writes)
                buffered |= {value: read(fill.array, k) for fill in fills for k, value in enumerate(fill.values)}
                passes += self.along(axis, fills)
        return [*passes, self._pass(writes, 1 - inner, inner, buffered)]

    def product(
        self, factors: Sequence[Array], conjugated: Sequence[bool], depth: int, shape: Sequence[int], count: int = 1
    ) -> tuple[list[Pass], list[Value]]:
        """The pass that multiplies the factors of a block's rows and columns, and the `count` parts of a result."""
        axes, x_is_outer = (1 - self._inner, self._inner), self._inner == COLUMNS
        described = (
            Factor(factors[k].dtype, bool(factors[k].steps[k] == factors[k].itemsize), conjugated[k]) for k in axes
        )
        outer, inner = in_whole_patches(*(shape[axis] for axis in axes))
        panels = [self.buffer(self.real, (0, 0), length * depth * count) for length in (outer, inner)]
        sums = [self.buffer(self.real, (inner, 1) if x_is_outer else (1, inner), outer * inner) for _ in range(count)]
        product = Product(self.real, count, depth, tuple(described), x_is_outer)
        return [Pass(product, (*(factors[axis] for axis in axes), *panels, *sums), *axes)], list(map(read, sums))

    def _fills(self, axis: int, shared: list[Value], writes: Sequence[Write]) -> list[Write]:
        """A buffer for each value. In a complex pass two values share a complex buffer, which a tile reads quicker."""
        dtypes = {write.array.dtype for write in writes}
        if axis == self._inner and len(shared) == 2 and dtypes == {_COMPLEX[self.real]}:
            return [Write(self.vector(axis, _COMPLEX[self.real]), "store", shared)]
        return [Write(self.vector(axis), "store", [value]) for value in shared]

    def _is_worth_buffering(self, axis: int, shared: list[Value]) -> bool:
        repeated = [value for value in in_order(shared, {}) if value.axes]
        arrays = [value.data[0] for value in repeated if value.name == "input"]
        work = len(repeated) - len(arrays)
        if axis != self._inner:
            return work > _CHEAP_OUTER + len(arrays)
        return work > _CHEAP_INNER or any(a.dtype != self.real or a.steps[axis] != a.itemsize for a in arrays)

    def _pass(
        self, writes: Sequence[Write], outer: int | None, inner: int | None, buffered: dict[Value, Value]
    ) -> Pass:
        results = [value for write in writes for value in write.values]
        numbers: dict[Value, int] = {}
        arrays: list[Array] = []
        instructions: list[tuple[Any, ...]] = []
        for value in in_order(results, buffered):
            numbers[value], own = len(instructions), buffered.get(value, value)
            if own.name == "input":
                array, part = own.data
                arrays += [array] * (array not in arrays)
                instructions.append(("input", arrays.index(array), part))
            else:
                instructions.append((own.name, *own.data, *(numbers[used] for used in own.uses)))
        outputs = tuple(Output(k, write.how) for k, write in enumerate(writes, len(arrays)))
        accesses = [_access(array, outer, inner, False) for array in arrays]
        accesses += [_access(write.array, outer, inner, write.how == "store") for write in writes]
        formula = Formula(tuple(instructions), tuple(numbers[value] for value in results))
        used = (*arrays, *(write.array for write in writes))
        return Pass(Tile(self.real, formula, tuple(accesses), outputs), used, outer, inner)


def _access(array: Array, outer: int | None, inner: int | None, is_stored: bool) -> Access:
    """An axis of length 1 has no stride, but a store there still happens in the inner loop."""
    step, moves = 0 if inner is None else array.steps[inner], outer is not None and array.steps[outer] != 0
    if step == array.itemsize or (is_stored and not step):
        is_matrix = moves and array.origin != w.SELF and not is_stored
        return Access(array.dtype, moves, "packed", prefetches=is_matrix)
    return Access(array.dtype, moves, "strided" if step else "still")


def _shared_along(axis: int, results: Sequence[Value]) -> Iterator[Value]:
    """The values that vary along this axis alone, and that the elements of the block use."""
    elements = [value for value in in_order(results, {}) if len(value.axes) == 2]
    stack = [*results, *(used for value in elements for used in value.uses)]
    while stack:
        value = stack.pop()
        if value.axes == {axis} and value.name in ("le", "eq", "and"):  # a buffer holds numbers, and no conditions
            stack += value.uses
        elif value.axes == {axis}:
            yield value
