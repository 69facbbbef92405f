"""What a kernel is told: at compile time a `Variant`, at run time a `Geometry`."""

from dataclasses import dataclass
from typing import Literal

from geru._problem import ITEMSIZES


@dataclass(frozen=True, slots=True)
class Element:
    """How to read or write one operand's memory."""

    dtype: str
    #: Whether to conjugate, and whether to negate, after a load and before a store.
    conj: bool = False
    neg: bool = False

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")


@dataclass(frozen=True, slots=True, kw_only=True)
class Variant:
    """The compile-time facts of a kernel. No exact size is among them.

    A thread updates `unroll` vectors, each of `vector` consecutive columns. There are two walks.

    "tiles": a block of `across × down` threads covers `across * vector` columns of `down * unroll` rows,
    and a thread keeps its values of `y` for all its rows. `x` is constant along a row, `y` down a column,
    and the scalars over the matrix.

    "flat": all elements are numbered in memory order, and a block of `across` threads takes the next
    `across * unroll` vectors, whatever rows and matrices they fall in. Each thread finds its coordinates
    by division. This keeps every thread busy on narrow and tiny matrices.
    """

    walk: Literal["tiles", "flat"]
    #: The number of axes: columns, rows, then batch axes.
    rank: int
    #: 16 bytes' worth, with `a` and `out` contiguous along the columns; or 1, with any strides.
    vector: int
    #: Whether rows fail to begin and end on 16-byte boundaries. Whole vectors then cover the aligned body,
    #: and single elements the rim before and after it. In "tiles" each row has a rim. In "flat", `a` and
    #: `out` are one dense run with one rim, and a vector may straddle rows.
    ragged: bool
    #: The bytes to which a vector's values of `y`, then contiguous, are aligned; or 0 if they may not be.
    y_alignment: int
    across: int
    down: int
    unroll: int
    a: Element
    x: Element
    y: Element
    #: None for a number.
    alpha: Element | None
    beta: Element | None
    out: Element

    @property
    def threads(self) -> int:
        return self.across * self.down

    @property
    def elements(self) -> tuple[Element | None, ...]:
        """In launch order."""
        return self.a, self.x, self.y, self.alpha, self.beta, self.out

    @property
    def real(self) -> str:
        """The type of the arithmetic, or of each part if that is complex."""
        return "float64" if self.a.dtype in ("float64", "complex128") else "float32"


@dataclass(frozen=True, slots=True)
class Geometry:
    """The run-time sizes of one launch. Every number, and every offset made of them, fits an int32."""

    blocks: int
    #: For "tiles", `(columns, rows)`. For "flat", `(elements,)`.
    bounds: tuple[int, ...]
    #: Divisors `(size, multiplier, shift)` that take an index apart, finest first, with
    #: `index // size == index * multiplier >> shift` in 64 bits.
    #:
    #: For "flat" they turn an element's number into its coordinates.
    #:
    #: For "tiles" they turn a block's number into `(tile in panel, phase, row tile, panel, *batch)`. Its
    #: column tile is `panel * tiles per panel + tile in panel`. Its rows are `phase + period * k` for the
    #: `k` of its row tile, where `period` is the second size: rows that far apart are equally misaligned.
    divisors: tuple[tuple[int, int, int], ...]
    #: For each operand in launch order, its stride on each axis, in elements.
    strides: tuple[tuple[int, ...], ...]
