"""One kernel spec on one device: its pipelines, and its dispatches for given sizes and addresses."""

import operator
import struct
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import geru
from geru.plugin import Launch, uninterrupted
from geru.toolkit import Kernel, KernelSpec, LaunchArgs
from geru_wgpu._device import Gpu
from geru_wgpu._grids import Grid, ceil_div, division_fields
from geru_wgpu._memory import OFFSET_BITS
from geru_wgpu._pieces import Box, Piece, Space
from geru_wgpu._queue import Dispatch, Work
from geru_wgpu._source import Interface, Sharing

#: Kernels count elements with 31 bits.
_MAX_BINDING_BYTES = 1 << 31
#: Enough for a kernel's short loops, whose length does not depend on the sizes.
_OTHER_ITERATIONS = 4096

Spec = TypeVar("Spec", bound=KernelSpec)


class _Pipeline(NamedTuple):
    source: str
    pipeline: Any
    layout: Any


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter` is quicker, but gives a tuple only for several."""
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda values: tuple(values[k] for k in positions)


class WgpuKernel(Kernel, Generic[Spec]):
    """Its WGSL depends on which operands share a binding, so it has a pipeline for each way that they have.

    Each family has a subclass. That passes the axes on which each operand that the kernel touches varies, and the
    positions of the operands that it writes.
    """

    def __init__(self, gpu: Gpu, spec: Spec, axes: Mapping[int, tuple[int, ...]], written: tuple[int, ...]) -> None:
        self._gpu, self._spec, self._written = gpu, spec, written
        self._axes = {k: own for k, own in axes.items() if spec.tensors[k].dtype}
        self._arrays, self._numbers = list(self._axes), [k for k, t in enumerate(spec.tensors) if not t.dtype]
        self._pipelines: dict[tuple[str, Sharing], _Pipeline] = {}
        self._limit = min(gpu.limits["max-storage-buffer-binding-size"], _MAX_BINDING_BYTES)
        self._alignment = max(gpu.limits["min-storage-buffer-offset-alignment"], 16)
        most = min(gpu.limits["max-compute-invocations-per-workgroup"], gpu.limits["max-compute-workgroup-size-x"])
        if spec.threads > most:
            raise geru.Unsupported(f"it needs {spec.threads} threads in a workgroup, and this device allows {most}")

    @abstractmethod
    def _space(self, args: LaunchArgs) -> Space:
        """All that the launch covers."""

    @abstractmethod
    def _grids(self, args: LaunchArgs, box: Box) -> list[Grid]:
        """The dispatches that cover one piece of that."""

    @abstractmethod
    def _source(self, grid: Grid, interface: Interface) -> str:
        """The WGSL of one of those dispatches."""

    def _in_order(self, pieces: Iterable[Piece]) -> Iterable[Piece]:
        """The order in which the pieces must run. In most kernels any will do."""
        return pieces

    def _check_loops(self, iterations: int, what: str) -> None:
        """The count is that of all of a thread's loops together."""
        most = self._gpu.quirks.most_iterations
        if most is not None and iterations > most - _OTHER_ITERATIONS:
            raise geru.Unsupported(f"{what} for this driver, which ends a loop after {most} iterations")

    def bind(self, args: LaunchArgs) -> Launch:
        """In place of a stream, the launch takes a list to add its work to. Given None, it only compiles."""
        heap, space = self._gpu.heap, self._space(args)
        addresses_in, numbers_in = _picker(self._arrays), _picker(self._numbers)
        code = "d" if self._spec.real == "float64" else "f"

        def launch(work: Work | None, *operands: Any) -> None:
            addresses = addresses_in(operands)
            if work is None:
                self._dispatches(space, args, addresses, only_compile=True)
                return
            dispatches = heap.bound.get((space, addresses))
            if dispatches is None:
                heap.remember(space, addresses, dispatches := self._dispatches(space, args, addresses))
            numbers = array(code, numbers_in(operands)).tobytes()
            for dispatch in dispatches:
                work.append((dispatch, numbers))

        return launch

    def source(self) -> str:
        return "\n".join(compiled.source for compiled in list(self._pipelines.values()))

    @uninterrupted
    def _dispatches(
        self, space: Space, args: LaunchArgs, addresses: tuple[int, ...], only_compile: bool = False
    ) -> list[Dispatch]:
        """Ctrl-C waits, or wgpu could be left with a bind group that nothing frees, and that keeps its buffers."""
        dispatches = []
        pieces = space.pieces(dict(zip(self._arrays, addresses, strict=True)), self._limit, self._alignment)
        for piece in self._in_order(pieces):
            sharing = tuple((binding.members, binding.is_writable) for binding in piece.bindings)
            for grid in self._grids(args, piece.box):
                blocks_y = ceil_div(grid.blocks, self._gpu.limits["max-compute-workgroups-per-dimension"])
                workgroups = ceil_div(grid.blocks, blocks_y), blocks_y
                fields = {"zero": 0, "blocks": grid.blocks, "blocks_x": workgroups[0]} | grid.fields
                fields |= division_fields(grid.divisors) | self._operand_fields(space, piece)
                if (grid.kernel, sharing) not in self._pipelines:
                    self._pipelines[grid.kernel, sharing] = self._compile(grid, sharing, list(fields))
                if not only_compile:
                    dispatches.append(self._dispatch(self._pipelines[grid.kernel, sharing], piece, workgroups, fields))
        return dispatches

    def _operand_fields(self, space: Space, piece: Piece) -> dict[str, int]:
        fields = {}
        for binding in piece.bindings:
            for k in binding.members:
                fields[f"start{k}"] = (piece.origins[k] - binding.start) // self._spec.tensors[k].itemsize
                fields |= {f"stride{k}_{d}": stride % (1 << 32) for d, stride in space.strides[k].items()}
        return fields

    def _compile(self, grid: Grid, sharing: Sharing, fields: list[str]) -> _Pipeline:
        gpu, device = self._gpu, self._gpu.device
        if len(sharing) > (most := gpu.limits["max-storage-buffers-per-shader-stage"]):
            raise geru.Unsupported(f"it needs {len(sharing)} bindings for its arrays, and this device allows {most}")
        code = self._source(grid, Interface(sharing, self._numbers, fields, len(grid.divisors)))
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

    def _dispatch(
        self, compiled: _Pipeline, piece: Piece, workgroups: tuple[int, int], fields: dict[str, int]
    ) -> Dispatch:
        gpu, sizes = self._gpu, struct.pack(f"{len(fields)}I", *fields.values())
        used = len(self._numbers) * (8 if self._spec.real == "float64" else 4) + len(sizes)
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
        return Dispatch(compiled.pipeline, bind_group, workgroups, sizes + bytes(padding), buffers)
