"""Appends to a deferred matrix's buffer, and reads of it, in array operations. `_ops/buffer.py` defines them.

A loop over the pending updates would take several operations for each. So they get a *weight* each, which is the
product of the decays that came after it, and are then handled all at once.
"""

from collections.abc import Callable
from typing import Any

from geru._ir.arrays import Table
from geru._ops.buffer import READ, SETTLE, BufferOperands, ReadOperands
from geru._ops.problem import Problem


def buffer_launch(problem: Problem, table: Table) -> Callable[..., None]:
    """A function of the operands of an append, a settle or a read."""
    arrays = _Arrays(problem, table)
    return {READ.name: arrays.read, SETTLE.name: arrays.settle}.get(problem.recipe, arrays.append)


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
        count = buffer.row_counts[..., :1]
        put(buffer.xs, count, x)
        put(buffer.ys, count, y)
        put(buffer.decays[..., None], count, load(beta)[..., None])
        count = count + 1
        self._settle_if(buffer, count == buffer.decays.shape[-1], count)

    def settle(self, a: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any, *arrays: Any) -> None:
        buffer = BufferOperands(*arrays)
        count = buffer.row_counts[..., :1]
        self._settle_if(buffer, (count > 0) & (self._load(alpha)[..., None] != 0), count)

    def _settle_if(self, buffer: BufferOperands, is_due: Any, count: Any) -> None:
        """`is_due` and `count` are `(..., 1)`."""
        store, where, scale = self._table["store"], self._where, self._one
        remaining = count * ~is_due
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
        weights, scale = self._weights(load(given.decays), given.counts[..., :1])
        vectors = load(given.vectors)
        # A factor of 0 would not drop a NaN. That takes a pass over the vectors, which a finite result shows needless.
        factors = self._scaled(weights, load(given.factors))[..., None, :]
        pending = self._table["product"](factors, vectors.swapaxes(-1, -2))
        if not self._is_on_host or (pending - pending).any():
            vectors = self._where(weights[..., None] == 0, self._zero, vectors)
            pending = self._table["product"](factors, vectors.swapaxes(-1, -2))
        self._table["store"](given.result, self._scaled(scale, load(given.line[..., 0])) + pending[..., 0, :])

    def _weights(self, decays: Any, count: Any) -> tuple[Any, Any]:
        """Those of the updates, which are 0 for the ones not in use, and that of the matrix, which is `(..., 1)`."""
        in_use = self._table["positions"](decays) < count
        decays = self._where(in_use, decays, self._one)
        products = self._table["products_from"](decays)
        # A zero decay clears all that came before it, whatever the earlier decays were.
        is_cleared = self._table["products_from"](decays != 0) == 0
        products = self._where(is_cleared, self._zero, products)
        return self._where(in_use, products[..., 1:], self._zero), products[..., :1]
