"""Cutting a launch into pieces, each of whose operands fit in a binding."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import geru
from geru.toolkit import TensorSpec
from geru_wgpu._bindings import Binding, bindings_of

#: A range on each axis.
Box = tuple[range, ...]


class Piece(NamedTuple):
    box: Box
    bindings: list[Binding]
    #: For each operand, the address of its element at the start of the box.
    origins: dict[int, int]


@dataclass(frozen=True, eq=False, kw_only=True)
class Space:
    """The sizes of a launch, and how its arrays lie in memory along them."""

    sizes: Sequence[int]
    #: On each axis, a cut falls on a multiple of this. That keeps vectors aligned, for example.
    grains: Sequence[int]
    tensors: Sequence[TensorSpec]
    #: By operand and axis, in elements. Only the arrays that the kernel touches are here.
    strides: Mapping[int, Mapping[int, int]]
    #: The positions of the operands that are written.
    written: Collection[int]
    #: Each `(operand, axis)` on which that operand has just one element for a whole grain.
    one_per_grain: Collection[tuple[int, int]] = ()
    #: Whether each piece of the matrix must be contiguous, so that only its outermost axis may be cut.
    stays_contiguous: bool = False

    def pieces(
        self, addresses: Mapping[int, int], limit: int, alignment: int, box: Box | None = None
    ) -> Iterator[Piece]:
        """`limit` is the most bytes in a binding, and `alignment` what its start is a multiple of."""
        box, origins, spans = box or tuple(map(range, self.sizes)), {}, {}
        for k in self.strides:
            firsts, reaches = self._along_axes(k, box)
            origins[k] = origin = addresses[k] + sum(firsts)
            low, high = sum(r for r in reaches.values() if r < 0), sum(r for r in reaches.values() if r > 0)
            spans[k] = origin + low, origin + high + self.tensors[k].itemsize
        bindings = bindings_of(spans, self.written, alignment)
        too_wide = [k for binding in bindings if binding.end - binding.start > limit for k in binding.members]
        if not too_wide:
            yield Piece(box, bindings, origins)
            return
        for half in self._halves(box, too_wide, limit):
            yield from self.pieces(addresses, limit, alignment, half)

    def _along_axes(self, k: int, box: Box) -> tuple[list[int], dict[int, int]]:
        """In bytes: how far each axis moves an operand's first element in the box, and its last from that."""
        firsts, reaches = [], {}
        for d, stride in self.strides[k].items():
            first, last = box[d].start, max(box[d].start, box[d].stop - 1)
            if (k, d) in self.one_per_grain:
                first, last = first // self.grains[d], last // self.grains[d]
            firsts.append(first * stride * self.tensors[k].itemsize)
            reaches[d] = (last - first) * stride * self.tensors[k].itemsize
        return firsts, reaches

    def _halves(self, box: Box, too_wide: list[int], limit: int) -> list[Box]:
        """Cut on the axis along which those operands reach farthest."""
        axes = [d for d, own in enumerate(box) if len(own) > self.grains[d]]
        if self.stays_contiguous:
            choices = [(1, d) for d in axes[-1:]]
        else:
            reaches = (item for k in too_wide for item in self._along_axes(k, box)[1].items())
            choices = [(abs(reach), d) for d, reach in reaches if reach and d in axes]
        if not choices:
            raise geru.Unsupported(
                f"elements that one block needs, such as a row to be summed, span more than a binding of {limit} bytes"
            )
        _, d = max(choices)
        middle = -(-len(box[d]) // (2 * self.grains[d])) * self.grains[d]
        return [(*box[:d], half, *box[d + 1 :]) for half in (box[d][:middle], box[d][middle:])]
