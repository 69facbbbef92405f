"""The "lines" walk. A block owns some lines of the matrix, and makes its passes along them once."""

from typing import Any

from cutlass import Int32, Int64, cute

from geru_cute._passes import Band
from geru_cute._primitives import TABLE
from geru_cute._walk import Walk, unravel


def pick(band: Band) -> None:
    """Move to the slots of the pool that are read and written, if there is an index."""
    v, matrices = band.v, band.matrices
    if v.index is not None:
        state, band.is_used = band.at_slot(Int64(matrices[v.index][0, 0]))
        if v.out is not None and v.store is not None:
            matrices[v.out], band.is_stored = band.at_slot(Int64(matrices[v.store][0, 0]))
        elif v.out is not None:
            matrices[v.out] = state
        matrices[0] = state
        # The lines of a padding entry are empty: it touches no state, and its sums are zero.
        band.size[v.reduced] = TABLE["where"](band.is_used, band.size[v.reduced], Int64(0))


class Lines(Walk):
    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        self.run(arguments, bounds, divisors, strides)

    def band(self, block: Int32, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> Band:
        """A block may have a stack of groups of threads, each with a band of its own. Spare groups get empty ones."""
        v = self.variant
        if v.stack == 1:
            coordinates = unravel(block, divisors)
        else:
            group = cute.arch.thread_idx()[0] >> (v.across * v.down).bit_length() - 1
            *finer, last = unravel(block * v.stack + group, divisors)
            exists = last < divisors[-1][0]
            last, *sizes = (TABLE["where"](exists, n, type(n)(0)) for n in (last, *bounds[:2]))
            coordinates, bounds = (*finer, last), (*sizes, *bounds[2:])
        band_number, segment, *batch = map(Int64, coordinates)
        matrices = self.matrices(arguments, list(map(Int64, bounds[:2])), batch, divisors, strides)
        return Band(v, matrices, bounds, band_number, segment)

    def run(self, *given: Any) -> None:
        v, block, board = self.variant, cute.arch.block_idx()[0], Band.new_board(self.variant)
        band = self.band(block, *given)
        self.wait_for_previous_kernel()
        pick(band)
        held = None if v.looped else band.load(0)  # a short line is loaded once, and stays in registers
        if v.ahead:
            exists = cute.arch.grid_dim()[0] - block > v.ahead
            later = self.band(block + Int32(exists) * v.ahead, *given)
            pick(later)
            later.tile(0).prefetch(exists)
        band.all_passes(board, held)
