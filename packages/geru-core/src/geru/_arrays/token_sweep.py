"""A scan with array operations: each block of the state stays in the arithmetic type while the tokens pass.

Which entry owns a token and where a state goes are worked out with array operations too, as the host may not wait for
a device to read them.
"""

from collections.abc import Sequence
from typing import Any

from geru._arrays.blocks import Blocks, Cuts, is_array
from geru._base.positions import OUT, A
from geru._ir.arrays import Function, Table


class TokenSweep:
    def __init__(self, cut_up: Blocks, operands: Sequence[Any], table: Table) -> None:
        self._cut_up, self._operands, self._table, self._parsed = cut_up, operands, table, cut_up.parsed
        self._count = cut_up.shape[0]

    def run(self, step: Function) -> None:
        """`step` gives the new state and the output of one token."""
        offsets = None if self._parsed.offsets is None else self._operands[self._parsed.offsets]
        if self._count == 0 or (offsets is not None and len(offsets) == 1):
            return self._no_token_is_used()
        for (cuts,) in self._cut_up.row_groups():
            cuts = cuts or (slice(None),) * len(self._cut_up.shape)
            if offsets is None:
                self._side_by_side(step, cuts)
            else:
                self._packed(step, cuts, offsets.clip(0, self._count))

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

    def _side_by_side(self, step: Function, cuts: tuple[slice, ...]) -> None:
        """Every entry has every token."""
        parsed, table, view = self._parsed, self._table, self._cut_up.view
        state, slots, is_used = view(A, cuts), None, None
        if parsed.index is not None:
            slots = view(parsed.index, cuts)
            is_used = self._is_in_pool(slots)
            state = table["gather"](state, slots.reshape(-1), is_used)
        state = table["load"](state)[None]
        for t in range(self._count):
            of_token = (slice(t, t + 1), *cuts[1:])
            state = self._one_token(step, state, of_token, is_used)
            if parsed.store is not None:
                self._scatter(cuts, view(parsed.store, of_token)[0], is_used, state[0])
        if parsed.writes_matrix and parsed.store is None:
            if slots is None:
                table["store"](view(OUT, cuts), state[0])
            else:
                self._scatter(cuts, slots, is_used, state[0])

    def _packed(self, step: Function, cuts: tuple[slice, ...], offsets: Any) -> None:
        """The tokens pass one by one, and the first of each entry swaps the state for its own."""
        parsed, table, view = self._parsed, self._table, self._cut_up.view
        entries = len(offsets) - 1
        tokens, owners = table["owners"](offsets, self._count)
        is_owned, owners = (owners >= 0) & (owners < entries), owners.clip(0, entries - 1)
        slots = owners if parsed.index is None else self._operands[parsed.index][owners]
        facts = slots, is_owned & self._is_in_pool(slots), offsets[owners] == tokens, offsets[owners + 1] == tokens + 1
        state = None
        for t in range(self._count):
            of_token = (slice(t, t + 1), *cuts[1:])
            slot, is_used, is_first, is_last = (fact[(of_token[0], *[None] * (len(cuts) - 1))] for fact in facts)
            fresh = table["load"](table["gather"](view(A, cuts), slot.reshape(-1), is_used & is_first))
            state = fresh if state is None else table["where"](is_first, fresh, state)
            state = self._one_token(step, state, of_token, is_used)
            if parsed.store is not None:
                self._scatter(cuts, view(parsed.store, of_token), is_used, state)
            elif parsed.writes_matrix:
                self._scatter(cuts, slot, is_used & is_last, state)

    def _one_token(self, step: Function, state: Any, cuts: Cuts, is_used: Any) -> Any:
        """Write its output, which is zero where `is_used` is false, and return the new state."""
        table, view = self._table, self._cut_up.view

        def read(position: int) -> Any:
            value = state if position == A else table["load"](view(position, cuts))
            if self._cut_up.is_recorded and is_used is not None and is_array(self._operands[position]):
                # Masking only the outputs would give a shared operand the gradient 0 * NaN from an unused token.
                return table["where"](is_used, value, table["const"](0.0))
            return value

        new_state, *values = step(read, (), ())
        for position, value in zip(self._parsed.row_outputs, values, strict=True):
            value = value if is_used is None else table["where"](is_used, value, table["const"](0.0))
            table["store"](view(position, cuts), value)
        return new_state

    def _is_in_pool(self, slots: Any) -> Any:
        return (slots >= 0) & (slots < self._operands[A].shape[0])

    def _scatter(self, cuts: Cuts, slots: Any, is_wanted: Any, state: Any) -> None:
        pool = self._cut_up.view(OUT, cuts)
        self._table["scatter"](pool, slots.reshape(-1), is_wanted & self._is_in_pool(slots), state)
