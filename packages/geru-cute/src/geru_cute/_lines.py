"""The "lines" walk. A block owns some lines of the matrix, and makes its passes along them once."""

from typing import Any

from cutlass import Int32, Int64, cute

from geru_cute._groups import Group
from geru_cute._passes import Band
from geru_cute._shared import Shared
from geru_cute._walk import Walk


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


class Lines(Walk):
    @cute.kernel
    def kernel(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        self.run(arguments, bounds, divisors, strides)

    def run(self, arguments: Any, bounds: Any, divisors: Any, strides: Any) -> None:
        v, block, shared = self.variant, cute.arch.block_idx()[0], Shared(self.variant)

        def band_of(block: Int32) -> Band:
            group = Group(v, block, divisors)
            matrices = self.matrices(arguments, list(map(Int64, bounds[:2])), group.batch, divisors, strides)
            return Band(v, matrices, bounds, group, shared)

        band = band_of(block)
        self.wait_for_previous_kernel()
        pick(band)
        held = None if v.looped else band.hold()  # a short line is loaded once, and stays in registers
        if v.ahead and not v.looped:
            exists = cute.arch.grid_dim()[0] - block > v.ahead
            later = band_of(block + Int32(exists) * v.ahead)
            pick(later)
            later.tile(0).prefetch_rows(exists)
        band.all_passes(held)
