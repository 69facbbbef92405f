"""What a call asks for, without its arrays."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from geru._base.types import ITEMSIZES, arithmetic_of
from geru._ir.lowering import Stored
from geru._ir.program import Program
from geru._ops.operation import Role
from geru._ops.recipe import lower, parse, stored


class Device(NamedTuple):
    """Where an array lives.

    Attributes:
        kind: "cpu", "cuda", "hip", another of torch's kinds, or one that a plugin's adapter names.
        ordinal: Which of the devices of that kind it is.
    """

    kind: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


#: The kinds of device that have streams.
GPU_KINDS = frozenset({"cuda", "hip"})


@dataclass(frozen=True, slots=True, kw_only=True)
class Operand:
    """The layout and type of one array.

    Attributes:
        shape: As the caller has it.
        strides: In elements, and signed. An axis of length 1 has stride 0, as have all axes of an empty array.
        dtype: NumPy's name for the type.
        misalignment: The address of the first element, modulo 16 bytes.
        conj, neg: torch's lazy bits. The values are the conjugate, or the negative, of what memory holds.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    misalignment: int = 0
    conj: bool = False
    neg: bool = False

    @property
    def itemsize(self) -> int:
        """The bytes in an element."""
        return ITEMSIZES[self.dtype]

    @property
    def is_complex(self) -> bool:
        """Whether the type is complex."""
        return self.dtype.startswith("complex")

    @property
    def span(self) -> tuple[int, int]:
        """The lowest offset of any element and one past the highest, in elements from the first."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1


def contiguous(shape: tuple[int, ...], dtype: str) -> Operand:
    """A new row-major array."""
    strides = (0 if n == 1 or 0 in shape else math.prod(shape[k + 1 :]) for k, n in enumerate(shape))
    return Operand(shape=shape, strides=tuple(strides), dtype=dtype)


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """A valid call of `out = beta*a + alpha * x yᵀ`. Whatever goes beyond that has a name in `features`.

    Attributes:
        library: The array library: "numpy", "torch", "cupy", or the name of a plugin's adapter.
        device: Where all the arrays are.
        recipe: The operation and then its parts, with spaces between: "geru", "gerc", "rank_k" or "rank_kc" and an
            epilogue's steps; "syr" or "her", and "query" if it has one; "syr2"; "her2"; or "step" or "scan" and which
            of "probe", "query", "skip", "gate", "index", "store", "unstored" and "offsets" it has. Words for any lazy
            values come last, and their leaves then stand in for the lazy arguments. A symmetric update of a shard ends
            in "block", and its matrix need not be square. The feature "engine-slots" brings parts of its own.
        a, x, y: The matrix, and the vectors or the factors.
        alpha, beta: None for a number, whose value comes with each launch. In a step, `beta` is the decay.
        out: Equal to `a` when the matrix is updated in place.
        extras: The operands of the recipe's parts, in its order; None for a number.
        features: What a backend must declare in `Backend.features` to be offered this call.
    """

    library: str
    device: Device
    recipe: str = "geru"
    a: Operand
    x: Operand
    y: Operand
    alpha: Operand | None = None
    beta: Operand | None = None
    out: Operand
    extras: tuple[Operand | None, ...] = ()
    features: frozenset[str] = frozenset()

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        """`a`, `x`, `y`, `alpha`, `beta`, `out` and the extras: the order of a launch's arguments."""
        return self.a, self.x, self.y, self.alpha, self.beta, self.out, *self.extras

    @property
    def roles(self) -> tuple[Role, ...]:
        """What each of the `operands` is."""
        return parse(self.recipe).roles

    @property
    def shape(self) -> tuple[int, ...]:
        """`(..., m, n)`, to which all operands broadcast. An index gives the first axis its own length.

        In a scan the tokens come before that axis, or with offsets in its place.
        """
        return parse(self.recipe).shape_of([operand and operand.shape for operand in self.operands])

    @property
    def conjugate(self) -> bool:
        """Whether `y` is conjugated, as by `gerc`. Except in `her2`, never true of a real `y`."""
        return parse(self.recipe).operation.conjugates

    @property
    def arithmetic(self) -> str:
        """The type in which the update is computed."""
        return arithmetic_of(self.a.dtype)

    def __str__(self) -> str:
        return f"{self.recipe} on {self.a.dtype} {self.a.shape} with strides {self.a.strides} on {self.device}"


def with_each_size(problem: Problem, function: Callable[[int], int]) -> Problem:
    """The problem, with the function applied to every size, stride and misalignment, as those may be symbolic."""

    def changed(operand: Any) -> Any:
        if operand is None:
            return None
        shape, strides = tuple(map(function, operand.shape)), tuple(map(function, operand.strides))
        return replace(operand, shape=shape, strides=strides, misalignment=function(operand.misalignment))

    fields = {name: changed(getattr(problem, name)) for name in ("a", "x", "y", "alpha", "beta", "out")}
    return replace(problem, extras=tuple(map(changed, problem.extras)), **fields)


def as_stored(problem: Problem) -> tuple[Stored, ...]:
    """What lowering for a kernel needs to know of each operand."""
    return tuple(
        stored(parameter, o.dtype, o.shape, o.conj, o.neg) if o else Stored(None)
        for parameter, o in zip(parse(problem.recipe).parameters, problem.operands, strict=True)
    )


def program_of(problem: Problem) -> Program:
    """The arithmetic of a call, for a backend that writes its own loops around it.

    Inputs are numbered as the operands are, and the one after the last is the length of a row. In complex arithmetic
    a number has two parts, as a complex array has. For factors, the totals of `main` are an element of their product as
    memory holds them but for conjugation, which is left to the backend. Below a k of 2 it reads them itself. In a scan,
    `main` reads the carried state as its matrix, and always gives the new one.
    """
    return lower(problem.recipe, as_stored(problem), numbers_in_memory=True)
