"""From the lazy arguments of a call to words of its recipe, and operands. `lazy.py` describes the words.

torch.compile traces this code, so it is plain Python on tuples and strings.
"""

import functools
from typing import Any

from geru._ops.lazy import Node
from geru._ops.recipe import parse
from geru._ops.rules import MAX_BATCH_AXES

MAX_OPERATIONS = 64
MAX_ARRAYS = 16
#: Indexing is no operation, but it adds to the depth. It can add an axis only a few times.
_MAX_DEPTH = 2 * MAX_OPERATIONS
_TOO_MANY_OPERATIONS = (
    f"a call's lazy values may have {MAX_OPERATIONS} operations, and these have more; compute some beforehand"
)
# A set of the call's axes is an integer, with a bit for each. They are counted from the last: n, m, then the batch.
_N, _M = 1, 2


@functools.lru_cache(maxsize=256)
def _find_lazy_parameters(recipe: str) -> tuple[tuple[int, str, int], ...]:
    return tuple(
        (k, parameter.name, _N * ("n" not in parameter.axes) + _M * ("m" not in parameter.axes))
        for k, parameter in enumerate(parse(recipe).parameters)
        if parameter.may_be_lazy
    )


def _lazy_parameters(recipe: str) -> tuple[tuple[int, str, int], ...]:
    """For each argument that may be lazy: its position, its name, and which of the call's axes it lacks."""
    return _find_lazy_parameters(recipe)


# Dynamo must call this instead of tracing the parser. See `registry.library_of`.
_lazy_parameters._dynamo_marked_constant = True  # type: ignore[attr-defined]


def flatten(recipe: str, operands: list[Any]) -> str:
    """Put leaves in the place of the lazy values among the operands, and return the recipe that describes them."""
    flattener, roots = _Flattener(operands), []
    for position, name, lacked in _lazy_parameters(recipe):
        if isinstance(value := operands[position], Node):
            _check(value, name, lacked)
            roots.append(f"{name}={flattener.argument(position, value, lacked)}")
    return " ".join([recipe, *flattener.words, *roots])


def _check(value: Node, name: str, lacked: int) -> None:
    """Check what the shapes of its leaves would not show."""
    if value._has_norm and lacked != _M:
        raise ValueError(f"{name} has an l2norm in it, which is for y, probe and query; normalise it beforehand")
    if value._ndim == 1 and not lacked:
        raise ValueError(f"{name} has one axis; index it with [..., None, None], [..., :, None] or [..., None, :]")
    if value._ndim > MAX_BATCH_AXES + 3:  # with an axis of tokens
        raise ValueError(f"{name} has {value._ndim} axes, which is more than the matrix can have")


class _Flattener:
    """An indexed value is the same value on other axes, so each is visited together with the axes that it lacks."""

    def __init__(self, operands: list[Any]) -> None:
        self._operands = operands
        #: Each word, with its number. Equal values have equal words, and so are computed once.
        self.words: dict[str, int] = {}
        self._operations = 0
        self._visited: dict[tuple[Node, int, bool], int] = {}
        #: Each distinct array, with the number of its value for each way in which it is used.
        self._arrays: list[tuple[Any, dict[tuple[int, bool], int]]] = []
        #: The position of the argument in hand, until one of its arrays takes that.
        self._free: int | None = None
        #: Whether that argument runs along a row. The two groups share no leaf, so x and y each have an array.
        self._along_rows = False

    def argument(self, position: int, value: Node, lacked: int) -> int:
        """Flatten one lazy argument, and return the number of its value."""
        self._operands[position], self._free, self._along_rows = 1.0, position, lacked == _M
        return self._number_of(value, lacked, 0)

    def _number_of(self, value: Node, lacked: int, depth: int) -> int:
        key = value, lacked if value._ndim else 0, self._along_rows
        if key not in self._visited:
            self._visited[key] = self._visit(value, lacked, depth)
        return self._visited[key]

    def _visit(self, value: Node, lacked: int, depth: int) -> int:
        if value._op == "array":
            return self._array(value._datum, value._ndim, lacked if value._ndim else _M | _N)
        if value._op == "number":
            self._operands.append(value._datum)
            return self._add(f"number:{len(self._operands) - 1}")
        if depth > _MAX_DEPTH:
            raise ValueError(_TOO_MANY_OPERATIONS)
        if value._op == "index":
            return self._number_of(value._children[0], _and_the_new_axes(lacked, value._datum), depth + 1)
        word = value._op
        for child in value._children:
            word += f":{self._number_of(child, lacked, depth + 1)}"
        self._operations += word not in self.words
        if self._operations > MAX_OPERATIONS:
            raise ValueError(_TOO_MANY_OPERATIONS)
        return self._add(word)

    def _add(self, word: str) -> int:
        return self.words.setdefault(word, len(self.words))

    def _array(self, array: Any, ndim: int, lacked: int) -> int:
        uses, use = self._uses_of(array), (lacked, self._along_rows)
        if use not in uses:
            operand = array[_new_batch_axes(lacked, ndim)] if lacked > _M | _N else array
            if self._free is None:
                position = len(self._operands)
                self._operands.append(operand)
            else:
                position, self._free = self._free, None
                self._operands[position] = operand
            uses[use] = self._add(f"array:{position}:{'' if lacked & _M else 'm'}{'' if lacked & _N else 'n'}")
        return uses[use]

    def _uses_of(self, array: Any) -> dict[tuple[int, bool], int]:
        for known, uses in self._arrays:
            if known is array:
                return uses
        if len(self._arrays) == MAX_ARRAYS:
            raise ValueError(f"a call's lazy values may have {MAX_ARRAYS} arrays, and these have more; combine some")
        self._arrays.append((array, {}))
        return self._arrays[-1][1]


def _and_the_new_axes(lacked: int, is_new: tuple[bool, ...]) -> int:
    """The axes that a value lacks, given those that it lacks after being indexed."""
    axis, before = 1, lacked
    for new in is_new:
        while lacked & axis:
            axis *= 2
        before, axis = before | axis * new, axis * 2
    return before


def _new_batch_axes(lacked: int, ndim: int) -> tuple[Any, ...]:
    """An operand may lack m and n, but no batch axis between its own. This index adds those, with length 1."""
    axis = 1
    index: list[Any] = []
    while ndim or lacked & axis:
        if not lacked & axis:
            index, ndim = [slice(None), *index], ndim - 1
        elif axis > _M:
            index = [None, *index]
        axis *= 2
    return (..., *index)
