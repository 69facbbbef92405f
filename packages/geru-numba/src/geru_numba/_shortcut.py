"""A quicker way to append one token to a real deferred matrix than to apply each pending update to the state.

The token needs only the state's products with the probe and the query, and one pass over the stored matrix finds both:

    (decay * S + x yᵀ) v = decay * (S v) + x (y · v)     with a decay for the matrix or for each row
                         = S (decay * v) + x (y · v)     with a decay for each column

If the token fills the buffer, each update is weighted by the decays that came after it, and one product folds them all.

A zero decay drops no NaN or Inf in these formulas. But any such value shows in the products with the vectors, and the
driver then starts again in the general way.
"""

import itertools
from collections.abc import Sequence

from geru.toolkit import Program
from geru_numba import _words as w
from geru_numba._layout import OUT, A, Layout
from geru_numba._passes import Pass, Passes, Write, stores
from geru_numba._values import COLUMNS, ROWS, UPDATES, Array, Evaluate, Value, applied, axis_of, constant, read

_NOT_FINITE = Array("float64", 8, w.SELF, 8 * w.NOT_FINITE)


class Shortcut:
    def __init__(self, layout: Layout, passes: Passes, program: Program, values: Evaluate) -> None:
        assert layout.deferral is not None
        self._layout, self._passes, self._program, self._values = layout, passes, program, values
        self._capacity, self._at = layout.deferral.capacity, layout.deferral.at.pending
        self._xs, self._ys, self._decays = map(layout.array, self._at)

    def passes(self, probed: list[Array], reduced: list[Array], shape: Sequence[int]) -> dict[int, list[Pass]]:
        """They leave the same totals as a scan's. With none, nothing would show that a fold's inputs are finite."""
        return self._products(probed, reduced) | {w.SHORTCUT_FOLD: self._fold(shape) if probed or reduced else []}

    def _products(self, probed: list[Array], reduced: list[Array]) -> dict[int, list[Pass]]:
        passes, program, values, totals = self._passes, self._program, self._values, probed + reduced
        by_columns, of_probe = axis_of(self._decays) == COLUMNS, list(map(read, probed))
        _, y, decay = values(program.append, of_probe)
        # The probe and the query are the last factors of the terms that a scan sums.
        formulas = [program.probe] * len(probed) + [program.main] * len(reduced)
        vectors = [list(values(formula, of_probe))[-1] for formula in formulas]

        def decayed(axis: int, factor: Value, value: Value) -> Value:
            return applied("mul", factor, value) if by_columns == (axis == COLUMNS) else value

        # Each vector meets the token, the updates from the last to the first, and then the stored matrix.
        carried, dots = ([passes.vector(axis) for _ in vectors] for axis in (COLUMNS, UPDATES))
        token_dots = [passes.vector(None) for _ in reduced]
        with_token = stores(carried, (decayed(COLUMNS, decay, v) for v in vectors))
        with_token += [Write(dot, "sum", [y, vectors[-1]]) for dot in token_dots]
        with_updates, with_matrix, terms = [], [], []
        for v, dot, total in zip(carried, dots, totals, strict=True):
            with_updates.append(Write(_backwards(dot), "sum", [read(_backwards(self._ys)), read(v)]))
            if by_columns:
                with_updates.append(Write(v, "store", [applied("mul", read(_backwards(self._decays)), read(v))]))
            with_matrix.append(Write(total, "sum", [read(self._layout.array(A)), read(v)]))
            terms.append(applied("fma", read(self._xs), read(dot), decayed(ROWS, read(self._decays), read(total))))

        # Each total takes those terms from the first update to the last, and then the query's takes the token's.
        results = [decayed(ROWS, decay, read(total)) for total in totals]
        for dot in token_dots:
            results[-1] = applied("fma", next(values(program.append, results)), read(dot), results[-1])
        check = [Write(_NOT_FINITE, "sum", [result, constant(0.0)]) for result in results[-1:]]
        zeros = itertools.repeat(constant(0.0))
        return {
            w.SHORTCUT_START: [
                *passes.along(UPDATES, stores(dots, zeros)),
                *passes.along(None, stores(token_dots, zeros)),
            ],
            w.SHORTCUT_SUMS: [
                *passes.along(COLUMNS, with_token),
                *passes.for_each_update(COLUMNS, with_updates),
                *passes.over_block(with_matrix),
            ],
            w.SHORTCUT_END: [
                *passes.for_each_update(ROWS, stores(totals, iter(terms))),
                *passes.along(ROWS, stores(totals, iter(results)) + check),
            ],
        }

    def _fold(self, shape: Sequence[int]) -> list[Pass]:
        """The buffer is full, and the update in hand is its last. `shape` is that of a block's chunk."""
        passes, layout, capacity = self._passes, self._layout, self._capacity
        axis, factors = ROWS if axis_of(self._decays) == ROWS else COLUMNS, [self._xs, self._ys]
        weight = passes.vector(axis)
        weighted = passes.buffer(passes.real, (axis == ROWS, axis == COLUMNS, shape[axis]), capacity * shape[axis])
        products = (applied("mul", read(weight), read(_backwards(own))) for own in (factors[axis], self._decays))
        weigh = passes.for_each_update(axis, stores([_backwards(weighted), weight], products))

        factors[axis] = weighted
        from_the_first = [
            _by_update(own)._replace(offset=own.offset - (capacity - 1) * own.steps[UPDATES]) for own in factors
        ]
        multiply, [total] = passes.product(from_the_first, (False, False), capacity, shape)
        # To the matrix they are one update. Adding -0 changes nothing, not even -0.
        total = applied("where", applied("eq", total, constant(0.0)), constant(-0.0), total)
        given = {A: [read(layout.array(A))]} | dict(
            zip(self._at, ([total], [constant(1.0)], [read(weight)]), strict=True)
        )
        add = passes.over_block(stores([layout.array(OUT)], self._values(self._program.loop, (), given)))
        return [*passes.along(axis, [Write(weight, "store", [constant(1.0)])]), *weigh, *multiply, *add]


def _by_update(array: Array) -> Array:
    """A buffer that begins at the update in hand, as the operands do."""
    strides = (array.steps[UPDATES] if k == w.DEPTH else stride for k, stride in enumerate(array.strides))
    return array._replace(strides=tuple(strides))


def _backwards(array: Array) -> Array:
    """For a pass that goes from the update in hand to the first."""
    rows, columns, updates = array.steps
    return _by_update(array)._replace(steps=(rows, columns, -updates))
