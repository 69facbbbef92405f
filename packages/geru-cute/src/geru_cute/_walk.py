"""What both kernels begin with: arguments become tensors, and a thread's number becomes coordinates."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from geru.layout import Variant
from geru_cute._elements import combine, parts, read, run_at, scalar, store


class Operands(NamedTuple):
    """Tensors of one shape, broadcast by strides of 0, that point at real parts. A number is `(re, im)`."""

    a: Any
    x: Any
    y: Any
    alpha: Any
    beta: Any
    out: Any


def unravel(index: Int32, divisors: Any) -> tuple[Int32, ...]:
    """`cute.idx2crd`, with a multiply and a shift for each division, which would take twenty."""
    coordinates = []
    for size, multiplier, shift in divisors[:-1]:
        quotient = Int32((Int64(index) * Int64(multiplier)) >> Int64(shift))
        coordinates.append(index - quotient * size)
        index = quotient
    return (*coordinates, index)


class Walk:
    """A kernel for one variant. Offsets are Int32: core cuts larger updates into pieces."""

    kernel: Any

    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    @cute.jit
    def __call__(
        self,
        a: cute.Pointer,
        x: cute.Pointer,
        y: cute.Pointer,
        alpha: tuple[Any, ...],
        beta: tuple[Any, ...],
        out: cute.Pointer,
        geometry: tuple[Any, ...],
        stream: Any,
    ) -> None:
        blocks, bounds, divisors, strides = geometry
        self.kernel((a, x, y, alpha, beta, out), bounds, divisors, strides).launch(
            grid=[blocks, 1, 1], block=[self.variant.threads, 1, 1], stream=stream
        )

    def tensors(self, arguments: Any, shape: tuple[Int32, ...], strides: Any) -> Operands:
        def tensor(argument: Any, element: Any, steps: tuple[Int32, ...]) -> Any:
            if element is None:
                return argument
            pointer = argument[0] if isinstance(argument, tuple) else argument
            layout = cute.make_layout(shape, stride=tuple(step * parts(element) for step in steps))
            return cute.make_tensor(pointer, layout)

        return Operands(*map(tensor, arguments, self.variant.elements, strides))

    def split(self, first: cute.Pointer, length: Int32) -> tuple[Int32, Int32]:
        """How many elements of a run precede its first 16-byte boundary, and how many then fill vectors."""
        v = self.variant
        head = cutlass.min(Int32(-first.toint() & 15) >> (v.a.itemsize.bit_length() - 1), length) if v.ragged else 0
        return Int32(head), (length - head) & -v.vector

    def update_one(self, operands: Operands, at: tuple[Int32, ...], inside: cutlass.Boolean) -> None:
        """The whole update for one element: the simplest kernel there is, and what the rims use."""
        v, (a, x, y, alpha, beta, out) = self.variant, operands
        result = combine(
            read(a, at, inside, v.a, v),
            read(x, at, inside, v.x, v),
            read(y, at, inside, v.y, v),
            scalar(alpha, at, inside, v.alpha, v),
            scalar(beta, at, inside, v.beta, v),
        )
        store([result], run_at(out, at, 1), inside, v.out)


def rim(lane: Int32, head: Int32, body: Int32) -> Int32:
    """The place of one of the elements before and after an aligned body. There are under two vectors of them."""
    return Int32(cutlass.select_(lane < head, lane, lane + body))
