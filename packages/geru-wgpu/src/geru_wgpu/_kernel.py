"""One variant on one device: its pipelines, and its dispatches for given sizes and addresses."""

import operator
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import geru
from geru.plugin import Launch, uninterrupted
from geru.toolkit import Geometry, Kernel, Variant
from geru_wgpu._device import Gpu
from geru_wgpu._grids import Grid, ceil_div, division_fields, grids_of
from geru_wgpu._memory import OFFSET_BITS
from geru_wgpu._pieces import Piece, Space, axes_of
from geru_wgpu._queue import Dispatch, Work
from geru_wgpu._source import Sharing, source

#: Kernels count elements with 31 bits.
_MAX_BINDING_BYTES = 1 << 31
#: Enough for the loops that are not over chunks: those that combine the totals of a block's threads.
_OTHER_ITERATIONS = 4096


class _Pipeline(NamedTuple):
    source: str
    pipeline: Any
    layout: Any


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter` is quicker, but gives a tuple only for several."""
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda values: tuple(values[k] for k in positions)


class WgpuKernel(Kernel):
    """Its WGSL depends on which operands share a binding, so it has a pipeline for each way that they have."""

    def __init__(self, gpu: Gpu, variant: Variant) -> None:
        self._gpu, self._variant = gpu, variant
        self._arrays, self._numbers = list(axes_of(variant)), [k for k, s in enumerate(variant.slots) if not s.dtype]
        self._pipelines: dict[tuple[bool, Sharing], _Pipeline] = {}
        self._limit = min(gpu.limits["max-storage-buffer-binding-size"], _MAX_BINDING_BYTES)
        self._alignment = max(gpu.limits["min-storage-buffer-offset-alignment"], 16)
        most = min(gpu.limits["max-compute-invocations-per-workgroup"], gpu.limits["max-compute-workgroup-size-x"])
        if variant.threads > most:
            raise geru.Unsupported(f"it needs {variant.threads} threads in a group, and this device allows {most}")

    def bind(self, geometry: Geometry) -> Launch:
        """In place of a stream, the launch takes a list to add its work to. Given None, it only compiles."""
        self._check_loops(geometry)
        heap, space = self._gpu.heap, Space(self._variant, geometry)
        addresses_in, numbers_in = _picker(self._arrays), _picker(self._numbers)
        code = "d" if self._variant.real == "float64" else "f"

        def launch(work: Work | None, *operands: Any) -> None:
            addresses = addresses_in(operands)
            if work is None:
                self._dispatches(space, geometry, addresses, only_compile=True)
                return
            dispatches = heap.bound.get((space, addresses))
            if dispatches is None:
                heap.remember(space, addresses, dispatches := self._dispatches(space, geometry, addresses))
            numbers = array(code, numbers_in(operands)).tobytes()
            for dispatch in dispatches:
                work.append((dispatch, numbers))

        return launch

    def source(self) -> str:
        return "\n".join(compiled.source for compiled in list(self._pipelines.values()))

    def _check_loops(self, geometry: Geometry) -> None:
        program, most = self._variant.program, self._gpu.quirks.most_iterations
        if self._variant.walk == "lines" and most is not None:
            passes = 1 + bool(program.norms.results) + bool(program.probe.results)
            if geometry.bounds[2] * passes > most - _OTHER_ITERATIONS:
                raise geru.Unsupported(
                    f"its rows are too long for this driver, which ends a loop after {most} iterations"
                )

    @uninterrupted
    def _dispatches(
        self, space: Space, geometry: Geometry, addresses: tuple[int, ...], only_compile: bool = False
    ) -> list[Dispatch]:
        """Ctrl-C waits, or wgpu could be left with a bind group that nothing frees, and that keeps its buffers."""
        dispatches = []
        for piece in space.pieces(dict(zip(self._arrays, addresses, strict=True)), self._limit, self._alignment):
            sharing = tuple((binding.members, binding.is_writable) for binding in piece.bindings)
            for grid in grids_of(self._variant, geometry, piece.box):
                down = ceil_div(grid.blocks, self._gpu.limits["max-compute-workgroups-per-dimension"])
                groups = ceil_div(grid.blocks, down), down
                fields = {"zero": 0, "blocks": grid.blocks, "blocks_across": groups[0]} | grid.fields
                fields |= division_fields(grid.divisors) | self._operand_fields(space, piece)
                if (grid.is_rim, sharing) not in self._pipelines:
                    self._pipelines[grid.is_rim, sharing] = self._compile(grid, sharing, list(fields))
                if not only_compile:
                    dispatches.append(self._dispatch(self._pipelines[grid.is_rim, sharing], piece, groups, fields))
        return dispatches

    def _operand_fields(self, space: Space, piece: Piece) -> dict[str, int]:
        fields = {}
        for binding in piece.bindings:
            for k in binding.members:
                fields[f"start{k}"] = (piece.origins[k] - binding.start) // self._variant.slots[k].itemsize
                fields |= {f"stride{k}_{d}": stride % (1 << 32) for d, stride in space.strides[k].items()}
        return fields

    def _compile(self, grid: Grid, sharing: Sharing, fields: list[str]) -> _Pipeline:
        gpu, device = self._gpu, self._gpu.device
        if len(sharing) > (most := gpu.limits["max-storage-buffers-per-shader-stage"]):
            raise geru.Unsupported(f"it needs {len(sharing)} bindings for its arrays, and this device allows {most}")
        code = source(self._variant, grid, sharing, self._numbers, fields, gpu.quirks)
        if code not in gpu.pipelines:
            buffers: list[dict[str, Any]] = [{"type": "uniform", "has_dynamic_offset": True}]
            buffers += [{"type": "storage" if is_writable else "read-only-storage"} for _, is_writable in sharing]
            entries = [{"binding": k, "visibility": "COMPUTE", "buffer": buffer} for k, buffer in enumerate(buffers)]
            layout = device.create_bind_group_layout(entries=entries)
            pipeline = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": device.create_shader_module(code=code), "entry_point": "main"},
            )
            gpu.pipelines[code] = _Pipeline(code, pipeline, layout)
        return gpu.pipelines[code]

    def _dispatch(self, compiled: _Pipeline, piece: Piece, groups: tuple[int, int], fields: dict[str, int]) -> Dispatch:
        gpu, sizes = self._gpu, struct.pack(f"{len(fields)}I", *fields.values())
        used = len(self._numbers) * (8 if self._variant.real == "float64" else 4) + len(sizes)
        padding = -used % max(gpu.limits["min-uniform-buffer-offset-alignment"], 256)
        resources = [{"buffer": gpu.queue.parameters, "offset": 0, "size": used + padding}]
        for binding in piece.bindings:
            number, offset = divmod(binding.start, 1 << OFFSET_BITS)
            buffer = gpu.heap.buffers[number]
            size = min(binding.end - binding.start, buffer.size // 4 * 4 - offset)
            resources.append({"buffer": buffer, "offset": offset, "size": size})
        entries = [{"binding": k, "resource": resource} for k, resource in enumerate(resources)]
        bind_group = gpu.device.create_bind_group(layout=compiled.layout, entries=entries)
        buffers = tuple(binding.start >> OFFSET_BITS for binding in piece.bindings)
        return Dispatch(compiled.pipeline, bind_group, groups, sizes + bytes(padding), buffers)
