"""What a kernel is told: at compile time a `KernelSpec`, and at run time its `LaunchArgs`.

A kernel sees a call's axes in the order of memory. Axis 0, the finest, is its n or columns. Axis 1 is its m or rows,
and the rest are the batch. For a column-major matrix, the kernel's rows are thus the caller's columns.
"""

from dataclasses import dataclass
from typing import ClassVar

from geru._base.types import ITEMSIZES
from geru._ir.program import Program, formulas_of, inputs_of
from geru._ir.tape import Formula
from geru._ops.deferred_step import BufferPositions, Kind


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceInfo:
    """The facts about a device that decide the shape of a launch. The defaults are CUDA's.

    Attributes:
        warp: The threads that run in step. A block has a whole number of warps.
        max_threads: The most threads that a block may have. It is at least 256.
        max_blocks: The most blocks that a launch may have, up to 2³⁰ − 1.
        max_offset: The `ger` kernels index with 32 bits, so a call is cut into launches in which every offset is below
            this. It is at most 2³⁰, which leaves room for the two parts of a complex number.
        prefetch_bytes: How far ahead a slow block asks the L2 cache for the matrix, or 0 for not at all.
        processors: How many multiprocessors it has, or 0 if that is unknown. `KernelBackend` asks the arrays' library.
        shared_bytes: The shared memory of one multiprocessor.
        mma_types: The real types that the backend multiplies on tensor cores.
        mma_rows: The rows of the largest result that it can get from one instruction there: 16, or 64.
        max_scalars: How many 16-bit elements of an unaligned row a thread should load in each iteration of a loop.
    """

    warp: int = 32
    max_threads: int = 512
    max_blocks: int = (1 << 30) - 1
    max_offset: int = 1 << 30
    prefetch_bytes: int = 0
    processors: int = 0
    shared_bytes: int = 64 << 10
    mma_types: frozenset[str] = frozenset()
    mma_rows: int = 16
    max_scalars: int = 8


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """One operand of a kernel: the address of an array, or a real number of the arithmetic type.

    Attributes:
        dtype: None for a number.
        axes: The axes on which its stride may be other than 0.
        per_element: Whether it may differ between the elements of a thread's vector.
        per_row: Whether it may differ between a thread's rows.
        alignment: If not 0, the elements of each vector are neighbours in memory, and start on a multiple of this
            many bytes.
        has_unit_stride: If set, its stride on axis 0 is 1, which saves working out an address for each element. An
            `alignment` implies the same.
        is_contiguous: In a flat kernel, whether an element's number is its offset, so that it needs no coordinates.
        scaled_by: The positions of numbers which, if all are zero, mean that it must read as zeros. That saves
            loading it.
        shared_pitch: If not 0, it is transposed: its elements are nearer each other on axis 1 than on axis 0. A block
            does best to load its tile with neighbouring threads on neighbouring rows, and to transpose it in shared
            memory, where the rows lie this many elements apart. Loading it like any other operand is right too.
    """

    dtype: str | None = None
    axes: tuple[int, ...] = ()
    per_element: bool = False
    per_row: bool = False
    alignment: int = 0
    has_unit_stride: bool = False
    is_contiguous: bool = False
    scaled_by: tuple[int, ...] = ()
    shared_pitch: int = 0

    @property
    def itemsize(self) -> int:
        """The bytes in an element, or 0 for a number."""
        return ITEMSIZES[self.dtype] if self.dtype else 0

    @property
    def parts(self) -> int:
        """2 for a complex type, and otherwise 1."""
        return 2 if "complex" in str(self.dtype) else 1


@dataclass(frozen=True, slots=True)
class Tile:
    """How `threads_n × threads_m` threads cover a tile. Each thread's *fragment* is a vector in each of several rows.

    Attributes:
        threads_n, threads_m: The threads along a row, and down a column. Neighbouring threads lie along a row.
        rows_per_thread: A thread's rows, which are `threads_m` apart.
        vector: The elements that a thread holds in each of its rows.
        vectorized: Whether those are neighbours, all inside the matrix or all outside. If not, they are `threads_n`
            columns apart, so that neighbouring threads still touch neighbouring elements.
        runs: In a vectorized tile, into how many equal runs of neighbours those elements fall. The runs of a row's
            threads take turns. Only a `recurrent` config with `threefold` has more than one.
    """

    threads_n: int
    threads_m: int
    rows_per_thread: int
    vector: int
    vectorized: bool
    runs: int = 1

    @property
    def run(self) -> int:
        """How many of a thread's elements are neighbours."""
        return self.vector // self.runs if self.vectorized else 1

    @property
    def n(self) -> int:
        """The tile's columns."""
        return self.threads_n * self.vector

    @property
    def m(self) -> int:
        """The tile's rows."""
        return self.threads_m * self.rows_per_thread

    @property
    def threads(self) -> int:
        """How many threads cover it."""
        return self.threads_n * self.threads_m

    def __str__(self) -> str:
        return f"{self.threads_n}×{self.threads_m} threads, {self.rows_per_thread}×{self.vector} elements each"


