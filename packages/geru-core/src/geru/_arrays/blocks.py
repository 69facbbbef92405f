"""Cutting a call into blocks of bounded size, for backends that are made of array operations."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from geru._base.positions import OUT, A, X, Y
from geru._base.symbolic import maximum
from geru._ops.recipe import Parsed, parse

#: A slice for each of the call's axes; or None for all of the call.
Cuts = tuple[slice, ...] | None

#: By an operand's own axes, those that line it up with the matrix.
NEW_AXES: dict[Any, Any] = {("m",): (..., None), ("n",): (..., None, slice(None)), (): (..., None, None)}
_WHOLE = slice(None)


def is_array(value: Any) -> bool:
    return not isinstance(value, (float, complex, int))


def product_edge(limit: int, depth: int) -> int:
    """How long a block of a product may be on either axis, so that it uses each element of a factor many times."""
    return maximum(1024, limit // (4 * depth + 1))


class Blocks:
    """Views of the operands that broadcast against each other, for one block at a time."""

    def __init__(self, parsed: Parsed, operands: Sequence[Any], strides: Sequence[int], limit: int | None) -> None:
        """`strides` are those of the matrix that is written. A `limit` of None makes one block, for autograd."""
        self.parsed, self._strides, self._limit = parsed, strides, limit
        self.shape = parsed.shape_of([getattr(value, "shape", None) for value in operands])
        self._pickers: dict[int, Callable[[tuple[slice, ...]], Any]] = {}
        self._lined_up = [
            value[NEW_AXES[parameter.axes]] if parameter.axes in NEW_AXES and is_array(value) else value
            for parameter, value in zip(parsed.parameters, operands, strict=True)
        ]
        for k in parsed.indices:
            trailing = len(self.shape) - parsed.parameters[k].first_axis - operands[k].ndim
            self._lined_up[k] = operands[k][(..., *[None] * trailing)]

    @property
    def is_recorded(self) -> bool:
        """Whether autograd records the call."""
        return self._limit is None

    def row_groups(self) -> Iterator[list[Cuts]]:
        """The blocks, grouped so that each group holds whole rows. In a scan each holds whole rows and all tokens."""
        shape, limit, has_tokens = self.shape, self._limit, self.parsed.has_tokens
        if limit is None:  # it runs even if it is empty, so that autograd links the outputs to the inputs
            yield [None]
        elif 0 in shape[:-1]:
            return
        elif math.prod(shape[has_tokens:]) <= limit and not self.parsed.has_factors:
            yield [None]
        else:
            *others, columns = self._cuts(limit)
            for rows in itertools.product(*others):
                yield [(*rows, cut) for cut in columns]

    def _cuts(self, limit: int) -> list[list[slice]]:
        """The finest axes stay whole, so each block is as contiguous as it can be."""
        shape, rank = self.shape, len(self.shape)
        cuts, axes = [[_WHOLE]] * rank, range(-rank, 0)
        edge = product_edge(limit, self._lined_up[X].shape[-1]) if self.parsed.has_factors else limit
        if self.parsed.has_tokens:
            axes, limit = axes[1:-1], limit // max(1, shape[-1])
        for axis in sorted(axes, key=lambda axis: abs(self._strides[axis])):
            step = max(1, min(shape[axis], limit, edge if axis >= -2 else limit))
            cuts[axis] = [slice(k, k + step) for k in range(0, max(1, shape[axis]), step)]
            limit //= step
        return cuts

    def view(self, position: int, cuts: Cuts) -> Any:
        value = self._lined_up[position]
        if cuts is None or not is_array(value) or value.ndim == 0:
            return value
        if position not in self._pickers:
            self._pickers[position] = self._picker(position)
        return value[self._pickers[position]((*cuts, _WHOLE))]

    def _picker(self, position: int) -> Callable[[tuple[slice, ...]], Any]:
        """A function that picks an array's slices from a slice for each of the call's axes, followed by `_WHOLE`."""
        shape, whole = self._lined_up[position].shape, len(self.shape)
        axes = [whole, *range(whole)]
        if self.parsed.has_factors and position in (X, Y):
            axes = [*axes[:-2], axes[-2 if position == X else -1], whole]
        own = [whole if size == 1 else axis for axis, size in zip(axes[-len(shape) :], shape, strict=True)]
        if position in (A, OUT) or self.parsed.parameters[position].is_internal:
            # The block needs all the updates of a deferred matrix, and its slots may be anywhere in the pool.
            uncut = len(shape) - self._lined_up[A].ndim + self.parsed.is_indexed
            own[:uncut] = [whole] * uncut
        return operator.itemgetter(*own)


def blocks(recipe: str, operands: Sequence[Any], strides: Sequence[int], limit: int) -> Iterator[list[Any]]:
    """For each block of at most `limit` elements, a view of every operand that broadcasts to it.

    `operands` are those of a launch, and `strides` those of its `out`.
    """
    cut_up = Blocks(parse(recipe), operands, strides, limit)
    for cuts in itertools.chain.from_iterable(cut_up.row_groups()):
        yield [cut_up.view(position, cuts) for position in range(len(operands))]
