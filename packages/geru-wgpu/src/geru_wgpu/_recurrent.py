"""The `recurrent` family: the dispatches of the kernel in `wgsl/recurrent.wgsl`."""

import math

import geru
from geru.toolkit import LaunchArgs, RecurrentSpec
from geru_wgpu._device import Gpu
from geru_wgpu._formula import Pass
from geru_wgpu._grids import Grid, ceil_div, size_fields
from geru_wgpu._kernel import WgpuKernel
from geru_wgpu._pieces import Box, Space
from geru_wgpu._source import Interface, accesses_of, source

#: Enough for the loops that do not run along a row: those that combine the totals of a block's threads.
_OTHER_ITERATIONS = 4096


class RecurrentKernel(WgpuKernel[RecurrentSpec]):
    """After the spec's own axes come one for the slots that an index reads, and one for those that a store writes.

    A pool that is larger than a binding can then be cut into pieces like any other operand.
    """

    def __init__(self, gpu: Gpu, spec: RecurrentSpec) -> None:
        written = spec.row_outputs if spec.out is None else (spec.out, *spec.row_outputs)
        touched = {*spec.inputs, *written, spec.index, spec.store}
        axes = {k: tensor.axes for k, tensor in enumerate(spec.tensors) if k in touched}
        if spec.index is not None:
            axes[0] += (spec.rank,)
            if spec.out is not None:
                axes[spec.out] += (spec.rank + (spec.store is not None),)
        super().__init__(gpu, spec, axes, written)
        self._pool_axes = (spec.index is not None) + (spec.store is not None)
        #: A tile's extent on axes 0 and 1.
        self._extents = spec.tile.n, spec.tile.m

    def _space(self, args: LaunchArgs) -> Space:
        spec, (columns, rows, iterations, slots, pool_stride) = self._spec, args.bounds
        self._check_loops(iterations)
        sizes = [columns, rows, *(size for size, _, _ in args.divisors[2:]), *[slots] * self._pool_axes]
        grains = [spec.tile.vector, *[1] * (len(sizes) - 1)]
        grains[spec.reduced_axis] = iterations * self._extents[spec.reduced_axis]  # a split of a row stays whole
        strides = [own + (pool_stride,) * self._pool_axes for own in args.strides]
        return Space(
            sizes=sizes,
            grains=grains,
            tensors=spec.tensors,
            strides={k: {d: strides[k][d] for d in axes} for k, axes in self._axes.items()},
            written=self._written,
            one_per_grain={(k, spec.reduced_axis) for k in spec.row_outputs},
        )

    def _check_loops(self, iterations: int) -> None:
        program, most = self._spec.program, self._gpu.quirks.most_iterations
        passes = 1 + bool(program.norms.results) + bool(program.probe.results)
        if most is not None and iterations * passes > most - _OTHER_ITERATIONS:
            raise geru.Unsupported(f"its rows are too long for this driver, which ends a loop after {most} iterations")

    def _grids(self, args: LaunchArgs, box: Box) -> list[Grid]:
        spec, sizes, (iterations, slots) = self._spec, list(map(len, box)), args.bounds[2:4]
        tiles = list(map(ceil_div, sizes[:2], self._extents))
        splits = max(1, ceil_div(tiles[spec.reduced_axis], iterations))
        grid = [tiles[1 - spec.reduced_axis], splits, *sizes[2 : spec.rank]]
        fields = size_fields(box) | {"iterations": iterations, "slots": slots}
        fields |= {f"first_slot{d}": box[d].start for d in range(spec.rank, len(box))}
        if spec.groups_per_block > 1:
            fields["groups"] = math.prod(grid)
        return [Grid("recurrent", ceil_div(math.prod(grid), spec.groups_per_block), grid, fields)]

    def _source(self, grid: Grid, interface: Interface) -> str:
        spec, tile, program, quirks = self._spec, self._spec.tile, self._spec.program, self._gpu.quirks
        arrays = accesses_of(spec, self._axes, self._written, interface.sharing)
        formulas = [
            ("norms", program.norms, program.norm_reductions),
            ("probe", program.probe, program.probe_reductions),
            ("main", program.main, program.reductions),
            ("finish", program.finish, ()),
        ]
        passes = [Pass(name, f, spec, arrays, quirks, how, spec.reduced_axis) for name, f, how in formulas]
        row_start, row_end = (tile.threads_n, tile.threads) if spec.reduced_axis else (1, tile.threads_n)
        return source(
            spec,
            interface,
            arrays,
            passes,
            quirks,
            axes=spec.rank + self._pool_axes,
            uses_subgroups=row_start < row_end <= quirks.subgroup_threads,
            row_outputs=[arrays[k] for k in spec.row_outputs],
            most_terms=max(1, *(len(own.reductions) for own in passes)),
            reductions=sorted({(how, own.totals) for own in passes for how in own.reductions}),
            row_start=row_start,
            row_end=row_end,
        )
