"""Copying between any two layouts: the "flat" walk, with a program that does no arithmetic."""

import functools

from geru.toolkit import Formula, Geometry, Program, Slot, Variant
from geru_wgpu._device import Gpu
from geru_wgpu._kernel import WgpuKernel
from geru_wgpu._queue import Work

#: An address, and strides in bytes.
View = tuple[int, tuple[int, ...]]


@functools.cache
def _kernel(gpu: Gpu, unit: int, rank: int) -> WgpuKernel:
    slot = Slot({1: "int8", 2: "bfloat16", 4: "float32"}[unit], tuple(range(rank)), by_lane=True, by_turn=True)
    nothing = Formula((), ())
    program = Program(nothing, Formula((("input", 0, 0),), (0,)), (), nothing)
    shape = {"rank": rank, "across": 128, "unroll": 4, "vector": 1}
    variant = Variant(walk="flat", packed=True, real="float32", program=program, slots=(slot, slot), out=1, **shape)  # type: ignore[arg-type]
    return WgpuKernel(gpu, variant)


def copy(gpu: Gpu, shape: tuple[int, ...], itemsize: int, source: View, target: View) -> None:
    """The two share no element. A wide element is copied as words, along an axis of its own."""
    if 0 in shape:
        return
    unit = min(itemsize, 4)
    axes = [(itemsize // unit, unit, unit), *zip(shape, source[1], target[1], strict=True)]
    axes = sorted([axis for axis in axes if axis[0] > 1] or axes[:1], key=lambda axis: abs(axis[2]))
    sizes, *steps = zip(*axes, strict=True)
    strides = tuple(tuple(step // unit for step in own) for own in steps)
    geometry = Geometry(0, (), tuple((size, 0, 0) for size in sizes), strides)  # the kernel needs only these
    work: Work = []
    _kernel(gpu, unit, len(axes)).bind(geometry)(work, source[0], target[0])
    gpu.queue.add(work)
