"""From values to the passes that compute them. What a loop would work out again and again goes into a buffer first."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from geru.toolkit import Formula
from geru_numba import _words as w
from geru_numba._tiles import Access, Output, Tile

#: The two axes of a block. Either may be the inner loop.
ROWS, COLUMNS = 0, 1
#: The most rows that a block, and the most columns that a chunk, may have if the call has buffers.
BUFFER_LENGTH = 2048
#: Up to this many instructions are cheaper to repeat than to buffer: on vectors, and in the outer loop.
_CHEAP_INNER, _CHEAP_OUTER = 2, 12
ITEMSIZES = {"float32": 4, "float64": 8, "complex64": 8, "complex128": 16}


class Array(NamedTuple):
    """An operand or a buffer. Its strides are in bytes."""

    dtype: str
    itemsize: int
    #: The word of the frame that has the address which `offset` and `strides` start from.
    origin: int
    offset: int = 0
    #: Along each of the frame's coordinates.
    strides: tuple[int, ...] = (0,) * w.COORDINATES
    #: From one row of a block to the next, and from one column to the next.
    steps: tuple[int, int] = (0, 0)


@dataclass(frozen=True, eq=False)
class Value:
    """An instruction, and those that it uses."""

    name: str
    uses: tuple["Value", ...] = ()
    #: For an "input", an array and one of its parts. For a "const", the number.
    data: tuple[Any, ...] = ()
    #: The axes along which it varies.
    axes: frozenset[int] = field(default=frozenset())


def read(array: Array, part: int = 0) -> Value:
    return Value("input", data=(array, part), axes=frozenset(axis for axis in (ROWS, COLUMNS) if array.steps[axis]))


def constant(number: float) -> Value:
    return Value("const", data=(number,))


def applied(name: str, *uses: Value) -> Value:
    return Value(name, uses, axes=frozenset().union(*(value.axes for value in uses)))


def values_of(formula: Formula, leaves: Mapping[str, Callable[..., Value]]) -> list[Value]:
    table: dict[str, Any] = {name: functools.partial(applied, name) for name, *_ in formula.instructions}
    return formula.evaluate({**table, "const": constant, **leaves})


class Write(NamedTuple):
    """`how` is "store", with a value for each part; or a reduction, with the two factors of a term."""

    array: Array
    how: str
    values: Sequence[Value]


class Pass(NamedTuple):
    tile: Tile
    arrays: tuple[Array, ...]
    #: The axis of each loop. A pass along one axis has None for its outer loop.
    outer: int | None
    inner: int | None


class Passes:
    """Makes those of one call, and hands out the memory for their buffers."""

    def __init__(self, real: str, inner: int, has_length: Sequence[bool]) -> None:
        """`has_length` says for each axis whether it is longer than 1."""
        self._real, self._inner, self._has_length = real, inner, has_length
        #: The bytes of a frame so far.
        self.frame_bytes = w.BUFFERS

    def buffer(self, dtype: str, steps: tuple[int, int], length: int) -> Array:
        """`steps` and `length` count elements. The extra cache line keeps buffers off each other's sets."""
        size, offset = ITEMSIZES[dtype], self.frame_bytes
        self.frame_bytes += (length * size // 64 + 2) * 64
        return Array(dtype, size, w.SELF, offset, steps=(steps[ROWS] * size, steps[COLUMNS] * size))

    def vector(self, axis: int | None) -> Array:
        """A buffer with a value for each row, for each column, or with just one."""
        return self.buffer(self._real, (axis == ROWS, axis == COLUMNS), 1 if axis is None else BUFFER_LENGTH)

    def along(self, axis: int | None, writes: Sequence[Write]) -> list[Pass]:
        """For values that do not vary along the other axis; or with None, along either."""
        return [self._pass(writes, None, axis, {})] if writes else []

    def over_block(self, writes: Sequence[Write]) -> list[Pass]:
        """The last is over both axes. Any others fill its buffers."""
        if not writes:
            return []
        results, inner = [value for write in writes for value in write.values], self._inner
        passes: list[Pass] = []
        buffered: dict[Value, Value] = {}
        for axis in (ROWS, COLUMNS):
            shared = list(dict.fromkeys(_shared_along(axis, results)))
            if self._has_length[1 - axis] and self._is_worth_buffering(axis, shared):
                fills = [Write(self.vector(axis), "store", [value]) for value in shared]
                buffered |= {fill.values[0]: read(fill.array) for fill in fills}
                passes += self.along(axis, fills)
        return [*passes, self._pass(writes, 1 - inner, inner, buffered)]

    def _is_worth_buffering(self, axis: int, shared: list[Value]) -> bool:
        repeated = [value for value in _in_order(shared, {}) if value.axes]
        arrays = [value.data[0] for value in repeated if value.name == "input"]
        work = len(repeated) - len(arrays)
        if axis != self._inner:
            return work > _CHEAP_OUTER + len(arrays)
        return work > _CHEAP_INNER or any(a.dtype != self._real or a.steps[axis] != a.itemsize for a in arrays)

    def _pass(
        self, writes: Sequence[Write], outer: int | None, inner: int | None, buffered: dict[Value, Value]
    ) -> Pass:
        results = [value for write in writes for value in write.values]
        numbers: dict[Value, int] = {}
        arrays: dict[Array, int] = {}
        instructions: list[tuple[Any, ...]] = []
        for value in _in_order(results, buffered):
            numbers[value], own = len(instructions), buffered.get(value, value)
            if own.name == "input":
                instructions.append(("input", arrays.setdefault(own.data[0], len(arrays)), own.data[1]))
            else:
                instructions.append((own.name, *own.data, *(numbers[used] for used in own.uses)))
        outputs = tuple(Output(k, write.how) for k, write in enumerate(writes, len(arrays)))
        accesses = [_access(array, outer, inner, False) for array in arrays]
        accesses += [_access(write.array, outer, inner, write.how == "store") for write in writes]
        formula = Formula(tuple(instructions), tuple(numbers[value] for value in results))
        used = (*arrays, *(write.array for write in writes))
        return Pass(Tile(self._real, formula, tuple(accesses), outputs), used, outer, inner)


def _access(array: Array, outer: int | None, inner: int | None, is_stored: bool) -> Access:
    """An axis of length 1 has no stride, but a store there still happens in the inner loop."""
    step, moves = 0 if inner is None else array.steps[inner], outer is not None and array.steps[outer] != 0
    if step == array.itemsize or (is_stored and not step):
        is_matrix = moves and array.origin != w.SELF and not is_stored
        return Access(array.dtype, moves, "packed", prefetches=is_matrix and PREFETCH)
    return Access(array.dtype, moves, "strided" if step else "still")


def _in_order(results: Sequence[Value], leaves: Mapping[Value, Value]) -> list[Value]:
    """Every value that they need, each after those that it uses. Nothing under `leaves` is visited."""
    found: dict[Value, None] = {}
    stack = list(reversed(results))
    while stack:
        value = stack[-1]
        waiting = [] if value in leaves else [used for used in value.uses if used not in found]
        stack += reversed(waiting)
        if not waiting:
            found[stack.pop()] = None
    return list(found)


def _shared_along(axis: int, results: Sequence[Value]) -> Iterator[Value]:
    """The values that vary along this axis alone, and that the elements of the block use."""
    elements = [value for value in _in_order(results, {}) if len(value.axes) == 2]
    stack = [*results, *(used for value in elements for used in value.uses)]
    while stack:
        value = stack.pop()
        if value.axes == {axis} and value.name in ("le", "eq", "and"):  # a buffer holds numbers, and no conditions
            stack += value.uses
        elif value.axes == {axis}:
            yield value


import os

PREFETCH = bool(int(os.environ.get("PF", 0)))
