"""What a call asks for, without its arrays."""

from dataclasses import dataclass
from typing import NamedTuple

ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16}

#: The operands of an update, in the order in which every launch takes them.
ROLES = ("a", "x", "y", "alpha", "beta", "out")


class Device(NamedTuple):
    """Where an array lives: `("cpu", 0)`, `("cuda", 1)`, `("hip", 0)`, or another of torch's kinds."""

    kind: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Operand:
    """The layout and type of one array."""

    shape: tuple[int, ...]
    #: In elements, and signed. An axis of length 1 has stride 0.
    strides: tuple[int, ...]
    dtype: str
    #: The address of the first element, modulo 16 bytes.
    misalignment: int = 0
    #: torch's lazy bits: the values are the conjugate, or the negative, of what memory holds.
    conj: bool = False
    neg: bool = False

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    @property
    def span(self) -> tuple[int, int]:
        """The lowest offset of any element and one past the highest, in elements from the first."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """A valid call of `out = beta*a + alpha * x yᵀ`. Later releases add fields, each with a feature."""

    #: The array library: "numpy", "torch" or "cupy".
    library: str
    device: Device
    a: Operand
    x: Operand
    y: Operand
    #: None for a number, whose value comes with each launch.
    alpha: Operand | None = None
    beta: Operand | None = None
    #: Equal to `a` when the call has no `out=`.
    out: Operand
    #: Whether `y` is conjugated, as by `gerc`. Never set for a real `y`.
    conjugate: bool = False
    #: What a backend must declare in `Backend.features` to be offered this call.
    features: frozenset[str] = frozenset()

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        """`a`, `x`, `y`, `alpha`, `beta` and `out`: the order of a launch's arguments."""
        return self.a, self.x, self.y, self.alpha, self.beta, self.out

    @property
    def arithmetic(self) -> str:
        """The type in which the update is computed."""
        return "float32" if self.a.itemsize == 2 else self.a.dtype

    def __str__(self) -> str:
        return f"{self.a.dtype} {self.a.shape} with strides {self.a.strides} on {self.device}"
