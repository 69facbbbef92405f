"""How an operation is declared. Validation, messages, aliasing, plans and tracing all follow from that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from geru._base.types import FLOATING
from geru._ir.lowering import Lowering, Number

#: What a public call comes to: a recipe, the backend that was named, and the operands in their order.
Call: TypeAlias = tuple[str, str | None, Sequence[Any]]
#: The words of a recipe after the first, such as an epilogue's steps.
Parts: TypeAlias = tuple[str, ...]
#: The last part of a call on one block of a square matrix. The block need not be square.
BLOCK = "block"


class Fresh:
    """Stands for a result that the caller gave no array for."""


FRESH: Any = Fresh()


class Role(NamedTuple):
    """What an operand is to its call.

    Attributes:
        name: As an error message calls it.
        spans: Its last axes. "matrix" is `(m, n)`, "rows" is `(m,)`, "columns" is `(n,)`, and "batch" is none but
            batch axes. A "row factor" is `(m, k)` and a "column factor" `(n, k)`. An "index" runs along the first batch
            axis of the matrix. In a scan, "token slots" has a slot for each token, and "bounds" is the offsets.
            A "table" is one of `EngineSlots`.
            An "internal" operand is one of core's own arrays, such as a deferred matrix's buffer.
        written: Whether it is an output.
        may_be_number: Whether a number can stand for it.
    """

    name: str
    spans: Literal[
        "matrix",
        "rows",
        "columns",
        "batch",
        "row factor",
        "column factor",
        "index",
        "token slots",
        "bounds",
        "table",
        "internal",
    ]
    written: bool = False
    may_be_number: bool = False


_SPANS: dict[str, Any] = {
    "mn": "matrix",
    "m": "rows",
    "n": "columns",
    "": "batch",
    "mk": "row factor",
    "nk": "column factor",
}
_SPANS_OF_INDICES: dict[str, Any] = {"": "index", "token": "token slots", "bound": "bounds", "tokenentry": "table"}


@dataclass(frozen=True)
class Parameter:
    """One operand of an operation."""

    name: str
    #: The axes that follow its batch axes: `("m", "n")`, `("m",)`, `("n",)`, `("m", "k")`, `("n", "k")` or none. An
    #: index has none if it has a value for each entry, or else `("token",)`, `("bound",)` or `("token", "entry")`.
    axes: tuple[str, ...] = ()
    #: None means the type of the matrix.
    types: Collection[str] | None = tuple(FLOATING)
    may_be_number: bool = False
    may_be_lazy: bool = False
    written: bool = False
    #: Whether its own axes may have length 1, or be missing, as its batch axes may.
    broadcasts: bool = False
    #: If set, a complex value is an error, with this message. It is formatted with `name` and `dtype`.
    if_complex: str = ""
    #: If set, it has one value for each matrix, row or column, and this is its keyword in the caller's code.
    scale: str = ""
    #: Whether such a scale may also have one value for each element.
    may_be_full: bool = False
    #: Whether it holds integers that steer the call. "index" says which slots on the first batch axis of the matrix
    #: are read, "store" which are written, and "offsets" which tokens each entry owns.
    is_index: bool = False
    #: For an index, the axis of the call at which its own axes begin.
    first_axis: int = 0
    #: If set, what makes this output necessary and gives it its types.
    required_by: str = ""
    #: Whether it takes part in a sum along each row, so that a row cannot be split between devices.
    sums_rows: bool = False
    #: Whether its last two axes must be equally long.
    is_square: bool = False
    #: Whether it has no value for an empty row.
    needs_elements: bool = False
    #: Whether core made it, and so need not check its shape. Its axes then have names of their own.
    is_internal: bool = False

    @property
    def role(self) -> Role:
        if self.is_internal:
            return Role(self.name, "internal")
        spans = (_SPANS_OF_INDICES if self.is_index else _SPANS)["".join(self.axes)]
        return Role(self.name, spans, self.written, self.may_be_number)


#: Every operation, by the first word of its recipes.
OPERATIONS: dict[str, "Operation"] = {}


class Operation(ABC):
    """Making one declares it."""

    #: Whether it conjugates `y`.
    conjugates = False
    #: Whether an entry's bits must not depend on the batch. Its kernels then may not either.
    batch_invariant = False
    #: Whether, without parts, it is `beta*A + alpha * x yᵀ` up to rounding, for vectors or for factors. It then has
    #: that formula's derivatives.
    is_update = False
    #: Whether it is that update and then another, as `Recipe.update_count` describes.
    is_two_updates = False
    #: Whether it differs from the update only in its arithmetic. A backend with the feature "programs" then runs it.
    is_only_arithmetic = False
    #: Whether its formula runs for each of several tokens in turn, on a matrix that is carried from one to the next.
    has_tokens = False
    #: For a call on a deferred matrix, the operation whose operands it begins with, and whose rules they follow.
    plain: "Operation | None" = None

    def __init__(self, name: str, arguments: Callable[..., Call], with_real_y: str = "") -> None:
        """`arguments` has the signature of the public call. A backend sees `with_real_y` where that means the same."""
        self.name, self.arguments, self.with_real_y = name, arguments, with_real_y or name
        OPERATIONS[name] = self

    @abstractmethod
    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        """The six operands that every call has, and then any others. None if no call has these parts."""

    @property
    def last_parameters(self) -> Sequence[Parameter]:
        """Core's own operands, which come after the leaves of any lazy values."""
        return ()

    @abstractmethod
    def features(self, parts: Parts) -> dict[str, str]:
        """What a backend must declare to be offered such calls, and how a refusal words each."""

    @abstractmethod
    def lower(self, call: Lowering, parts: Parts) -> Number:
        """An element of the new matrix; or the whole `Program`, if that has a `loop`."""

    @abstractmethod
    def formula(self, parts: Parts) -> str:
        """The formula, for people to read."""

    def returns_matrix(self, parts: Parts) -> bool:
        """Whether the public call returns the matrix that it wrote."""
        return self.is_update

    def kept_by_plans(self, parts: Parts) -> dict[str, Any]:
        """The arguments, other than numbers, that keep their planned values when a plan's caller omits them."""
        return {}
