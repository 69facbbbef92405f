"""What a call asks for, without its arrays."""

from dataclasses import dataclass
from typing import NamedTuple

from geru._ops.recipe import Role, is_indexed, roles_of

#: The types of a matrix, a vector or a scalar.
FLOATING = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16}
#: The types that `quantize` writes.
QUANTIZED = {"float8_e4m3fn": 1, "float8_e5m2": 1, "int8": 1, "float16": 2, "bfloat16": 2}
INDICES = {"int32": 4, "int64": 8}
ITEMSIZES = FLOATING | QUANTIZED | INDICES


def arithmetic_of(dtype: str) -> str:
    return "float32" if ITEMSIZES[dtype] == 2 else dtype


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
    #: In elements, and signed. An axis of length 1 has stride 0, as have all axes of an empty array.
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
    """A valid call of `out = beta*a + alpha * x yᵀ`. Whatever goes beyond that has a name in `features`."""

    #: The array library: "numpy", "torch" or "cupy".
    library: str
    device: Device
    #: "geru" or "gerc" and then an epilogue's steps, or "step" and then which of "probe", "query" and
    #: "index" it has, with spaces between.
    recipe: str = "geru"
    a: Operand
    x: Operand
    y: Operand
    #: None for a number, whose value comes with each launch. In a step, `beta` is the decay.
    alpha: Operand | None = None
    beta: Operand | None = None
    #: Equal to `a` when the matrix is updated in place.
    out: Operand
    #: The operands of an epilogue or a step, in the order of the recipe; None for a number.
    extras: tuple[Operand | None, ...] = ()
    #: What a backend must declare in `Backend.features` to be offered this call.
    features: frozenset[str] = frozenset()

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        """`a`, `x`, `y`, `alpha`, `beta`, `out` and the extras: the order of a launch's arguments."""
        return self.a, self.x, self.y, self.alpha, self.beta, self.out, *self.extras

    @property
    def roles(self) -> tuple[Role, ...]:
        """What each of the `operands` is."""
        return roles_of(self.recipe)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(..., m, n)`, to which all operands broadcast. An index gives the first axis its own length."""
        index = self.extras[-1] if is_indexed(self.recipe) else None
        return (*index.shape, *self.a.shape[1:]) if index else self.a.shape

    @property
    def conjugate(self) -> bool:
        """Whether `y` is conjugated, as by `gerc`. Never true of a real `y`."""
        return self.recipe.startswith("gerc")

    @property
    def arithmetic(self) -> str:
        """The type in which the update is computed."""
        return arithmetic_of(self.a.dtype)

    def __str__(self) -> str:
        return f"{self.recipe} on {self.a.dtype} {self.a.shape} with strides {self.a.strides} on {self.device}"
