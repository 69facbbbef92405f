"""What a scan changes in the dispatches of the `recurrent` family. Its loop over tokens is in `wgsl/scan.wgsl`."""

from collections.abc import Iterable
from dataclasses import replace

from geru.toolkit import LaunchArgs, RecurrentSpec, Tile
from geru_wgpu._device import Gpu
from geru_wgpu._pieces import Piece, Space
from geru_wgpu._recurrent import RecurrentKernel

#: So many threads along a row still read a whole cache line with each load.
_LEAST_THREADS_N = 8
#: With more elements of a row than this, the vectors of a token would crowd the state out of a thread's registers.
_MOST_ELEMENTS = 16


class ScanKernel(RecurrentKernel):
    def __init__(self, gpu: Gpu, spec: RecurrentSpec) -> None:
        assert spec.tokens is not None
        assert spec.groups_per_block == 1  # only `static_n` gives a scan more
        self._is_packed = spec.tokens.offsets is not None
        if spec.tile.vectorized and spec.reduced_axis == 0 and not spec.looped:
            spec = replace(spec, tile=_with_longer_fragments(spec.tile))
        super().__init__(gpu, spec)

    def _space(self, args: LaunchArgs) -> Space:
        """A block needs all of its tokens and all of the offsets, so neither axis is ever cut."""
        space, rank, (iterations, _, _, tokens, entries) = super()._space(args), self._spec.rank, args.bounds[2:]
        for_each_token = 1 + self._spec.looped * (iterations + 1) * (self._passes + 2)  # with loading and storing
        self._check_loops(tokens * for_each_token, "it has too many tokens")
        sizes, grains = [*space.sizes], [*space.grains]
        sizes[rank - 2 : rank], grains[rank - 1] = (entries, tokens), tokens
        bounds = [entries + 1] * self._is_packed
        return replace(space, sizes=sizes + bounds, grains=grains + bounds)

    def _batch_grid(self, sizes: list[int]) -> list[int]:
        *batch, entries, _ = sizes
        return [*batch, entries + 2 * self._is_packed, 1]

    def _in_order(self, pieces: Iterable[Piece]) -> Iterable[Piece]:
        """With a store, an entry runs once for each range of the slots that it may write, and starts afresh each time.

        So the piece that may overwrite its first state comes last. The two axes of slots are halved alike, which leaves
        their ranges either equal or apart.
        """
        read, stored = self._spec.rank, self._spec.rank + self._pool_axes - 1
        return sorted(pieces, key=lambda piece: piece.box[read] == piece.box[stored])


def _with_longer_fragments(tile: Tile) -> Tile:
    """The same tile and threads, where each thread has more of fewer rows.

    Instructions limit a scan, and not memory. For each token, each of a thread's rows costs it the shuffles of two
    sums, a load and a store.
    """
    runs = max(1, min(tile.threads_n // _LEAST_THREADS_N, tile.rows_per_thread, _MOST_ELEMENTS // tile.vector, 4))
    rows = tile.rows_per_thread // runs
    return Tile(tile.threads_n // runs, tile.threads_m * runs, rows, tile.vector * runs, vectorized=True, runs=runs)
