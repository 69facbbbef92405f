"""The `recurrent` family: the dispatches of the kernel in `wgsl/recurrent.wgsl`."""

import math

from geru.toolkit import LaunchArgs, RecurrentSpec
from geru_wgpu._device import Gpu
from geru_wgpu._formula import Pass
from geru_wgpu._grids import Grid, ceil_div, size_fields
from geru_wgpu._kernel import WgpuKernel
from geru_wgpu._pieces import Box, Space
from geru_wgpu._source import Interface, accesses_of, source


class RecurrentKernel(WgpuKernel[RecurrentSpec]):
    """After the spec's own axes come one for the slots that are read, and one for those that a store writes.

    A pool that is larger than a binding can then be cut into pieces like any other operand. A step with no index has
    neither axis. A packed scan has one more, for its offsets.
    """

    def __init__(self, gpu: Gpu, spec: RecurrentSpec) -> None:
        tokens, slots = spec.tokens, spec.tokens or spec
        target, offsets = (tokens.target, tokens.offsets) if tokens else (spec.out, None)
        #: The positions of the arrays of integers.
        self._integers = [k for k in (slots.index, slots.store, offsets) if k is not None]
        self._pool_axes = (tokens is not None or slots.index is not None) + (slots.store is not None)
        #: A tile's extent on axes 0 and 1.
        self._extents = spec.tile.n, spec.tile.m

        written = tuple(k for k in dict.fromkeys((spec.out, target, *spec.row_outputs)) if k is not None)
        touched = {*spec.inputs, *written, *self._integers, *[0] * (tokens is not None)}
        axes = {k: tensor.axes for k, tensor in enumerate(spec.tensors) if k in touched}
        if self._pool_axes:
            axes[0] += (spec.rank,)
            if target is not None:
                axes[target] += (spec.rank + self._pool_axes - 1,)
        if offsets is not None:
            axes[offsets] = (spec.rank + self._pool_axes,)
        self._axis_count = spec.rank + self._pool_axes + (offsets is not None)
        super().__init__(gpu, spec, axes, written)

    def _space(self, args: LaunchArgs) -> Space:
        spec, (columns, rows, iterations, slots, pool_stride) = self._spec, args.bounds[:5]
        self._check_loops(iterations * self._passes, "its rows are too long")
        sizes = [columns, rows, *(size for size, _, _ in args.divisors[2:]), *[slots] * self._pool_axes]
        grains = [spec.tile.vector, *[1] * (len(sizes) - 1)]
        grains[spec.reduced_axis] = iterations * self._extents[spec.reduced_axis]  # a split of a row stays whole
        # The offsets step along their own axis as they would along that of the entries.
        strides = [(*own, *[pool_stride] * self._pool_axes, own[-2]) for own in args.strides]
        return Space(
            sizes=sizes,
            grains=grains,
            tensors=spec.tensors,
            strides={k: {d: strides[k][d] for d in axes} for k, axes in self._axes.items()},
            written=self._written,
            one_per_grain={(k, spec.reduced_axis) for k in spec.row_outputs},
        )

    @property
    def _passes(self) -> int:
        return 1 + bool(self._spec.program.norms.results) + bool(self._spec.program.probe.results)

    def _batch_grid(self, sizes: list[int]) -> list[int]:
        """How many groups there are along each of the spec's batch axes, given their sizes."""
        return sizes

    def _grids(self, args: LaunchArgs, box: Box) -> list[Grid]:
        spec, sizes, (iterations, slots) = self._spec, list(map(len, box)), args.bounds[2:4]
        tiles = list(map(ceil_div, sizes[:2], self._extents))
        splits = max(1, ceil_div(tiles[spec.reduced_axis], iterations))
        grid = [tiles[1 - spec.reduced_axis], splits, *self._batch_grid(sizes[2 : spec.rank])]
        fields = size_fields(box) | {"iterations": iterations, "slots": slots}
        fields |= {f"first{d}": box[d].start for d in range(2, len(box))}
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
            axes=self._axis_count,
            uses_subgroups=row_start < row_end <= quirks.subgroup_threads,
            is_scan=spec.tokens is not None,
            # A step with an index masks that axis for its padding too. In a scan, padding returns early.
            unmasked_axis=spec.reduced_axis if spec.even and spec.index is None else None,
            integers=self._integers,
            row_outputs=[arrays[k] for k in spec.row_outputs],
            most_terms=max(1, *(len(own.reductions) for own in passes)),
            reductions=sorted({(how, own.totals) for own in passes for how in own.reductions}),
            row_start=row_start,
            row_end=row_end,
        )