@dataclass(frozen=True, slots=True)
class LaunchArgs:
    """The run-time sizes of one launch. Each family's spec says what its bounds and its divisors are.

    Attributes:
        blocks: How many to launch.
        bounds: Sizes and counts. They and the strides are int32, unless the spec has `int64_indexing`.
        divisors: They take a number apart into coordinates, finest first. Each is `(size, multiplier, shift)` in int32,
            with `number // size == number * multiplier >> shift` in 64 bits. The last has only its size.
        strides: For each operand, its stride on each axis, in elements.
    """

    blocks: int
    bounds: tuple[int, ...]
    divisors: tuple[tuple[int, int, int], ...]
    strides: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelSpec:
    """The compile-time facts that the kernels of all families have. No exact size is among them.

    Attributes:
        family: "ger", "recurrent", "rank_k", "chunk" or "buffer".
        tile: What a block works on at a time.
        rank: The number of axes.
        real: The type of the arithmetic, or of each part if that is complex: "float32" or "float64".
        program: The arithmetic.
        tensors: The kernel's operands. The first is the matrix that is read.
        out: The position among them of the matrix that is written, if there is one.
        int64_indexing: Whether the bounds and the strides need 64 bits. Offsets always do, except in `ger`.
        min_blocks_per_sm: If not 0, how many blocks should fit on a multiprocessor. That caps a thread's registers.
        null_slot: In a call with an index, a slot that counts as outside the pool, if there is one.
    """

    family: ClassVar[str]
    tile: Tile
    rank: int
    real: str
    program: Program
    tensors: tuple[TensorSpec, ...]
    out: int | None
    int64_indexing: bool = False
    min_blocks_per_sm: int = 0
    null_slot: int | None = None

    @property
    def threads(self) -> int:
        """How many threads a block has."""
        return self.tile.threads

    @property
    def counts(self) -> tuple[int, int]:
        """How many bounds and how many divisors its `LaunchArgs` have."""
        return 7, self.rank

    @property
    def inputs(self) -> tuple[int, ...]:
        """The positions of the operands that the program reads."""
        return self.inputs_of(*formulas_of(self.program))

    def inputs_of(self, *formulas: Formula) -> tuple[int, ...]:
        """The positions of the operands that those formulas of the program read."""
        return tuple(k for k in inputs_of(*formulas) if k < len(self.tensors))

    @property
    def finish_inputs(self) -> tuple[int, ...]:
        """The positions of those that `program.finish` reads. With none, a padding entry's outputs need no mask."""
        return inputs_of(self.program.finish)


