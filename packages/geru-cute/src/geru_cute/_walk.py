"""What every kernel begins with: arguments become tensors, and a number becomes coordinates."""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from geru.toolkit import Variant


def unravel(number: Int32, divisors: Any) -> tuple[Int32, ...]:
    """`cute.idx2crd`, with a multiply and a shift for each division, which would take twenty."""
    coordinates = []
    for size, multiplier, shift in divisors[:-1]:
        quotient = Int32((Int64(number) * Int64(multiplier)) >> Int64(shift))
        coordinates.append(number - quotient * size)
        number = quotient
    return (*coordinates, number)


def rim(k: Int32, head: Int32, body: Int32) -> Int32:
    """The place of one of the elements before and after an aligned body. There are under two vectors of them."""
    return Int32(cutlass.select_(k < head, k, k + body))


class Walk:
    """A kernel for one variant. `geru.toolkit.Geometry` describes its sizes."""

    kernel: Any

    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    def launch(self, slots: Any, geometry: Any, stream: Any) -> None:
        blocks, bounds, divisors, strides = geometry
        self.kernel(slots, bounds, divisors, strides).launch(
            grid=[blocks, 1, 1],
            block=[self.variant.threads, 1, 1],
            stream=stream,
            min_blocks_per_mp=self.variant.resident_blocks,
        )

    def tensors(self, slots: Any, shape: tuple[Any, ...], strides: Any) -> list[Any]:
        """Each array as a tensor of the one shape. A static stride of 0 broadcasts, at no cost."""

        def tensor(pointer: Any, slot: Any, steps: tuple[Any, ...]) -> cute.Tensor:
            known = [step * slot.parts if axis in slot.axes else 0 for axis, step in enumerate(steps)]
            known[0] = slot.parts if slot.alignment else known[0]
            return cute.make_tensor(pointer, cute.make_layout(shape, stride=tuple(known)))

        described = zip(slots, self.variant.slots, strides, strict=True)
        return [tensor(value, slot, steps) if slot.dtype else value for value, slot, steps in described]

    def split(self, first: cute.Pointer, length: Int32) -> tuple[Int32, Int32]:
        """How many elements of a run precede its first 16-byte boundary, and how many then fill vectors."""
        v, head = self.variant, Int32(0)
        if v.ragged:
            head = Int32(cutlass.min(Int32(-first.toint() & 15) >> (v.slots[0].itemsize.bit_length() - 1), length))
        return head, (length - head) & -v.vector if v.packed else length
