"""Cutting a launch into pieces, each of whose operands fit in a binding."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import geru
from geru.toolkit import Geometry, Variant
from geru_wgpu._bindings import Binding, bindings_of

#: A range on each axis.
Box = tuple[range, ...]


class Piece(NamedTuple):
    box: Box
    bindings: list[Binding]
    #: For each operand, the address of its element at the start of the box.
    origins: dict[int, int]


def written_by(v: Variant) -> tuple[int, ...]:
    return v.line_outputs if v.out is None else (v.out, *v.line_outputs)


def axes_of(v: Variant) -> dict[int, tuple[int, ...]]:
    """For each array that the kernel touches, the axes on which it varies.

    After the variant's own come one for the slots that an index reads, and one for those that a store writes.
    """
    touched = {*v.inputs, *written_by(v), v.index, v.store}
    axes = {k: slot.axes for k, slot in enumerate(v.slots) if k in touched and slot.dtype}
    if v.index is not None:
        axes[0] += (v.rank,)
        if v.out is not None:
            axes[v.out] += (v.rank + (v.store is not None),)
    return axes


class Space:
    """The sizes and strides of a geometry, on the axes of `axes_of`."""

    def __init__(self, v: Variant, geometry: Geometry) -> None:
        self._variant, grid = v, [size for size, _, _ in geometry.divisors]
        sizes = grid if v.walk == "flat" else [*geometry.bounds[:2], *grid[4 if v.walk == "tiles" else 2 :]]
        #: A cut falls on a multiple of these. Vectors stay aligned, and the segments of a line stay whole.
        self._grains = [v.vector, *[1] * (v.rank + 1)]
        pool_strides: tuple[int, ...] = ()
        if v.walk == "lines":
            chunks, slots, pool_stride = geometry.bounds[2:]
            self._grains[v.reduced] = chunks * (v.down * v.unroll if v.reduced else v.across * v.vector)
            pools = (v.index is not None) + (v.store is not None)
            sizes, pool_strides = sizes + [slots] * pools, (pool_stride,) * pools
        self.whole: Box = tuple(map(range, sizes))
        #: By operand and axis, in elements.
        self.strides = {k: {d: (geometry.strides[k] + pool_strides)[d] for d in axes} for k, axes in axes_of(v).items()}

    def pieces(
        self, addresses: Mapping[int, int], limit: int, alignment: int, box: Box | None = None
    ) -> Iterator[Piece]:
        """`limit` is the most bytes in a binding, and `alignment` what its start is a multiple of."""
        box, origins, spans = box or self.whole, {}, {}
        for k in self.strides:
            firsts, reaches = self._along_axes(k, box)
            origins[k] = origin = addresses[k] + sum(firsts)
            low, high = sum(r for r in reaches.values() if r < 0), sum(r for r in reaches.values() if r > 0)
            spans[k] = origin + low, origin + high + self._variant.slots[k].itemsize
        bindings = bindings_of(spans, written_by(self._variant), alignment)
        too_wide = [k for binding in bindings if binding.end - binding.start > limit for k in binding.members]
        if not too_wide:
            yield Piece(box, bindings, origins)
            return
        for half in self._halves(box, too_wide, limit):
            yield from self.pieces(addresses, limit, alignment, half)

    def _along_axes(self, k: int, box: Box) -> tuple[list[int], dict[int, int]]:
        """In bytes: how far each axis moves an operand's first element in the box, and its last from that."""
        v, firsts, reaches = self._variant, [], {}
        for d, stride in self.strides[k].items():
            first, last = box[d].start, max(box[d].start, box[d].stop - 1)
            if k in v.line_outputs and d == v.reduced:  # it has one element for each segment
                first, last = first // self._grains[d], last // self._grains[d]
            firsts.append(first * stride * v.slots[k].itemsize)
            reaches[d] = (last - first) * stride * v.slots[k].itemsize
        return firsts, reaches

    def _halves(self, box: Box, too_wide: list[int], limit: int) -> list[Box]:
        """Cut on the axis along which those operands reach farthest."""
        axes = [d for d, own in enumerate(box) if len(own) > self._grains[d]]
        if self._variant.walk == "flat" and self._variant.ragged:  # the matrix must stay one run
            choices = [(1, d) for d in axes[-1:]]
        else:
            reaches = (item for k in too_wide for item in self._along_axes(k, box)[1].items())
            choices = [(abs(reach), d) for d, reach in reaches if reach and d in axes]
        if not choices:
            raise geru.Unsupported(
                f"elements that one block needs, such as a row to be summed, span more than a binding of {limit} bytes"
            )
        _, d = max(choices)
        middle = -(-len(box[d]) // (2 * self._grains[d])) * self._grains[d]
        return [(*box[:d], half, *box[d + 1 :]) for half in (box[d][:middle], box[d][middle:])]
