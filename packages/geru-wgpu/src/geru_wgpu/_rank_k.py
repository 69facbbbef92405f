"""The `rank_k` family: the dispatches of the kernel in `wgsl/rank_k.wgsl`."""

import math
from dataclasses import replace

from geru.toolkit import LaunchArgs, RankKSpec
from geru_wgpu._device import Gpu
from geru_wgpu._formula import Pass
from geru_wgpu._grids import Grid, ceil_div, size_fields
from geru_wgpu._kernel import WgpuKernel
from geru_wgpu._pieces import Box, Space
from geru_wgpu._source import Interface, accesses_of, source

#: WGSL's longest vector.
_MOST_IN_A_CELL = 4


class RankKKernel(WgpuKernel[RankKSpec]):
    """After the spec's own axes comes that of k, on which only the factors vary. It is never cut."""

    def __init__(self, gpu: Gpu, spec: RankKSpec) -> None:
        assert spec.out is not None
        tile, factor, tensors, written = spec.tile, spec.factor_n, list(spec.tensors), (spec.out,)
        self._factors = factor.position, spec.factor_m.position
        #: For each factor, how many of a thread's values share a cell of workgroup memory.
        self._widths = [min(count, _MOST_IN_A_CELL) for count in (tile.vector, tile.rows_per_thread)]
        if tile.vectorized and not factor.k_major:  # the values of a cell are then neighbours in memory
            own = tensors[factor.position]
            tensors[factor.position] = replace(own, alignment=min(factor.vector, self._widths[0]) * own.itemsize)
        axes = {k: tensors[k].axes for k in (*spec.inputs, *written)}
        axes |= {k: (*tensors[k].axes, spec.rank) for k in self._factors}
        super().__init__(gpu, replace(spec, tensors=tuple(tensors)), axes, written)

    def _space(self, args: LaunchArgs) -> Space:
        spec, (columns, rows, depth, iterations, tiles, *along_k) = self._spec, args.bounds
        self._check_loops(iterations * tiles, "its k is too large")
        batch, strides = [size for size, _, _ in args.divisors[2:]], list(args.strides)
        for k, stride in zip(self._factors, along_k, strict=True):
            strides[k] += (stride,)
        return Space(
            sizes=[columns, rows, *batch, depth],
            grains=[spec.tile.vector, 1, *[1] * len(batch), depth],
            tensors=spec.tensors,
            strides={k: {d: strides[k][d] for d in axes} for k, axes in self._axes.items()},
            written=self._written,
        )

    def _grids(self, args: LaunchArgs, box: Box) -> list[Grid]:
        tile, tiles, (columns, rows, *batch, _) = self._spec.tile, args.bounds[4], map(len, box)
        grid = [ceil_div(columns, tile.n), ceil_div(rows, tiles * tile.m), *batch]
        return [Grid("rank_k", math.prod(grid), grid, size_fields(box) | {"tiles": tiles})]

    def _source(self, grid: Grid, interface: Interface) -> str:
        spec, quirks = self._spec, self._gpu.quirks
        arrays = accesses_of(spec, self._axes, self._written, interface.sharing)
        passes = [Pass("main", spec.program.main, spec, arrays, quirks)]
        return source(spec, interface, arrays, passes, quirks, axes=spec.rank + 1, widths=self._widths)