@dataclass(frozen=True, slots=True, kw_only=True)
class GerSpec(KernelSpec):
    """An elementwise kernel: load, evaluate `program.main`, store.

    In the tiled kernel a block takes one tile. The bounds are `(columns, rows)`, and the divisors turn a block's number
    into `(tile in panel, phase, row tile, panel, *batch)`. Its column tile is `panel * tiles per panel + tile in
    panel`. Its rows are `phase + period * k` for the `k` of its row tile, where `period` is the second size: rows that
    far apart are equally misaligned.

    In the flat kernel all elements are numbered in the order of memory, and a block takes the next `threads_n *
    rows_per_thread` vectors, whatever rows and matrices they fall in. That keeps every thread busy on narrow and tiny
    matrices. The one bound is the count of elements, and the divisors turn an element's number into its coordinates.

    Attributes:
        flat: Whether it is the flat kernel.
        unaligned: Whether rows may begin and end between 16-byte boundaries. Vectors then cover the aligned body, and
            single elements the head before it and the tail after it. In the flat kernel the whole matrix is
            contiguous and has one head and one tail, so a vector may straddle rows.
        rotated: Whether the tiled kernel's rows may start within cache lines. It then pays to begin each row at its
            first whole line and wrap around at its end, so that a warp writes whole lines. A kernel may ignore this.
    """

    family = "ger"
    flat: bool
    unaligned: bool = False
    rotated: bool = False

    @property
    def counts(self) -> tuple[int, int]:
        """How many bounds and how many divisors its `LaunchArgs` have."""
        return (1, self.rank) if self.flat else (2, self.rank + 2)

    def __str__(self) -> str:
        transposed = sum(tensor.shared_pitch > 0 for tensor in self.tensors)
        notes = ", unaligned" * self.unaligned + f", {transposed} transposed" * (transposed > 0)
        return f"ger, {'flat' if self.flat else 'tiled'}, on {self.tensors[0].dtype}{notes}, {self.tile}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Deferral:
    """What a deferred matrix adds to a scan. A step on one is a scan of one token.

    The kernel loads the state, evaluates `program.loop` on it for each pending update in turn, and then runs the
    tokens. A token's update is `program.append`. The buffer's arrays have a slot's number on the axis of the entries,
    and an update's on that of the tokens. Each of their vectors is contiguous.

    A count is `pending + DRAFT * drafts`, and each row and column of a state has a copy. A block reads that of one of
    its own rows, and in the end writes those of all its rows. The block with the first row also writes what belongs to
    no row: the columns' counts, `y`, and a decay that is the same in each row.

    Attributes:
        kind: What the call writes. With `tokens` for those of an entry:
            "append": if `pending + tokens < capacity`, the tokens' updates go after the pending ones, and the counts
            become that sum. Otherwise it does as "write" does.
            "write": states are stored as in a plain scan, and the counts of each slot that is stored to become 0.
            "draft": if `pending > 0` and `pending + tokens > capacity`, the state is stored before the first token, and
            `pending` becomes 0. The first `capacity` tokens' updates become the drafts, and the outputs of any others
            are NaN.
            "fold": if `pending > 0`, the state is stored before the first token, and the counts go down by `pending`.
            "peek": only the outputs.
        capacity: How many updates, and how many drafts, a state can have.
        at: The positions of the buffer's arrays.
        is_step: Whether each entry has exactly one token.
    """

    kind: Kind
    capacity: int
    at: BufferPositions
    is_step: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokens:
    """What a scan adds to a kernel. Each field is the position of an operand, or None if the call has none.

    The last axis is that of the tokens, and the one before it that of the entries. The matrices have no stride on
    either: an entry's slot, times the stride of the pool, moves them.

    Attributes:
        state: Where the program reads the carried state. If the kernel is `looped`, that is scratch memory and also
            its `out`. Otherwise it is past the last operand, and the kernel keeps the state in registers.
        target: The matrix that a state is stored to.
        index: Each entry's slot. Without it, that is the entry's own number.
        store: The slot to write after each token. Without it, the entry's own is written after its last token.
        offsets: The bounds of packed entries. Blocks then number the entries from -1 to their count. Those two extra
            ones are padding, and own the tokens before and after all others.
        accepted, index_width: A count for each entry, and a number. `index` is then a table of that width along the
            axis of the tokens, and an entry's slot is at `max(count, 1) - 1`. If that is past the width, it has none.
        store_width: A number. `store` is then a table of that width along the axis of the tokens, which are counted
            from the entry's own first. Those past the width have no slot.
        stores_last: Not a position, but whether `store` has one slot for each entry, which is for its last token.
        deferral: This is no position. It is there if the matrix is deferred.
    """

    state: int
    target: int | None
    index: int | None
    store: int | None
    offsets: int | None
    accepted: int | None = None
    index_width: int | None = None
    store_width: int | None = None
    stores_last: bool = False
    deferral: Deferral | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class RecurrentSpec(KernelSpec):
    """A kernel that sums along the caller's rows: a step, a scan token by token, or an update with `reduce`.

    A block owns whole rows of the caller's, or one *split* of a few long ones. The bounds are `(columns, rows,
    iterations of a block's loop, slots in the pool, stride of the pool)`, and in a scan also `(tokens, entries)`.
    The divisors turn a group's number, which is `block * groups_per_block + group`, into `(tile on the axis that is not
    summed, split, *batch)`. The last block may have groups past the end. A row output takes the split as its coordinate
    on the summed axis. A scan has one split, and the coordinate that the divisors give for its token is 0.

    Attributes:
        reduced_axis: The axis that is summed: 0 for a row-major matrix, and 1 for a column-major one.
        groups_per_block: For small matrices, how many tiles a block takes side by side, each with a group of threads of
            its own. That folds the batch into the block's rows. A group may be less than a warp.
        looped: Whether the summed axis is longer than a tile, so that a block loops along it.
        even: Whether no tile hangs over an edge, so that only the padding of an index needs a mask.
        static_n: Whether the tile is cut to the length of the summed axis, so that only the last of a thread's elements
            along it needs a mask. Only a config with `static_n` gives tiles that are not powers of two.
        prefetch_distance: If not 0, a block may ask L2 for the tile of the matrix that lies so far on. That counts the
            block's own iterations if it is looped, and otherwise blocks.
        row_outputs: The positions of the operands that take the results of `program.finish`.
        index: In a step, the position of the index, if there is one. It picks along the last axis, for both matrices.
            The row outputs of an entry that is outside the pool are zeros.
        store: In a step, the position of a second index, if there is one. It then picks for `out`, which is not written
            if either is outside the pool.
        tokens: In a scan, how the state is carried.
    """

    family = "recurrent"
    reduced_axis: int
    groups_per_block: int = 1
    looped: bool = False
    even: bool = False
    static_n: bool = False
    prefetch_distance: int = 0
    row_outputs: tuple[int, ...] = ()
    index: int | None = None
    store: int | None = None
    tokens: Tokens | None = None

    @property
    def threads(self) -> int:
        """How many threads a block has."""
        return self.tile.threads * self.groups_per_block

    @property
    def counts(self) -> tuple[int, int]:
        """How many bounds and how many divisors its `LaunchArgs` have."""
        return 7 if self.tokens else 5, self.rank

    @property
    def reduce_scatter_width(self) -> int:
        """Among how many neighbouring threads a sum should scatter their rows, or 1 to give each thread every total.

        In a reduce-scatter, two threads that add their totals each keep every second row. That takes fewer shuffles and
        leaves each thread few rows to finish, which counts in a scan. The sums have the same order either way.
        """
        is_scan_along_memory = self.tokens is not None and self.reduced_axis == 0 and not self.looped
        has_many = self.tile.threads_n >= 8 and self.tile.rows_per_thread >= 4
        return min(self.tile.threads_n, 32) if is_scan_along_memory and has_many else 1

    def __str__(self) -> str:
        notes = ", looped" * self.looped + f", {self.groups_per_block} groups" * (self.groups_per_block > 1)
        return f"recurrent{', token by token' * bool(self.tokens)}, on {self.tensors[0].dtype}{notes} of {self.tile}"


