"""Lazy values for tests. Each is recorded once, and gives both geru's value and the exact one with its bound."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import geru
from geru_conformance._arrays import Array, native, wide
from geru_conformance._bounds import Arithmetic, Bounded

_OPERATORS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "getitem")
}


def _recorded(method: str, is_reflected: bool = False) -> Callable[..., "Lazy"]:
    def record(self: "Lazy", *others: Any) -> "Lazy":
        return Lazy(*((*others, self) if is_reflected else (self, *others)), method=method)

    return record


class Lazy:
    """`Lazy(array)` has the operators and methods of `geru.lazy(array)`, with arguments by position."""

    def __init__(self, *arguments: Any, method: str = "lazy") -> None:
        self._method, self._arguments = method, arguments
        given = [as_passed(argument) for argument in arguments]
        function = geru.lazy if method == "lazy" else _OPERATORS.get(method) or getattr(geru.Lazy, method)
        self.native = function(*given)

    __add__, __sub__, __mul__, __neg__, __getitem__ = map(_recorded, _OPERATORS)
    __radd__, __rsub__, __rmul__ = (_recorded(method, is_reflected=True) for method in ("add", "sub", "mul"))
    exp, sigmoid, softplus, silu, tanh = map(_recorded, ("exp", "sigmoid", "softplus", "silu", "tanh"))
    clamp, l2norm = map(_recorded, ("clamp", "l2norm"))

    def arrays(self) -> Iterator[Array]:
        for argument in self._arguments:
            yield from arrays_in(argument)

    def bounded(self, bounds: Arithmetic) -> Bounded:
        """From what its arrays hold now."""
        count = 2 if self._method in ("add", "sub", "mul") else 1
        values = [
            value.bounded(bounds) if isinstance(value, Lazy) else bounds.leaf(wide(value))
            for value in self._arguments[:count]
        ]
        return bounds.lazy(self._method, *values, *self._arguments[count:])


def as_passed(argument: Any) -> Any:
    return argument.native if isinstance(argument, Lazy) else native(argument)


def arrays_in(argument: Any) -> list[Array]:
    return list(argument.arrays()) if isinstance(argument, Lazy) else [argument] * isinstance(argument, Array)
