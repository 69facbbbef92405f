"""Reading a line of a deferred matrix: a row, a column or an element, of one matrix or of each in a batch."""

import operator
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from geru._base.symbolic import Symbol, Trace, computed, example
from geru._ops.buffer import READ, READ_AT, BufferOperands, ReadOperands
from geru._runtime.buffer import Buffer
from geru._runtime.entry import Entry

ALL = slice(None)


def for_each_axis(key: Any, rank: int) -> list[Any] | None:
    """An integer or a slice for each axis, if the key is made of those and perhaps an ellipsis. It must be valid."""
    items = list(key) if type(key) is tuple else [key]
    if not all(item is ... or type(item) is slice or _is_integer(item) for item in items):
        return None
    return _filled(items, rank)


def _is_integer(item: Any) -> bool:
    """A 0-d array of integers counts, as it does for the array libraries. A truth value is a mask."""
    kind = str(getattr(item, "dtype", type(item)))
    return hasattr(item, "__index__") and getattr(item, "ndim", 0) == 0 and "bool" not in kind


def _filled(items: list[Any], rank: int) -> list[Any]:
    """With a whole slice for each axis that an ellipsis stands for, or that is left out at the end."""
    at = next((k for k, item in enumerate(items) if item is ...), len(items))
    before, after = items[:at], items[at + 1 :]
    return [*before, *[ALL] * (rank - len(before) - len(after)), *after]


def is_plain(key: Any) -> bool:
    """Whether an entry can take the key as it is: its integers are Python's or NumPy's, and its slices are whole."""
    items = key if type(key) is tuple else (key,)
    return all(
        item is ... or isinstance(item, int | np.integer) or (type(item) is slice and item == ALL) for item in items
    )


def line_entry(buffer: Buffer, key: Any, backend: str | None) -> Entry:
    """A function `(key, matrix, arrays, addresses)` for any plain key like this one, whatever its integers are.

    A kernel takes addresses, so the views that the key picks are never made for it.
    """
    adapter = buffer.adapter
    with closing(Trace()) as trace:
        given = (key, buffer.matrix, buffer.arrays, buffer.addresses)
        key, matrix, of_arrays, of_addresses = map(trace.parameter, given)
        tracer = buffer.tracer(trace, READ.name, backend)
        *batch, i, j = _guarded(trace, key, buffer.matrix.shape)
        tracer.check_memory("A", buffer.layout, matrix)
        own = BufferOperands(*((of_arrays[k], of_addresses[k]) for k in range(len(buffer.arrays))))

        def view(array: Symbol, address: Any, *items: Any) -> tuple[Symbol, Any]:
            index, strides = (*batch, *items), adapter.describe(example(array)).byte_strides
            moves = (item * stride for item, stride in zip(index, strides, strict=False) if isinstance(item, Symbol))
            return computed(operator.getitem, array, index), address + sum(moves)

        whole, is_row = (matrix, computed(adapter.address, matrix)), j is ALL
        along, across, counts = (own.ys, own.xs, own.column_counts) if is_row else (own.xs, own.ys, own.row_counts)
        # An element is a column of length 1.
        lanes, crossing = ((j,), i) if is_row else ((i,) if i is ALL else (i, None), j)
        shape = tuple(example(computed(operator.getitem, matrix, (*batch, i, j, ...))).shape)
        result = computed(adapter.empty, matrix, shape)
        views = ReadOperands(
            line=view(*whole, i, j, *lanes[1:], None),
            vectors=view(*along, ALL, *lanes),
            factors=view(*across, ALL, crossing),
            alpha=(1.0, None),
            beta=(1.0, None),
            out=(None, None),
            decays=view(*own.decays),
            counts=view(*counts, *lanes),
            result=(computed(operator.getitem, result, (..., *lanes[1:])), computed(adapter.address, result)),
        )
        operands = [operand for operand, _ in views]
        addresses = {k: address for k, (_, address) in zip(READ_AT, views, strict=True) if address is not None}
        replace(tracer, addresses=addresses).call(operands, operands)
        return trace.function(result)


def _guarded(trace: Trace, key: Symbol, shape: Sequence[int]) -> list[Any]:
    """For each axis `ALL`, or a symbol from 0 to its size."""
    trace.guard("type({}) is {}", True, key, type(key.value))
    symbols = [key]
    if type(key.value) is tuple:
        trace.guard("len({}) == {}", True, key, len(key.value))
        symbols = [key[k] for k in range(len(key.value))]

    items: list[Any] = []
    for symbol in symbols:
        kind = type(symbol.value)
        trace.guard("type({}) is {}", True, symbol, kind)
        if kind is slice:
            trace.guard("{} == {}", True, symbol, ALL)
        items.append(ALL if kind is slice else ... if symbol.value is ... else symbol)

    def position(item: Symbol, size: int) -> Any:
        number = item if type(item.value) is int else computed(operator.index, item)
        number = number + size if example(number) < 0 else number
        trace.guard("0 <= {} < {}", True, number, size)
        return number

    each = zip(_filled(items, len(shape)), shape, strict=True)
    return [item if item is ALL else position(item, size) for item, size in each]
