"""Which elements of a tile are a thread's."""

from typing import Any

from cutlass import Int32, cute

from geru.toolkit import Tile


def _transposed(tensor: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, mode=[1, 0]))


class Partition:
    """Neighbouring threads take neighbours in memory: whole vectors if the tile is vectorized, and else elements."""

    def __init__(self, tile: Tile, thread: Int32, is_column_major: bool = False) -> None:
        """`tile` is in the order of memory, so for a column-major matrix its rows are the matrix's columns."""
        self.is_column_major, self.run = is_column_major, tile.run
        #: The rows and the columns of the tile, and of the thread's part of it.
        self.tiler = self._as_matrix(tile.m, tile.n)
        self.shape = self._as_matrix(tile.rows_per_thread, tile.vector)
        threads = cute.make_ordered_layout(self._as_matrix(tile.threads_m, tile.threads_n), self._as_matrix(1, 0))
        values = cute.make_layout(self._as_matrix(1, tile.run))
        # This atom only serves to partition. Each operand is copied by one of its own type and width.
        atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), Int32)
        self._thr_copy = cute.make_tiled_copy_tv(atom, threads, values).get_slice(thread)

    def _as_matrix(self, coarse: int, fine: int) -> tuple[int, int]:
        """A pair for the axes in the order of memory, as one for the rows and the columns."""
        return (fine, coarse) if self.is_column_major else (coarse, fine)

    def __call__(self, gX: cute.Tensor) -> cute.Tensor:
        """The thread's `(rows, columns)` of a tile."""
        tXgX = self._thr_copy.partition_S(gX)[(0, None), None, None]  # (neighbours, repeats down, repeats along)
        if self.is_column_major:
            return cute.group_modes(tXgX, 0, 2)
        return cute.group_modes(cute.make_tensor(tXgX.iterator, cute.select(tXgX.layout, mode=[1, 0, 2])), 1, 3)

    def by_vector(self, tensor: cute.Tensor) -> cute.Tensor:
        """Turns `(rows, columns)` into `(vector, count)`, whose first mode runs along memory; and back."""
        return tensor if self.is_column_major else _transposed(tensor)

    def registers(self, dtype: Any) -> cute.Tensor:
        """New registers for the thread's `(rows, columns)`, in the order of memory."""
        return cute.make_rmem_tensor(cute.make_ordered_layout(self.shape, self._as_matrix(1, 0)), dtype)
