"""Appends to a deferred matrix's buffer, accepts and reads, in array operations. `_ops/buffer.py` defines them.

A loop over the pending updates would take several operations for each. So they get a *weight* each, which is the
product of the decays that came after it, and are then handled all at once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from geru._arrays.blocks import is_array
from geru._arrays.slots import Slots
from geru._ir.arrays import Table
from geru._ops.buffer import ACCEPT, DRAFT, READ, SETTLE, AcceptOperands, BufferOperands, ReadOperands
from geru._ops.problem import Problem
from geru._ops.recipe import parse


def buffer_launch(problem: Problem, limit: int | None, table: Table) -> Callable[..., None]:
    """A function of the operands of an append, a settle, a read or an accept."""
    arrays = _Arrays(problem, table)
    assert limit is not None  # autograd never records these
    launches: dict[Any, Any] = {
        READ: arrays.read,
        SETTLE: arrays.settle,
        ACCEPT: functools.partial(_accept, table, limit),
    }
    return launches.get(parse(problem.recipe).operation, arrays.append)


def _accept(table: Table, limit: int, *operands: Any) -> None:
    """It takes as many entries at once as have `limit` elements in their buffers."""
    given = AcceptOperands(*(*operands, None)[: len(AcceptOperands._fields)])
    if given.a.ndim == 2:
        given = AcceptOperands(*(own[None] if own is not None and is_array(own) else own for own in given))
    index = table["positions"](given.xs.swapaxes(0, -1)) if given.index is None else given.index
    step = max(1, limit // (math.prod(given.xs.shape[1:]) + math.prod(given.ys.shape[1:])))
    for first in range(0, len(index), step):
        part, counts = slice(first, first + step), given.counts
        if is_array(counts) and counts.ndim:
            counts = counts[(part, *[None] * (given.a.ndim - 1))]
        _accept_in(table, Slots(table, index[part], (index[part] >= 0) & (index[part] < len(given.a))), counts, given)


def _accept_in(table: Table, slots: Slots, counts: Any, given: AcceptOperands) -> None:
    count = slots.read(given.row_counts[..., :1, None])
    pending, held = count % DRAFT, count // DRAFT
    places = table["positions"](given.xs.swapaxes(-1, -2))[:, None]
    for updates, drafts in (given.xs, given.draft_xs), (given.ys, given.draft_ys), (given.decays, given.draft_decays):
        own, own_drafts, end = slots.read(updates), slots.read(drafts), pending
        for j in range(table["largest"](held, len(places))):
            is_taken = (j < held) & (j < counts)
            table["store_where"](own, own_drafts[..., j : j + 1, :], is_taken & (places == end))
            end = end + is_taken
        slots.put_back(updates, own)
    for target in given.row_counts, given.column_counts:
        slots.write(target[..., None], end, held > 0)


class _Arrays:
    """Nothing is written until all that could run out of memory has been worked out."""

    def __init__(self, problem: Problem, table: Table) -> None:
        self._table, self._conjugates, self._is_on_host = table, problem.conjugate, problem.device.kind == "cpu"
        self._load, self._where, self._scaled = table["load"], table["where"], table["scaled"]
        self._zero, self._one = table["const"](0.0), table["const"](1.0)

    def append(self, a: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any, *arrays: Any) -> None:
        buffer, load, put = BufferOperands(*arrays), self._load, self._table["put"]
        alpha, y = load(alpha)[..., None], self._table["conj"](load(y)) if self._conjugates else load(y)
        x, y = self._scaled(alpha, load(x)), self._where(alpha == 0, self._zero, y)
        # The place after the last update is not in use, so these writes do not yet change the value.
        count = buffer.row_counts[..., :1] % DRAFT
        put(buffer.xs, count, x)
        put(buffer.ys, count, y)
        put(buffer.decays[..., None], count, load(beta)[..., None])
        count = count + 1
        self._settle_if(buffer, count == buffer.decays.shape[-1], count)

    def settle(self, a: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any, *arrays: Any) -> None:
        buffer = BufferOperands(*arrays)
        count = buffer.row_counts[..., :1]
        self._settle_if(buffer, (count % DRAFT > 0) & (self._load(alpha)[..., None] != 0), count)

    def _settle_if(self, buffer: BufferOperands, is_due: Any, count: Any) -> None:
        """`is_due` and `count` are `(..., 1)`."""
        store, where, scale = self._table["store"], self._where, self._one
        remaining = count - count % DRAFT * is_due
        if not self._is_on_host or is_due.any():
            weights, scale = (where(is_due, own, self._one) for own in self._weights(buffer.decays, count))
            xs = self._scaled(weights[..., None], self._load(buffer.xs))
            ys = where(weights[..., None] == 0, self._zero, self._load(buffer.ys))
            store(buffer.xs, xs)
            store(buffer.ys, ys)
        store(buffer.row_counts, remaining)
        store(buffer.column_counts, remaining)
        store(buffer.due[..., None], is_due)
        store(buffer.scale[..., None], scale)

    def read(self, *operands: Any) -> None:
        given, load = ReadOperands(*operands), self._load
        weights, scale = self._weights(load(given.decays).swapaxes(-1, -2), given.counts[..., :1, None])
        vectors = load(given.vectors).swapaxes(-1, -2)
        # A factor of 0 would not drop a NaN. That takes a pass over the vectors, which a finite result shows needless.
        factors = self._scaled(weights, load(given.factors)[..., None, :])
        pending = self._sums(factors, vectors)
        if not self._is_on_host or (pending - pending).any():
            pending = self._sums(factors, self._where(weights == 0, self._zero, vectors))
        self._table["store"](given.result, self._scaled(scale[..., 0], load(given.line[..., 0])) + pending)

    def _sums(self, factors: Any, vectors: Any) -> Any:
        """Over the updates, of their products. Both are `(..., lanes, capacity)`, but lanes may share factors."""
        if factors.shape[-2] == 1:
            return self._table["product"](factors, vectors)[..., 0, :]
        return self._table["row_sum"](factors * vectors)[..., 0]

    def _weights(self, decays: Any, count: Any) -> tuple[Any, Any]:
        """Those of the updates, which are 0 for the ones not in use, and that of the matrix, which is `(..., 1)`."""
        in_use = self._table["positions"](decays) < count % DRAFT
        decays = self._where(in_use, decays, self._one)
        products = self._table["products_from"](decays)
        # A zero decay clears all that came before it, whatever the earlier decays were.
        is_cleared = self._table["products_from"](decays != 0) == 0
        products = self._where(is_cleared, self._zero, products)
        return self._where(in_use, products[..., 1:], self._zero), products[..., :1]
