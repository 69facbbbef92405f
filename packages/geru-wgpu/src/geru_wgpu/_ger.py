"""The `ger` family: the dispatches of the kernels in `wgsl/ger.wgsl`."""

import math
from dataclasses import replace

from geru.toolkit import GerSpec, LaunchArgs, Tile
from geru_wgpu._device import Gpu
from geru_wgpu._formula import Pass
from geru_wgpu._grids import Grid, ceil_div, size_fields
from geru_wgpu._kernel import WgpuKernel
from geru_wgpu._pieces import Box, Space
from geru_wgpu._source import Interface, accesses_of, source

#: The heads and tails of an unaligned matrix have a kernel of their own, in which a thread takes one element.
_HEAD_AND_TAIL = Tile(threads_n=64, threads_m=1, rows_per_thread=1, vector=1, vectorized=True)


class GerKernel(WgpuKernel[GerSpec]):
    def __init__(self, gpu: Gpu, spec: GerSpec) -> None:
        assert spec.out is not None
        axes = {k: tensor.axes for k, tensor in enumerate(spec.tensors) if k in (*spec.inputs, spec.out)}
        super().__init__(gpu, spec, axes, written=(spec.out,))

    def _space(self, args: LaunchArgs) -> Space:
        spec, grid = self._spec, [size for size, _, _ in args.divisors]
        sizes = grid if spec.flat else [*args.bounds, *grid[4:]]
        return Space(
            sizes=sizes,
            grains=[spec.tile.vector, *[1] * (len(sizes) - 1)],
            tensors=spec.tensors,
            strides={k: {d: args.strides[k][d] for d in axes} for k, axes in self._axes.items()},
            written=self._written,
            stays_contiguous=spec.flat and spec.unaligned,
        )

    def _grids(self, args: LaunchArgs, box: Box) -> list[Grid]:
        body, head_and_tail = self._flat_grids(box) if self._spec.flat else self._tiled_grids(args, box)
        return [body] * (body.blocks > 0) + [head_and_tail] * self._spec.unaligned

    def _flat_grids(self, box: Box) -> tuple[Grid, Grid]:
        tile, sizes = self._spec.tile, list(map(len, box))
        count = math.prod(sizes)
        blocks = ceil_div(count // tile.vector, tile.threads_n * tile.rows_per_thread)
        return Grid("flat", blocks, sizes, {"count": count}), Grid("head_and_tail", 1, sizes, {"count": count})

    def _tiled_grids(self, args: LaunchArgs, box: Box) -> tuple[Grid, Grid]:
        tile, (columns, rows, *batch), fields = self._spec.tile, map(len, box), size_fields(box)
        tiles = ceil_div(columns // tile.vector * tile.vector if tile.vectorized else columns, tile.n)
        in_panel, period = min(max(tiles, 1), args.divisors[0][0]), args.divisors[1][0]
        grid = [in_panel, period, ceil_div(rows, period * tile.m), ceil_div(tiles, in_panel), *batch]
        ends = [2 * tile.vector, rows, *batch]  # a row's head and its tail are each shorter than a vector
        count = math.prod(ends)
        return (
            Grid("tiled", math.prod(grid), grid, fields),
            Grid("head_and_tail", ceil_div(count, _HEAD_AND_TAIL.threads), ends, fields | {"count": count}),
        )

    def _source(self, grid: Grid, interface: Interface) -> str:
        spec, quirks = self._spec, self._gpu.quirks
        if grid.kernel == "head_and_tail":
            spec = replace(spec, tile=_HEAD_AND_TAIL, tensors=tuple(replace(t, alignment=0) for t in spec.tensors))
        arrays = accesses_of(spec, self._axes, self._written, interface.sharing)
        return source(
            spec,
            interface,
            arrays,
            [Pass("main", spec.program.main, spec, arrays, quirks)],
            quirks,
            axes=spec.rank,
            kernel=grid.kernel,
            body_vector=self._spec.tile.vector,
        )
