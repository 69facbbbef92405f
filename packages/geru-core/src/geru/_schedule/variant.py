"""What a kernel is told: at compile time a `Variant`, at run time a `Geometry`. docs/glossary.md has the terms."""

from dataclasses import dataclass
from typing import Literal

from geru._base.types import ITEMSIZES
from geru._math.program import Program, formulas_of, inputs_of


@dataclass(frozen=True, slots=True)
class Slot:
    """One operand of a kernel: the address of an array, or a real number of the arithmetic type.

    Attributes:
        dtype: None for a number.
        axes: The axes on which its stride may be other than 0.
        by_lane: Whether it may differ between the elements of a vector.
        by_turn: Whether it may differ between a thread's turns.
        alignment: If not 0, the elements of each vector are neighbours in memory, and start on a multiple of this
            many bytes.
        is_run: In "flat", whether an element's number is its offset, so that no coordinates are needed.
        scaled_by: The positions of numbers which, if all are zero, mean that it must read as zeros. That saves
            loading it.
    """

    dtype: str | None = None
    axes: tuple[int, ...] = ()
    by_lane: bool = False
    by_turn: bool = False
    alignment: int = 0
    is_run: bool = False
    scaled_by: tuple[int, ...] = ()

    @property
    def itemsize(self) -> int:
        """The bytes in an element, or 0 for a number."""
        return ITEMSIZES[self.dtype] if self.dtype else 0

    @property
    def parts(self) -> int:
        """2 for a complex type, and otherwise 1."""
        return 2 if "complex" in str(self.dtype) else 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Variant:
    """The compile-time facts of a kernel. No exact size is among them.

    Axes are in the order of memory: axis 0 is called the columns, axis 1 the rows, and the rest the batch.
    A thread takes `unroll` turns, and in each holds a vector of `vector` elements. There are three walks.

    "tiles": a block of `across × down` threads covers `across * vector` columns of `down * unroll` rows.
    A vector runs along the columns, and the turns along the rows.

    "flat": all elements are numbered in memory order, and a block of `across` threads takes the next
    `across * unroll` vectors, whatever rows and matrices they fall in. Each thread finds its coordinates
    by division. This keeps every thread busy on narrow and tiny matrices.

    "lines": the same tiles, but a block owns whole lines along the axis `reduced`, and so can sum them.

    Attributes:
        walk, across, down, unroll, vector: As above.
        rank: The number of axes.
        packed: Whether the elements of a vector are neighbouring columns, all inside the matrix or all outside. If
            not, they are `across` columns apart, so that neighbouring threads still touch neighbouring elements.
        ragged: Whether rows fail to begin and end on 16-byte boundaries of the matrix. Vectors then cover the aligned
            body, and single elements the rim before and after it. In "tiles" each row has a rim. In "flat" the
            matrix is one dense run with one rim, and a vector may straddle rows.
        reduced: For "lines", the axis that is summed: 0 or 1.
        looped: For "lines", whether a line is longer than a tile, so that the block loops over chunks of it.
        even: For "lines", whether no tile hangs over an edge, so that only the padding of an index needs a mask.
        long: For "lines", whether the geometry needs 64-bit integers.
        resident_blocks: If not 0, how many blocks should fit on a multiprocessor. That caps a thread's registers.
        ahead: For "lines", if not 0, a block should ask L2 for the tile of the matrix that lies this many blocks on.
        real: The type of the arithmetic, or of each part if that is complex: "float32" or "float64".
        program: The arithmetic.
        slots: The kernel's operands. The first is the matrix that is read.
        out: The position among them of the matrix that is written, if there is one.
        line_outputs: The positions of those that take the results of `program.finish`.
        index: The position of the index, if there is one. It picks along the last axis, for both matrices.
            The line outputs of an entry that is outside the pool are zeros.
        store: The position of a second index, if there is one. It then picks for `out`, which is not written if
            either is outside the pool.
    """

    walk: Literal["tiles", "flat", "lines"]
    rank: int
    across: int
    down: int = 1
    unroll: int
    vector: int
    packed: bool
    ragged: bool = False
    reduced: int = 0
    looped: bool = False
    even: bool = False
    long: bool = False
    resident_blocks: int = 0
    ahead: int = 0
    real: str
    program: Program
    slots: tuple[Slot, ...]
    out: int | None
    line_outputs: tuple[int, ...] = ()
    index: int | None = None
    store: int | None = None

    @property
    def threads(self) -> int:
        """Those of a block."""
        return self.across * self.down

    @property
    def inputs(self) -> tuple[int, ...]:
        """The positions of the operands that the program reads."""
        return inputs_of(*formulas_of(self.program))

    @property
    def finish_inputs(self) -> tuple[int, ...]:
        """Those that `program.finish` reads. With none, sums of zero come out as zeros, and padding needs no mask."""
        return inputs_of(self.program.finish)

    @property
    def counts(self) -> tuple[int, int]:
        """How many bounds and how many divisors its `Geometry` has."""
        return {"tiles": (2, self.rank + 2), "flat": (1, self.rank), "lines": (5, self.rank)}[self.walk]

    def __str__(self) -> str:
        shape = f"{self.across}×{self.down} threads, {self.unroll}×{self.vector} elements each"
        return f"{self.walk} on {self.slots[0].dtype}{', ragged' * self.ragged}, {shape}"


@dataclass(frozen=True, slots=True)
class Geometry:
    """The run-time sizes of one launch: int32, unless the variant is `long`. Offsets need 64 bits in "lines".

    In "flat", the divisors turn an element's number into its coordinates.

    In "tiles", they turn a block's number into `(tile in panel, phase, row tile, panel, *batch)`. Its column tile is
    `panel * tiles per panel + tile in panel`. Its rows are `phase + period * k` for the `k` of its row tile, where
    `period` is the second size: rows that far apart are equally misaligned.

    In "lines", they turn it into `(tile on the other axis, segment, *batch)`. A few long lines are cut into segments
    to give every multiprocessor work. A line output takes the segment as its coordinate on the reduced axis.

    Attributes:
        blocks: How many to launch.
        bounds: For "tiles", `(columns, rows)`. For "flat", `(elements,)`. For "lines", `(columns, rows, chunks for
            each block, slots in the pool that the index picks from, stride of that pool)`.
        divisors: Each is `(size, multiplier, shift)`, always in int32. They take a number apart, finest first, with
            `number // size == number * multiplier >> shift` in 64 bits.
        strides: For each operand, its stride on each axis, in elements.
    """

    blocks: int
    bounds: tuple[int, ...]
    divisors: tuple[tuple[int, int, int], ...]
    strides: tuple[tuple[int, ...], ...]