@dataclass(frozen=True, slots=True)
class FactorSpec:
    """One of the two factors of a product. It has k elements for each of the kernel's columns, or for each row.

    Attributes:
        position: Among the kernel's operands.
        k_major: Whether its elements are nearer each other in memory along k than along its other axis.
        vector: How many elements can be loaded together in that direction: up to 16 bytes of them. They are aligned,
            and all inside the factor or all outside.
        has_unit_stride: Whether its stride in that direction is 1.
        conjugated: Whether to negate its imaginary parts.
    """

    position: int
    k_major: bool
    vector: int
    has_unit_stride: bool
    conjugated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class RankKSpec(KernelSpec):
    """A block multiplies its parts of two factors. `program.main` reads the product as its totals.

    The bounds are `(columns, rows, k, tiles along k, tiles per block, stride along k of factor_n, that of factor_m)`.
    The divisors turn a block's number into `(column tile, first row tile ÷ tiles per block, *batch)`.

    Attributes:
        factor_n, factor_m: The factor of the columns, and that of the rows.
        tile_k: How much of k a block takes at once. Elements past k count as zeros.
        mma_dtype: The real type in which the factors are multiplied. Sums are in the arithmetic type.
        tensor_cores: Whether to use those. float32 must then be split into parts, to keep its accuracy.
        looped: Whether k is more than `tile_k`, so that a block loops along it.
        streamed: Whether a block may have several tiles, one below the other, which share `factor_n`.
        prefetch_distance: If not 0, a block may ask L2 for its own tile of the matrix that lies so many tiles on.
        shared_bytes: The most shared memory that a block can have.
        skipped_by: In the fold of a deferred matrix, the position of a real array with a value for each matrix. Where
            that is 0 the matrix would stay as it is, so a block should return at once.
    """

    family = "rank_k"
    factor_n: FactorSpec
    factor_m: FactorSpec
    tile_k: int
    mma_dtype: str
    tensor_cores: bool
    looped: bool
    streamed: bool
    prefetch_distance: int
    shared_bytes: int
    skipped_by: int | None = None

    def __str__(self) -> str:
        how = "on tensor cores" if self.tensor_cores else "by FMAs"
        return f"rank_k, on {self.tensors[0].dtype}, {self.tile}, {self.tile_k} of k at once {how}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ChunkSpec(KernelSpec):
    """A scan that takes a chunk of tokens at once, on tensor cores. docs/step.md has the method.

    Its bounds and divisors are those of a `RecurrentSpec` with tokens. Of `program` it needs only `finish`. Every
    operand but the matrices has the stride along its own vector on axis 0, whether that runs along a row or a column.

    Attributes:
        reduced_axis, even, row_outputs, tokens: As in `RecurrentSpec`.
        chunk_size: The most tokens at once: 1, 4 or 8.
        looped: Whether an entry may have more tokens than that.
        head_dim: The columns of the caller's matrix that a block holds.
        rows_per_thread: Four threads share so many whole rows, so a warp has eight times as many.
        key, probe, query: The positions of the 16-bit arrays of which the call's `y`, probe and query are multiples, or
            None if it has no such part.
        normed: For each norm, the position of the array whose squares it sums. It is `key`, `probe` or `query`.
        decays_by_column: Whether it is a step on a deferred matrix whose buffer has a decay for each column.
        decay, alpha: The formulas for those of a token.
        scales: The formula for what each of the arrays `key`, `probe` and `query` is multiplied by. It may read norms.
        values: The formula for `x`.
    """

    family = "chunk"
    reduced_axis: int
    even: bool
    row_outputs: tuple[int, ...]
    tokens: Tokens
    chunk_size: int
    looped: bool
    head_dim: int
    rows_per_thread: int
    key: int
    probe: int | None
    query: int | None
    normed: tuple[int, ...]
    decays_by_column: bool
    decay: Formula
    alpha: Formula
    scales: Formula
    values: Formula

    @property
    def rows(self) -> int:
        """The rows of the caller's matrix that a block holds."""
        return self.threads // 4 * self.rows_per_thread

    def __str__(self) -> str:
        shape = f"{self.threads} threads, {self.rows} rows, {self.chunk_size} tokens on tensor cores"
        return f"chunk, on {self.tensors[0].dtype}, {shape}"


