"""A scan with array operations: each block of the state stays in the arithmetic type while the tokens pass.

Which entry owns a token and where a state goes are worked out with array operations too, as the host may not wait for
a device to read them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from geru._arrays.blocks import Blocks, Cuts, is_array
from geru._base.positions import OUT, A
from geru._ir.arrays import ArrayProgram, Function, Table

#: It gives one token's part of the operand at a position.
View = Callable[[int], Any]


class Entries(NamedTuple):
    """The entries whose states are in hand. Their arrays broadcast against those states."""

    cuts: tuple[slice, ...]
    #: Their slots, and which of them are to be read or written. Both are None if all entries use their own slots.
    slots: Any
    is_used: Any
    #: How many tokens each has.
    tokens: Any


class TokenSweep:
    def __init__(
        self, cut_up: Blocks, operands: Sequence[Any], table: Table, functions: ArrayProgram[Function]
    ) -> None:
        self._cut_up, self._operands, self._table, self._parsed = cut_up, operands, table, cut_up.parsed
        self._count, self._functions = cut_up.shape[0], functions

    def run(self) -> None:
        offsets = None if self._parsed.offsets is None else self._operands[self._parsed.offsets]
        if self._count == 0 or (offsets is not None and len(offsets) == 1):
            return self._no_token_is_used()
        for (cuts,) in self._cut_up.row_groups():
            cuts = cuts or (slice(None),) * len(self._cut_up.shape)
            if offsets is None:
                self._side_by_side(cuts)
            else:
                self._packed(cuts, offsets.clip(0, self._count))

    def _no_token_is_used(self) -> None:
        """There are no tokens or no entries, so the state stays as it is and any outputs are zeros."""
        parsed, table, operands = self._parsed, self._table, self._operands
        zero = table["const"](0.0)
        if self._cut_up.is_recorded:  # a sum of none of an input's elements links the outputs to that input
            for k, value in enumerate(operands):
                if is_array(value) and k not in (*parsed.indices, *parsed.written):
                    zero = zero + table["row_sum"](table["load"](value).reshape(-1)[:0])[0]
            if parsed.writes_matrix:
                table["store"](operands[OUT], table["load"](operands[A]) - zero)
        for position in parsed.row_outputs:
            table["store"](operands[position], zero)

    def _side_by_side(self, cuts: tuple[slice, ...]) -> None:
        """Every entry has every token."""
        parsed = self._parsed
        slots = None if parsed.index is None else self._cut_up.view(parsed.index, cuts)
        entries = Entries(cuts, slots, None if slots is None else self._is_in_pool(slots), self._count)
        state, in_token = self._load(entries)[None], self._in_token(cuts)
        for t in range(self._count):
            of_token = (slice(t, t + 1), *cuts[1:])
            state = self._one_token(entries, functools.partial(in_token, t), t, state)
            if parsed.store is not None:
                self._save(self._stored_to(entries, parsed.store, of_token), state[0])
        if parsed.writes_matrix and parsed.store is None:
            self._save(entries, state[0])

    def _packed(self, cuts: tuple[slice, ...], offsets: Any) -> None:
        """The tokens pass one by one, and the first of each entry swaps the state for its own."""
        parsed, table, last_entry = self._parsed, self._table, len(offsets) - 2
        tokens, owners = table["owners"](offsets, self._count)
        is_owned, owners = (owners >= 0) & (owners <= last_entry), owners.clip(0, last_entry)
        slots, starts = owners if parsed.index is None else self._operands[parsed.index][owners], offsets[owners]
        facts = slots, is_owned & self._is_in_pool(slots), offsets[owners + 1] - starts, tokens - starts
        state, in_token = None, self._in_token(cuts)
        for t in range(self._count):
            of_token = (slice(t, t + 1), *cuts[1:])
            slot, is_used, length, token = (fact[(of_token[0], *[None] * (len(cuts) - 1))] for fact in facts)
            entry, is_first = Entries(cuts, slot, is_used, length), token == 0
            fresh = self._load(entry._replace(is_used=is_used & is_first))
            state = fresh if state is None else table["where"](is_first, fresh, state)
            state = self._one_token(entry, functools.partial(in_token, t), token, state)
            if parsed.store is not None:
                self._save(self._stored_to(entry, parsed.store, of_token), state)
            elif parsed.writes_matrix:
                self._save(entry._replace(is_used=is_used & (token == length - 1)), state)

    def _in_token(self, cuts: tuple[slice, ...]) -> Callable[[int, int], Any]:
        """A function that gives one token's part of the operand at a position. Each operand is cut just once."""

        @functools.cache
        def of_all_tokens(position: int) -> tuple[Any, bool]:
            value = self._cut_up.view(position, cuts)
            return value, is_array(value) and value.ndim == len(cuts) and value.shape[0] > 1

        def in_token(t: int, position: int) -> Any:
            value, varies = of_all_tokens(position)
            return value[t : t + 1] if varies else value

        return in_token

    def _load(self, entries: Entries) -> Any:
        state = self._cut_up.view(A, entries.cuts)
        if entries.slots is not None:
            state = self._table["gather"](state, entries.slots.reshape(-1), entries.is_used)
        return self._table["load"](state)

    def _one_token(self, entries: Entries, view: View, token: Any, state: Any) -> Any:
        """Write its results, and return the new state. `token` is its number among those of its entry."""
        table, is_used = self._table, entries.is_used

        def read(position: int) -> Any:
            value = state if position == A else table["load" if is_array(own := view(position)) else "number"](own)
            if is_used is not None and self._cut_up.is_recorded and is_array(self._operands[position]):
                # Masking only the outputs would give a shared operand the gradient 0 * NaN from an unused token.
                return table["where"](is_used, value, table["const"](0.0))
            return value

        new_state, *values = self._functions.whole(read, (), ())
        self._write_results(entries, view, token, values)
        return new_state

    def _write_results(self, entries: Entries, view: View, token: Any, values: list[Any]) -> None:
        """An entry that is not used outputs zeros."""
        table, is_used = self._table, entries.is_used
        for position, value in zip(self._parsed.row_outputs, values, strict=True):
            value = value if is_used is None else table["where"](is_used, value, table["const"](0.0))
            target = view(position)
            table["store"](target[None] if target.ndim < value.ndim else target, value)  # a step has no token axis

    def _save(self, entries: Entries, state: Any) -> None:
        target = self._cut_up.view(OUT, entries.cuts)
        if entries.slots is None:
            self._table["store"](target, state)
        else:
            self._table["scatter"](target, entries.slots.reshape(-1), entries.is_used, state)

    def _stored_to(self, entries: Entries, store: int, cuts: Cuts) -> Entries:
        """With the slots that the array at position `store` names for one token."""
        slots = self._cut_up.view(store, cuts).reshape(entries.slots.shape)
        return entries._replace(slots=slots, is_used=entries.is_used & self._is_in_pool(slots))

    def _is_in_pool(self, slots: Any) -> Any:
        return (slots >= 0) & (slots < self._operands[A].shape[0])
