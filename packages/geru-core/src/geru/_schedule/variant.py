"""What a kernel is told: at compile time a `Variant`, at run time a `Geometry`."""

from dataclasses import dataclass
from typing import Literal

from geru._math.program import Program
from geru._ops.problem import ITEMSIZES


@dataclass(frozen=True, slots=True)
class Slot:
    """One argument of a kernel: the address of an array, or a real number of the arithmetic type."""

    #: None for a number.
    dtype: str | None = None
    #: The axes on which its stride may be other than 0.
    axes: tuple[int, ...] = ()
    #: Whether it may differ between the lanes of a vector, and between a thread's turns.
    by_lane: bool = False
    by_turn: bool = False
    #: If not 0, the lanes of each vector are neighbours in memory, and start on a multiple of this many bytes.
    alignment: int = 0
    #: In "flat": an element's number is its offset, so no coordinates are needed.
    is_run: bool = False
    #: Numbers which, if all are zero, mean that it must read as zeros. That saves loading it.
    scaled_by: tuple[int, ...] = ()

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype] if self.dtype else 0

    @property
    def parts(self) -> int:
        return 2 if "complex" in str(self.dtype) else 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Variant:
    """The compile-time facts of a kernel. No exact size is among them.

    Axes are in the order of memory: axis 0 is called the columns, axis 1 the rows, and the rest the batch.
    A thread takes `unroll` turns, and in each holds a vector of `vector` lanes. There are three walks.

    "tiles": a block of `across × down` threads covers `across * vector` columns of `down * unroll` rows.
    Lanes run along the columns and turns along the rows.

    "flat": all elements are numbered in memory order, and a block of `across` threads takes the next
    `across * unroll` vectors, whatever rows and matrices they fall in. Each thread finds its coordinates
    by division. This keeps every thread busy on narrow and tiny matrices.

    "lines": the same tiles, but a block owns whole lines along the axis `reduced`, and so can sum them.
    """

    walk: Literal["tiles", "flat", "lines"]
    rank: int
    across: int
    down: int = 1
    unroll: int
    vector: int
    #: Whether the lanes of a vector are neighbouring columns, all inside the matrix or all outside. If not,
    #: they are `across` columns apart, so that neighbouring threads still touch neighbouring elements.
    packed: bool
    #: Whether rows fail to begin and end on 16-byte boundaries of slot 0. Vectors then cover the aligned
    #: body, and single elements the rim before and after it. In "tiles" each row has a rim. In "flat" the
    #: matrix is one dense run with one rim, and a vector may straddle rows.
    ragged: bool = False
    #: For "lines": 0 or 1, and whether a line is longer than a tile, so that the block loops over chunks.
    reduced: int = 0
    looped: bool = False
    #: For "lines": no tile hangs over an edge, so that only the padding of an index needs a mask.
    even: bool = False
    #: For "lines": whether the geometry needs 64-bit integers.
    long: bool = False
    #: If not 0, how many blocks should fit on a multiprocessor. That caps a thread's registers.
    resident_blocks: int = 0
    #: For "lines": if not 0, a block should ask L2 for the tile of slot 0 that lies this many blocks further on.
    ahead: int = 0

    #: The type of the arithmetic, or of each part if that is complex: "float32" or "float64".
    real: str
    program: Program
    slots: tuple[Slot, ...]
    #: The numbers of the slots for the matrix that is written, for the results of `program.finish`, and for
    #: the index, which picks along the last axis for slot 0 and `out`.
    out: int | None
    line_outputs: tuple[int, ...] = ()
    index: int | None = None

    @property
    def threads(self) -> int:
        return self.across * self.down

    @property
    def inputs(self) -> tuple[int, ...]:
        """The numbers of the slots that the program reads."""
        formulas = self.program.probe, self.program.main, self.program.finish
        return tuple(sorted({i[1] for formula in formulas for i in formula.instructions if i[0] == "input"}))

    @property
    def counts(self) -> tuple[int, int]:
        """How many bounds and how many divisors its `Geometry` has."""
        return {"tiles": (2, self.rank + 2), "flat": (1, self.rank), "lines": (5, self.rank)}[self.walk]

    def __str__(self) -> str:
        shape = f"{self.across}×{self.down} threads, {self.unroll}×{self.vector} elements each"
        return f"{self.walk} on {self.slots[0].dtype}{', ragged' * self.ragged}, {shape}"


@dataclass(frozen=True, slots=True)
class Geometry:
    """The run-time sizes of one launch: int32, unless the variant is `long`. Offsets need 64 bits in "lines"."""

    blocks: int
    #: For "tiles", `(columns, rows)`. For "flat", `(elements,)`. For "lines", `(columns, rows, chunks per
    #: block, length of the pool that the index picks from, stride of that pool)`.
    bounds: tuple[int, ...]
    #: Divisors `(size, multiplier, shift)` that take a number apart, finest first, with
    #: `number // size == number * multiplier >> shift` in 64 bits. Always int32.
    #:
    #: For "flat" they turn an element's number into its coordinates.
    #:
    #: For "tiles" they turn a block's number into `(tile in panel, phase, row tile, panel, *batch)`. Its
    #: column tile is `panel * tiles per panel + tile in panel`. Its rows are `phase + period * k` for the
    #: `k` of its row tile, where `period` is the second size: rows that far apart are equally misaligned.
    #:
    #: For "lines" they turn it into `(tile on the other axis, segment, *batch)`. A few long lines are cut
    #: into segments to give every multiprocessor work. A line output takes the segment as its coordinate
    #: on the reduced axis.
    divisors: tuple[tuple[int, int, int], ...]
    #: For each slot, its stride on each axis, in elements.
    strides: tuple[tuple[int, ...], ...]
