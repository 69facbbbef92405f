"""What every kernel begins with: arguments become tensors, and a number becomes coordinates."""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

import geru
from geru.toolkit import Slot, Variant, overlaps_launches

WARP = 32


def unravel(number: Int32, divisors: Any) -> tuple[Int32, ...]:
    """Like `cute.idx2crd`, but each division is a multiply and a shift. A real one takes some twenty instructions."""
    coordinates = []
    for size, multiplier, shift in divisors[:-1]:
        quotient = Int32((Int64(number) * Int64(multiplier)) >> Int64(shift))
        coordinates.append(number - quotient * size)
        number = quotient
    return (*coordinates, number)


def elements_before(pointer: cute.Pointer, boundary: int, operand: Slot) -> Int32:
    """How many elements lie from the pointer to the next multiple of `boundary` bytes."""
    return Int32(-pointer.toint() & (boundary - 1)) >> (operand.itemsize.bit_length() - 1)


def rim(k: Int32, head: Int32, body: Int32) -> Int32:
    """The position of element `k` of the rim, which is all before and after an aligned body: under two vectors."""
    return Int32(cutlass.select_(k < head, k, k + body))


def unknown_strides(v: Variant) -> list[tuple[int, int]]:
    """The `(operand, axis)` of each stride that is not known to be 0 or 1. Every argument adds to a launch's cost."""
    known = [(k, 0) for k, operand in enumerate(v.slots) if operand.alignment or operand.has_unit_stride]
    return [(k, axis) for k, operand in enumerate(v.slots) for axis in operand.axes if (k, axis) not in known]


def _has_card() -> bool:
    """`geru.backends` would say too, but it waits for every other backend to look for its devices."""
    try:
        with geru.use("cute"):
            return True
    except geru.BackendUnavailable:
        return False


def occupancy_hint(v: Variant) -> int:
    """Blocks on an SM, and at least 1. With no hint, ptxas saves registers by delaying loads, which is slower."""
    # DSL 4.3.5 asks the driver about a larger hint, so a compilation with no GPU goes without.
    return v.resident_blocks if v.resident_blocks and _has_card() else 1


@cute.jit
def when(condition: Boolean, body: cutlass.Constexpr) -> None:
    """A branch in the generated code."""
    if condition:
        body()


@cute.jit
def either(condition: Boolean, body: cutlass.Constexpr, otherwise: cutlass.Constexpr) -> None:
    if condition:
        body()
    else:
        otherwise()


@cute.jit
def repeat(count: Int32, body: cutlass.Constexpr) -> None:
    """A loop in the kernel, not unrolled."""
    for k in cutlass.range(count, unroll=1):
        body(k)


class Walk:
    """A kernel for one variant. `geru.toolkit.Geometry` describes its sizes."""

    kernel: Any

    def __init__(self, variant: Variant, architecture: str) -> None:
        self.variant, self.overlaps = variant, overlaps_launches(architecture)

    def wait_for_previous_kernel(self) -> None:
        """Wait for the previous kernel, before any access to memory, and let the next one start up meanwhile."""
        if self.overlaps:
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()

    def launch(self, arguments: Any, geometry: Any, stream: Any) -> None:
        blocks, bounds, divisors, strides = geometry

        def start() -> None:
            self.kernel(arguments, bounds, divisors, strides).launch(
                grid=[blocks, 1, 1],
                block=[self.variant.threads, 1, 1],
                stream=stream,
                min_blocks_per_mp=occupancy_hint(self.variant),
                use_pdl=self.overlaps,
            )

        when(blocks > 0, start)  # `Kernel.rehearse` passes no blocks, and CUDA refuses an empty grid

    def tensors(self, arguments: Any, shape: tuple[Any, ...], strides: Any) -> list[Any]:
        """Each array as a tensor of the one shape. A static stride of 0 broadcasts, at no cost."""
        given = dict(zip(unknown_strides(self.variant), map(type(shape[0]), strides), strict=True))

        def tensor(k: int, operand: Slot) -> cute.Tensor:
            steps = [given.get((k, axis), int(axis in operand.axes)) * operand.parts for axis in range(len(shape))]
            return cute.make_tensor(arguments[k], cute.make_layout(shape, stride=tuple(steps)))

        return [tensor(k, operand) if operand.dtype else arguments[k] for k, operand in enumerate(self.variant.slots)]

    def matrices(self, arguments: Any, size: Any, batch: list[Int64], divisors: Any, strides: Any) -> list[Any]:
        """Each array as a 2-D tensor with 64-bit offsets, for one entry of the batch."""
        tensors = self.tensors(arguments, (*size, *(Int64(count) for count, _, _ in divisors[2:])), strides)
        return [
            tensor[(None, None, *batch)] if operand.dtype and batch else tensor
            for tensor, operand in zip(tensors, self.variant.slots, strict=True)
        ]

    def split(self, first: cute.Pointer, length: Int32) -> tuple[Int32, Int32]:
        """How many elements of a run precede its first 16-byte boundary, and how many then fill vectors."""
        v, head = self.variant, Int32(0)
        if v.ragged:
            head = Int32(cutlass.min(elements_before(first, 16, v.slots[0]), length))
        return head, (length - head) & -v.vector if v.packed else length
