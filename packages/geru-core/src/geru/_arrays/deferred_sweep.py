"""A step or a scan on a deferred matrix, with array operations. `Deferral` says what each kind of call writes.

Each matrix has its own count, so masks say which updates it takes and whether it is folded. A block reads the count of
its own first row, which no earlier block has written.
"""

import math
from collections.abc import Sequence
from typing import Any

from geru._arrays.blocks import Blocks
from geru._arrays.slots import Slots
from geru._arrays.token_sweep import Entries, TokenSweep, View
from geru._base.positions import OUT, A
from geru._ir.arrays import ArrayProgram, Function, Table
from geru._ops.buffer import DRAFT
from geru._ops.deferred_step import DeferredStep


def smaller_limit(operation: DeferredStep, operands: Sequence[Any], limit: int) -> int:
    """A small matrix has fewer elements than its pending vectors, which must fit in a block too."""
    capacity = len(operands[operation.positions(len(operands)).pending.xs])
    return max(1, limit // math.ceil(capacity / max(1, min(operands[A].shape[-2:]))))


class DeferredSweep(TokenSweep):
    def __init__(
        self, cut_up: Blocks, operands: Sequence[Any], table: Table, functions: ArrayProgram[Function]
    ) -> None:
        super().__init__(cut_up, operands, table, functions)
        operation = self._parsed.operation
        assert isinstance(operation, DeferredStep)
        self._kind, self._at = operation.kind, operation.positions(len(operands))
        self._capacity = len(operands[self._at.pending.xs])

    def _load(self, entries: Entries) -> Any:
        table, state, (slots, count) = self._table, super()._load(entries), self._slots_and_count(entries)
        pending, view = count % DRAFT, self._cut_up.view
        updates = {k: table["load"](slots.read(view(k, entries.cuts), axis=1)) for k in self._at.pending}
        for j in range(table["largest"](pending, self._capacity)):
            inputs = {A: state} | {k: values[j] for k, values in updates.items()}
            [updated] = self._functions.loop(inputs.__getitem__, (), ())
            state = table["where"](j < pending, updated, state)
        if self._kind in ("draft", "fold"):
            slots.write(view(OUT, entries.cuts), state, self._is_due(pending, entries.tokens))
        return state

    def _write_results(self, entries: Entries, view: View, token: Any, values: list[Any]) -> None:
        """The token's update follows its outputs."""
        table, outputs = self._table, values[: len(self._parsed.row_outputs)]
        if self._at.new is not None:
            slots, count = self._slots_and_count(entries)
            places = table["positions"](self._operands[self._at.new.xs].swapaxes(0, -1))
            places, pending = places.reshape(-1, *[1] * count.ndim), count % DRAFT
            if self._kind == "draft":
                is_wanted = places == token
            else:
                is_wanted = (places == pending + token) & ~self._is_due(pending, entries.tokens)
            for k, value in zip(self._at.new, values[len(outputs) :], strict=True):
                slots.write(self._cut_up.view(k, entries.cuts), value, is_wanted, axis=1)
        if self._kind == "draft" and self._parsed.offsets is not None:
            outputs = [table["where"](token < self._capacity, value, table["const"](math.nan)) for value in outputs]
        super()._write_results(entries, view, token, outputs)

    def _save(self, entries: Entries, state: Any) -> None:
        (slots, count), view = self._slots_and_count(entries), self._cut_up.view
        pending = count % DRAFT
        is_due, total = self._is_due(pending, entries.tokens), pending + entries.tokens
        if self._kind in ("append", "write"):
            slots.write(view(OUT, entries.cuts), state, is_due)
            new_count = total * ~is_due
        elif self._kind == "draft":
            new_count = pending * ~is_due + DRAFT * (total - pending).clip(0, self._capacity)
        else:
            new_count = count - pending
        is_changed = new_count != count
        for k in (self._at.row_counts, self._at.column_counts):
            slots.write(view(k, entries.cuts), new_count, is_changed)

    def _is_due(self, pending: Any, tokens: Any) -> Any:
        """Whether the state is stored. An entry that is not used never writes, whatever this says."""
        if self._kind == "append":
            return pending + tokens >= self._capacity
        if self._kind == "draft":
            return (pending > 0) & (pending + tokens > self._capacity)
        return pending > 0 if self._kind == "fold" else pending >= 0

    def _slots_and_count(self, entries: Entries) -> tuple[Slots, Any]:
        """The count is `(..., 1, 1)`."""
        slots = Slots(self._table, entries.slots, entries.is_used)
        return slots, slots.read(self._cut_up.view(self._at.row_counts, entries.cuts)[..., :1, :])