@dataclass(frozen=True, slots=True, kw_only=True)
class BufferSpec(KernelSpec):
    """A kernel on the buffer of a deferred matrix. `APPEND_AT`, `READ_AT` and `ACCEPT_AT` name its operands.

    Axis 0 is that of the *lanes*, and axis 1 that of the pending updates. A thread takes one lane: that element of
    every vector. The bounds are `(m, n, capacity)`, and the divisors turn a block's number into `(tile of lanes,
    *batch)`. Each lane has its own count of updates, so that no thread waits for another. It is `pending + DRAFT *
    drafts`.

    A "read" evaluates `program.main`, then `loop` for each update in turn, and stores `finish`. Each formula's results
    are the totals of the next.

    An "append" stores `main` to `xs`, `ys` and `decays`, after the updates that are there. Its buffer is *due* if that
    fills it. A "settle" stores no update, and its buffer is due if `pending` and the result of `main` are not 0. For a
    buffer that is due, both evaluate `loop` for each earlier update, from the last to the first, and store its first
    results back to `xs` and `ys`. Its last results are a weight, which are the totals of the next. That starts as the
    new decay, or as 1, and ends as `scale`. Then the vectors not in use become zeros, `due` 1 and `pending` 0. Any
    other buffer gets a `due` of 0 and a `scale` of 1. An append drops the drafts, and a settle keeps them.

    An "accept" cuts its entry's number to between 0 and `drafts`, copies so many drafts to the end of the pending
    updates, and drops the others.

    Attributes:
        kind: "append", "settle", "read" or "accept".
        of_rows, of_columns: The positions of the operands that have m lanes, and of those that have n. The others have
            none: every thread reads them, and the first lane writes them.
        index: In an accept, the position of the index, if there is one. It gives the coordinate on the first batch axis
            for the buffer's arrays, which have a fourth bound of slots. An entry outside them does nothing.
    """

    family = "buffer"
    kind: str
    of_rows: tuple[int, ...]
    of_columns: tuple[int, ...]
    index: int | None = None

    @property
    def counts(self) -> tuple[int, int]:
        """How many bounds and how many divisors its `LaunchArgs` have."""
        return 3 + (self.index is not None), self.rank - 1

    def __str__(self) -> str:
        return f"buffer, {self.kind}, on {self.tensors[0].dtype}, {self.threads} threads"
