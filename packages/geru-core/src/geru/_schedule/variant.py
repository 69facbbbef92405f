"""What a kernel is told: at compile time a `Variant`, at run time a `Geometry`. docs/glossary.md has the terms."""

from dataclasses import dataclass
from typing import Literal

from geru._base.types import ITEMSIZES
from geru._math.program import Program, formulas_of, inputs_of
from geru._math.tape import Formula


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
        has_unit_stride: If set, its stride on axis 0 is 1, which saves working out an address for each element. An
            `alignment` implies the same.
        crosswise_pitch: If not 0, its elements are nearer each other on axis 1 than on axis 0. A block does best to
            load its tile with neighbouring threads on neighbouring rows, and to exchange the elements in shared memory,
            where the rows lie this many elements apart. Loading it like any other operand is right too.
    """

    dtype: str | None = None
    axes: tuple[int, ...] = ()
    by_lane: bool = False
    by_turn: bool = False
    alignment: int = 0
    is_run: bool = False
    scaled_by: tuple[int, ...] = ()
    has_unit_stride: bool = False
    crosswise_pitch: int = 0

    @property
    def itemsize(self) -> int:
        """The bytes in an element, or 0 for a number."""
        return ITEMSIZES[self.dtype] if self.dtype else 0

    @property
    def parts(self) -> int:
        """2 for a complex type, and otherwise 1."""
        return 2 if "complex" in str(self.dtype) else 1


@dataclass(frozen=True, slots=True)
class Factor:
    """One of the two factors of a product. It has a line of k elements for each column, or for each row.

    Attributes:
        position: Among the kernel's operands.
        along_depth: Whether the elements of a line are nearer each other in memory than the lines are.
        vector: How many elements can be loaded together in that direction: up to 16 bytes of them. They are aligned,
            and all inside the factor or all outside.
        has_unit_stride: Whether its stride in that direction is 1.
        conjugated: Whether to negate its imaginary parts.
    """

    position: int
    along_depth: bool
    vector: int
    has_unit_stride: bool
    conjugated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Product:
    """How a block multiplies the factors.

    Attributes:
        of_columns, of_rows: The factors.
        depth: How many elements of each line a block takes at once. Those past k count as zeros.
        dtype: The real type in which they are multiplied. Sums are in the arithmetic type.
        tensor_cores: Whether to use those. float32 must then be split into parts, to keep its accuracy.
        streamed: Whether a block may have several tiles, one below the other, which share the factor of the columns.
        shared_bytes: The most shared memory that a block can have.
    """

    of_columns: Factor
    of_rows: Factor
    depth: int
    dtype: str
    tensor_cores: bool
    streamed: bool
    shared_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokens:
    """What a scan adds to a kernel. Each field is the position of an operand, or None if the call has none.

    The last axis is that of the tokens, and the one before it that of the entries. The matrices have no stride on
    either: an entry's slot, times the stride of the pool, moves them.

    Attributes:
        state: Where the program reads the carried state. If the variant is `looped`, that is scratch memory and also
            its `out`. Otherwise it is past the last operand, and the kernel keeps the state in registers.
        target: The matrix that a state is stored to.
        index: Each entry's slot. Without it, that is the entry's own number.
        store: The slot to write after each token. Without it, the entry's own is written after its last token.
        offsets: The bounds of packed entries. Blocks then number the entries from -1 to their count. Those two extra
            ones are padding, and own the tokens before and after all others.
    """

    state: int
    target: int | None
    index: int | None
    store: int | None
    offsets: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Window:
    """How a block takes several tokens of a scan at once, on tensor cores. docs/step.md has the method.

    Attributes:
        length: The most tokens at once: 8 or 16.
        width, height: The columns and the rows of the caller's matrix that a block holds. Each warp has 16 whole rows.
        key, probe, query: The positions of the 16-bit arrays of which the call's `y`, probe and query are multiples, or
            None if it has no such part. Their stride along a row is on axis 0, even if `reduced` is 1. Their vectors
            have 8 elements.
        normed: For each norm, the position of the array whose squares it sums. It is `key`, `probe` or `query`.
        gates: The formula for a token's decay and alpha.
        scales: The formula for what each of the arrays `key`, `probe` and `query` is multiplied by. It may read norms.
        values: The formula for `x`.
    """

    length: int
    width: int
    height: int
    key: int
    probe: int | None
    query: int | None
    normed: tuple[int, ...]
    gates: Formula
    scales: Formula
    values: Formula

    @property
    def gate_inputs(self) -> tuple[int, ...]:
        """The positions of the operands that `gates` and `scales` read. Each has one value for a token."""
        return inputs_of(self.gates, self.scales)

    @property
    def value_inputs(self) -> tuple[int, ...]:
        """The positions of the operands that `values` reads."""
        return inputs_of(self.values)


@dataclass(frozen=True, slots=True, kw_only=True)
class Variant:
    """The compile-time facts of a kernel. No exact size is among them.

    Axes are in the order of memory: axis 0 is called the columns, axis 1 the rows, and the rest the batch.
    A thread takes `unroll` turns, and in each holds a vector of `vector` elements. There are six walks.

    "tiles": a block of `across × down` threads covers `across * vector` columns of `down * unroll` rows.
    A vector runs along the columns, and the turns along the rows.

    "flat": all elements are numbered in memory order, and a block of `across` threads takes the next
    `across * unroll` vectors, whatever rows and matrices they fall in. Each thread finds its coordinates
    by division. This keeps every thread busy on narrow and tiny matrices.

    "lines": the same tiles, but a block owns whole lines along the axis `reduced`, and so can sum them.

    "product": the same tiles, but a block first multiplies its parts of two factors.

    "tokens": as "lines", for each token of an entry in turn. What is said of "lines" holds for it too.

    "windows": as "tokens", but a `Window` says how its threads work. Of `program` it needs only `finish`.

    Attributes:
        walk, across, down, unroll, vector: As above.
        rank: The number of axes.
        stack: For "lines" on small matrices, how many groups of `across × down` threads a block has. A group does
            all that a block otherwise would, and may be less than a warp. It is 1 unless the `Target` has `stacks`.
        interleaved: Whether neighbouring threads belong to neighbouring groups of the stack. That suits a batch axis
            that is the innermost in memory.
        packed: Whether the elements of a vector are neighbouring columns, all inside the matrix or all outside. If
            not, they are `across` columns apart, so that neighbouring threads still touch neighbouring elements.
        ragged: Whether rows fail to begin and end on 16-byte boundaries of the matrix. Vectors then cover the aligned
            body, and single elements the rim before and after it. In "tiles" each row has a rim. In "flat" the
            matrix is one dense run with one rim, and a vector may straddle rows.
        reduced: For "lines", the axis that is summed: 0 or 1.
        looped: Whether a block loops over chunks: in "lines" of a line that is longer than a tile, and in "product" of
            a k that is more than the depth.
        even: For "lines", whether no tile hangs over an edge, so that only the padding of an index needs a mask.
        snug: For "lines" that fit in a tile, whether just the last of a thread's elements can lie past a line's end.
        rotated: For "tiles" of 16-byte vectors, whether rows start within cache lines. It then pays to begin each row
            at its first whole line and wrap around at its end, so that a warp's run is whole lines.
        halving: For "tokens" whose lines run along axis 0 and fit in a tile, whether threads should halve their lines
            at each step of a sum: two threads that add their totals each keep every second line. That takes fewer
            shuffles, and leaves each thread just a few lines to finish. The sums have the same order either way.
        long: For every walk but "tiles" and "flat", whether the geometry needs 64-bit integers.
        resident_blocks: If not 0, how many blocks should fit on a multiprocessor. That caps a thread's registers.
        ahead: If not 0, a block should ask L2 for the tile of the matrix that lies so far on. That counts blocks in
            "windows" and in "lines" that are not looped, and otherwise the block's own tiles.
        real: The type of the arithmetic, or of each part if that is complex: "float32" or "float64".
        program: The arithmetic.
        slots: The kernel's operands. The first is the matrix that is read.
        out: The position among them of the matrix that is written, if there is one.
        line_outputs: The positions of those that take the results of `program.finish`.
        index: The position of the index, if there is one. It picks along the last axis, for both matrices.
            The line outputs of an entry that is outside the pool are zeros.
        store: The position of a second index, if there is one. It then picks for `out`, which is not written if
            either is outside the pool.
        product: For "product", how the factors are multiplied. `program.main` reads the result as its totals.
        tokens: For "tokens" and "windows", how the state is carried. `index` and `store` above are then None.
        window: For "windows", its shape and its arithmetic.
    """

    walk: Literal["tiles", "flat", "lines", "product", "tokens", "windows"]
    rank: int
    across: int
    down: int = 1
    stack: int = 1
    interleaved: bool = False
    unroll: int
    vector: int
    packed: bool
    ragged: bool = False
    reduced: int = 0
    looped: bool = False
    even: bool = False
    snug: bool = False
    rotated: bool = False
    halving: bool = False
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
    product: Product | None = None
    tokens: Tokens | None = None
    window: Window | None = None

    @property
    def threads(self) -> int:
        """How many threads a block has."""
        return self.across * self.down * self.stack

    @property
    def inputs(self) -> tuple[int, ...]:
        """The positions of the operands that the program reads."""
        return self.inputs_of(*formulas_of(self.program))

    def inputs_of(self, *formulas: Formula) -> tuple[int, ...]:
        """The positions of the operands that those formulas of the program read."""
        return tuple(k for k in inputs_of(*formulas) if k < len(self.slots))

    @property
    def finish_inputs(self) -> tuple[int, ...]:
        """The positions of the operands that `program.finish` reads.

        With none, sums of zero come out as zeros, and padding needs no mask.
        """
        return inputs_of(self.program.finish)

    @property
    def counts(self) -> tuple[int, int]:
        """How many bounds and how many divisors its `Geometry` has."""
        bounds = {"tiles": 2, "flat": 1, "lines": 5, "product": 7, "tokens": 7, "windows": 7}[self.walk]
        return bounds, self.rank + 2 if self.walk == "tiles" else self.rank

    def __str__(self) -> str:
        shape = f"{self.across}×{self.down} threads, {self.unroll}×{self.vector} elements each"
        if self.stack > 1:
            shape += f", for each of {self.stack} {'interleaved ' * self.interleaved}matrices"
        if turned := sum(slot.crosswise_pitch > 0 for slot in self.slots):
            shape += f", {turned} crosswise"
        if self.product:
            shape += f", {self.product.depth} deep {'on tensor cores' if self.product.tensor_cores else 'by FMAs'}"
        if self.window:
            shape = f"{self.threads} threads, {self.window.height} rows, {self.window.length} tokens on tensor cores"
        return f"{self.walk} on {self.slots[0].dtype}{', ragged' * self.ragged}, {shape}"


@dataclass(frozen=True, slots=True)
class Geometry:
    """The run-time sizes of one launch: int32, unless the variant is `long`.

    Offsets need 64 bits in every walk but "tiles" and "flat".

    In "flat", the divisors turn an element's number into its coordinates.

    In "tiles", they turn a block's number into `(tile in panel, phase, row tile, panel, *batch)`. Its column tile is
    `panel * tiles per panel + tile in panel`. Its rows are `phase + period * k` for the `k` of its row tile, where
    `period` is the second size: rows that far apart are equally misaligned.

    In "lines", they turn it into `(tile on the other axis, segment, *batch)`. A few long lines are cut into segments
    to give every multiprocessor work. A line output takes the segment as its coordinate on the reduced axis.
    With a `stack`, it is `block * stack + group` that they take apart. The last block may have spare groups, whose
    numbers are past the product of the sizes. If the stack is `interleaved`, the batch comes first and not last.

    In "tokens" and "windows" they do the same, with one segment. The coordinate that they give for the token is 0.

    In "product", they turn it into `(column tile, strip, *batch)`. A strip is the tiles of one block.

    Attributes:
        blocks: How many to launch.
        bounds: For "tiles", `(columns, rows)`. For "flat", `(elements,)`. For "lines", `(columns, rows, chunks for
            each block, slots in the pool that the index picks from, stride of that pool)`. For "product", `(columns,
            rows, k, chunks of k, tiles in a strip, stride along k of the factor of the columns, that of the rows)`.
            For "tokens" and "windows", those of "lines" and then `(tokens, entries)`.
        divisors: Each is `(size, multiplier, shift)`, always in int32. They take a number apart, finest first, with
            `number // size == number * multiplier >> shift` in 64 bits.
        strides: For each operand, its stride on each axis, in elements.
    """

    blocks: int
    bounds: tuple[int, ...]
    divisors: tuple[tuple[int, int, int], ...]
    strides: tuple[tuple[int, ...], ...]
