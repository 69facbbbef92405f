"""Lazy values as a recipe has them: a word for each value, and then one for each lazy argument.

`y=lazy(k).l2norm()` comes to `array:2:n number:9 l2norm:0:1 y=2`. An array has its position among the operands and its
axes, a number its position, and an operation the numbers of earlier values. `flatten.py` writes these words.

The first new array in an argument takes that argument's position, and all other leaves follow the last operand. An
argument that has no new array leaves the number 1 in its position.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from geru._base.positions import A
from geru._base.types import REAL
from geru._ir import functions, steps
from geru._ir.lowering import Lowering
from geru._ir.tape import Value, apply
from geru._ops.operation import Parameter

_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "exp": functions.exp,
    "sigmoid": functions.sigmoid,
    "softplus": functions.softplus,
    "silu": steps.silu,
    "tanh": functions.tanh,
    "clamp": functions.clamped,
}
_IF_COMPLEX = "lazy values are for real types but {name} is {dtype}; make it real, or pass arrays"


class Node:
    """What `geru.lazy` builds."""

    __slots__ = ("_children", "_datum", "_has_norm", "_ndim", "_op")

    def __init__(self, op: str, children: tuple["Node", ...], datum: Any, ndim: int, has_norm: bool) -> None:
        self._op, self._children, self._ndim, self._has_norm = op, children, ndim, has_norm
        #: The array or the number itself. For an "index", whether each of its last axes is new, the last first.
        self._datum = datum


def is_lazy_word(word: str) -> bool:
    return ":" in word or "=" in word


class Graph:
    """The lazy values of one recipe. Words that describe none raise a LookupError or a ValueError."""

    def __init__(self, words: Sequence[str], declared: Sequence[Parameter]) -> None:
        positions = {parameter.name: k for k, parameter in enumerate(declared) if parameter.may_be_lazy}
        self._values = [word.split(":") for word in words if ":" in word]
        roots = (word.split("=") for word in words if "=" in word)
        #: By the position of each lazy argument, the number of its value.
        self._roots = {positions[name]: int(number) for name, number in roots}
        #: For each value, the positions of the leaves under it.
        self._under: list[set[int]] = []
        for op, *arguments in self._values:
            if op in ("array", "number"):
                self._under.append({int(arguments[0])})
            elif op in _ELEMENTWISE or op == "l2norm":
                self._under.append(set().union(*(self._under[int(number)] for number in arguments)))
            else:
                raise ValueError(op)
        #: By the position of each lazy argument, the positions of its leaves.
        self.leaves = {position: sorted(self._under[root]) for position, root in self._roots.items()}
        self.parameters = self._parameters(declared) if words else tuple(declared)

    def _parameters(self, declared: Sequence[Parameter]) -> tuple[Parameter, ...]:
        """The operation's parameters, with one for each leaf in the place of the lazy arguments."""
        found = dict(enumerate(declared))
        found[A] = replace(found[A], if_complex=_IF_COMPLEX)
        found |= {k: Parameter(declared[k].name, may_be_number=True) for k in self._roots}
        counts = Counter[str]()
        for op, position, *axes in (value for value in self._values if value[0] in ("array", "number")):
            owner = next(declared[k].name for k, leaves in self.leaves.items() if int(position) in leaves)
            counts[op + owner] += 1
            name, is_number = f"{op} {counts[op + owner]} of {owner}", op == "number"
            found[int(position)] = Parameter(name, tuple("".join(axes)), REAL, is_number, if_complex=_IF_COMPLEX)
        has_norm = any(op == "l2norm" for op, *_ in self._values)
        for k in self._roots:
            found[k] = replace(found[k], sums_rows=declared[k].sums_rows or has_norm)
        return tuple(found[k] for k in range(len(found)))

    def lower(self, call: Lowering) -> None:
        values: list[Value] = []
        for (op, *arguments), leaves in zip(self._values, self._under, strict=True):
            if op in ("array", "number"):
                values.append(call.read_operand(int(arguments[0])))
            elif op == "l2norm":
                v, eps = (values[int(number)] for number in arguments)
                # The sum is along the value's own last axis, which may have length 1.
                squares = call.sum_of_squares(v) if any(call.operands[k].has_columns for k in leaves) else v * v
                values.append(v * apply("rsqrt", squares + eps))
            else:
                values.append(_ELEMENTWISE[op](*(values[int(number)] for number in arguments)))
        call.lazy_values = {position: values[root] for position, root in self._roots.items()}
