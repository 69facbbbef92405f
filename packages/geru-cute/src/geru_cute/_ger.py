"""The `ger` family: `out = beta * A + alpha * x yᵀ`, and then any epilogue.

Its two kernels differ only in which elements they give to a thread. Matrices are `(rows, columns)` in the order of
memory, so core passes a column-major one as its transpose. `mXs` is the list of all the operands, with `A` first.
"""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from geru.toolkit import GerSpec, TensorSpec, Tile
from geru_cute._fragment import BaseFragment, Fragment, Gather, Registers
from geru_cute._kernel import Arguments, BaseKernel, each
from geru_cute._partition import Partition
from geru_cute._primitives import evaluate

VECTOR_BYTES, CACHE_LINE_BYTES = 16, 128


def update(spec: GerSpec, fragment: BaseFragment, inputs: Registers | None = None) -> None:
    """Every load is issued before the first store: bytes in flight are what fill the memory bus."""
    assert spec.out is not None
    inputs = inputs or fragment.load(spec.inputs)
    fragment.store(spec.out, evaluate(spec, spec.program.main, inputs))  # beta * a + alpha * x * y


class TiledKernel(BaseKernel[GerSpec]):
    """A block takes one tile. A thread has the same columns in several rows, and reads its `y` once for them all.

    Unaligned rows have a head, a body of aligned vectors, and a tail. Rows that are `period` apart have heads of the
    same length, so a tile takes its rows from those that have one `phase`. For aligned rows the period is 1.
    """

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        spec, tile, thread = self.spec, self.spec.tile, cute.arch.thread_idx()[0]
        columns, rows = args.bounds
        tiles_per_panel, period = args.sizes[:2]
        tile_in_panel, phase, row_tile, panel, *batch = args.coordinates(cute.arch.block_idx()[0])
        position = row_tile, panel * tiles_per_panel + tile_in_panel

        mXs = args.tensors((rows, columns, *args.sizes[4:]))  # (M, N, *batch)
        mXs = each(mXs, lambda mX: _every(period, phase, mX[(None, None, *batch)]))  # (M / period, N)
        rows = Int32((rows - phase + period - 1) // args.divisors[1])  # from here on, only those of this phase
        head, body = _head_and_body(spec, mXs[0].iterator, columns)

        start = head + self.rotation(mXs[0], head, body, position, thread) if const_expr(spec.rotated) else head
        bodies = each(mXs, lambda mX: cute.domain_offset((0, start), mX))
        self.wait_for_previous_kernel()
        fragment = Fragment(spec, bodies, Partition(tile, thread), position, (rows, body))
        update(spec, fragment, self.load(fragment, bodies, position, (rows, body), thread))

        if const_expr(spec.unaligned):  # noqa: SIM102 (this condition is static, and the next is not)
            if position[1] == 0:  # the first tile also takes the heads and the tails of its rows, an element at a time
                for first in cutlass.range_constexpr(0, tile.m * 2 * tile.vector, tile.threads):
                    row, element = (first + thread) // (2 * tile.vector), (first + thread) % (2 * tile.vector)
                    at = row_tile * tile.m + row, _outside_body(element, head, body)
                    update(spec, _one_element(spec, mXs, at, (row < tile.m) & (at[0] < rows) & (at[1] < columns)))

    def rotation(self, mA: cute.Tensor, head: Int32, body: Int32, position: Any, thread: Int32) -> Int32:
        """How far a thread moves along its row, if the body begins at its first whole cache line and wraps around."""
        tile = self.spec.tile
        thread_n, thread_m = cute.idx2crd(thread, (tile.threads_n, tile.threads_m))
        row, column = position[0] * tile.m + thread_m, position[1] * tile.n + thread_n * tile.vector
        start = cute.domain_offset((row, head), mA).iterator
        # A row past the end may have another alignment. Whole vectors keep its loads of `y` inside the body.
        lead = Int32(cutlass.min(_elements_before(start, CACHE_LINE_BYTES) & -tile.vector, body))
        return Int32(cutlass.select_(column + lead < body, lead, lead - body))

    def load(self, fragment: Fragment, mXs: list[Any], position: Any, size: Any, thread: Int32) -> Registers:
        """Load the inputs. One that is transposed, as `A` is if `out` lies the other way, goes through shared memory.

        It is loaded with a second partition of the tile, in which neighbouring threads hold neighbouring rows. A warp's
        reads are then still contiguous.
        """
        spec, tile = self.spec, self.spec.tile
        transposed = [k for k in spec.inputs if spec.tensors[k].shared_pitch]
        inputs = fragment.load(k for k in spec.inputs if k not in transposed)
        if transposed:
            down = min(tile.m, tile.threads)
            along = tile.threads // down
            by_column = Partition(
                Tile(down, along, tile.n // along, tile.m // down, False), thread, is_column_major=True
            )
            for k, tXrX in Fragment(spec, mXs, by_column, position, size).load(transposed).items():
                layout = cute.make_layout((tile.m, tile.n), stride=(spec.tensors[k].shared_pitch, 1))
                sX = cute.make_tensor(cute.arch.alloc_smem(tXrX.element_type, cute.cosize(layout), 16), layout)
                cute.basic_copy(tXrX, by_column(sX))
                cute.arch.sync_threads()
                inputs[k] = fragment.partition.registers(tXrX.element_type)
                cute.basic_copy(fragment.partition(sX), inputs[k])
        return inputs


class FlatKernel(BaseKernel[GerSpec]):
    """A block takes the next vectors in memory, whatever rows and matrices they fall in."""

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        spec, tile = self.spec, self.spec.tile
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        (count,) = args.bounds
        columns, rows, *batch = args.sizes
        mXs = args.tensors((rows, columns, *batch))  # (M, N, *batch)
        head, body = _head_and_body(spec, mXs[0].iterator, count)

        self.wait_for_previous_kernel()
        update(spec, self.vectors(args, mXs, head, body, block * tile.rows_per_thread * tile.n + thread * tile.vector))
        if const_expr(spec.unaligned):  # noqa: SIM102 (this condition is static, and the next is not)
            if block == 0:  # the first block also takes the head and the tail, an element at a time
                number = _outside_body(thread, head, body)
                column, row, *entry = args.coordinates(number)
                update(spec, _one_element(spec, mXs, (row, column, *entry), number < count))

    def vectors(self, args: Arguments, mXs: list[Any], head: Int32, body: Int32, first: Int32) -> Gather:
        """A thread's vectors. The first begins that far into the body, and each other after one for every thread."""
        spec, tile = self.spec, self.spec.tile
        starts = [first + n * tile.n for n in range(tile.rows_per_thread)]
        vectors = [[args.coordinates(head + start)] for start in starts]
        for vector in vectors:
            for _ in range(tile.vector - 1):  # only an unaligned vector can straddle rows
                column, *others = vector[-1]
                vector.append(_next(vector[-1], args.sizes) if spec.unaligned else [column + 1, *others])

        def place(operand: TensorSpec, element: int, n: int) -> tuple[Any, Boolean]:
            column, row, *batch = vectors[n][element]
            if operand.is_contiguous:  # it can be taken for one long row, which needs no division
                row, column, batch = 0, head + starts[n] + element, [0] * len(batch)
            return (row, column, *batch), starts[n] < body

        return Gather(spec, mXs, (tile.vector, tile.rows_per_thread), place)


def _next(coordinates: list[Int32], sizes: tuple[Int32, ...]) -> list[Int32]:
    """The coordinates of the next element in memory, finest first."""
    following, carry = [], Int32(1)
    for coordinate, size in zip(coordinates[:-1], sizes, strict=False):
        wraps = coordinate + carry == size
        following.append(Int32(cutlass.select_(wraps, Int32(0), coordinate + carry)))
        carry = Int32(wraps)
    return [*following, coordinates[-1] + carry]


def _every(period: Int32, phase: Int32, mX: cute.Tensor) -> cute.Tensor:
    """The rows `phase`, `phase + period` and so on."""
    layout = cute.make_layout(mX.shape, stride=(mX.stride[0] * period, mX.stride[1]))
    return cute.make_tensor(cute.domain_offset((phase, 0), mX).iterator, layout)


def _elements_before(pointer: cute.Pointer, boundary: int) -> Int32:
    """How many elements lie from the pointer to the next multiple of `boundary` bytes."""
    return Int32(-pointer.toint() & (boundary - 1)) // (pointer.dtype.width // 8)


def _head_and_body(spec: GerSpec, first: cute.Pointer, length: Int32) -> tuple[Int32, Int32]:
    """Of `length` contiguous elements, how many precede the first 16-byte boundary, and how many then fill vectors."""
    head = Int32(cutlass.min(_elements_before(first, VECTOR_BYTES), length)) if spec.unaligned else Int32(0)
    whole_vectors = (length - head) & -spec.tile.vector  # this rounds down to a multiple of a power of two
    return head, whole_vectors if spec.tile.vectorized else length


def _outside_body(k: Int32, head: Int32, body: Int32) -> Int32:
    """The position of element `k` of the head and the tail. Together they are shorter than two vectors."""
    return Int32(cutlass.select_(k < head, k, k + body))


def _one_element(spec: GerSpec, mXs: list[Any], at: Any, inside: Boolean) -> Gather:
    return Gather(spec, mXs, (1, 1), lambda *_: (at, inside))
