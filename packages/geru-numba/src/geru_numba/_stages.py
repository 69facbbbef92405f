"""From core's program to the passes of each stage that the driver runs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from geru.plugin import Problem
from geru.toolkit import Formula, Program, program_of
from geru_numba import _words as w
from geru_numba._deferred import deferred_stages
from geru_numba._layout import ALPHA, BETA, OUT, A, Layout, X, Y
from geru_numba._passes import BUFFER_LENGTH, Pass, Passes, Write, stores
from geru_numba._product import with_term
from geru_numba._shortcut import Shortcut
from geru_numba._values import COLUMNS, ROWS, Array, Value, applied, constant, parts, read, values_of

#: The outer and the inner length of a block whose product is summed in a buffer. Both hold whole patches.
PRODUCT_BLOCK = 96, 256
#: Up to this many terms the main pass adds itself. Their factors from the outer loop stay in registers.
_FEW_TERMS = 8


class Stages:
    def __init__(self, problem: Problem, layout: Layout, is_plain: bool = False) -> None:
        """Plain stages serve only a `beta` of 1 and an `alpha` whose real part is not 0, and so have less to do."""
        self._is_plain = is_plain
        self._problem, self._layout, self.program = problem, layout, program_of(problem)
        self._real = "float64" if problem.arithmetic in ("float64", "complex128") else "float32"
        self._passes = Passes(self._real, layout.inner, layout.has_length)
        #: Whether a block of the state waits in a buffer, where it stays unrounded from token to token.
        self.keeps_state = layout.has_tokens
        #: Whether a product has so many terms that it gets a pass of its own.
        self.is_deep = (layout.depth or 0) > _FEW_TERMS

    @property
    def frame_bytes(self) -> int:
        return self._passes.frame_bytes

    def passes(self, block_rows: int) -> dict[int, list[Pass]]:
        """The passes by stage. Only with `keeps_state` do they depend on sizes: a row's length, and `block_rows`."""
        program, passes, layout, roles = self.program, self._passes, self._layout, self._problem.roles
        stages: dict[int, list[Pass]] = {}
        matrix, target = layout.array(A), layout.array(OUT, w.WRITE_SLOT)
        if self.keeps_state:
            state = self._state(block_rows)
            stages[w.LOAD_STATE] = passes.over_block([Write(state, "store", parts(matrix))])
            saved = Write(target, "store", parts(state))
            stages[w.SAVE_STATE] = passes.over_block([saved] * roles[OUT].written)
            matrix = target = state

        norms = [passes.vector(None) for _ in program.norm_reductions]
        probed = [passes.vector(ROWS) for _ in program.probe_reductions]
        reduced = [passes.vector(ROWS) for _ in program.reductions]
        starts = zip((*norms, *probed, *reduced), ("sum",) * len(norms + probed) + program.reductions, strict=True)
        stages[w.START] = []
        for total, how in starts:
            start = Write(total, "store", [constant(Program.identity(how))])
            stages[w.START] += passes.along(ROWS if total.steps[ROWS] else None, [start])

        def values(
            formula: Formula, totals: Sequence[Value] = (), given: Mapping[int, list[Value]] | None = None
        ) -> Iterator[Value]:
            def of_input(position: int, part: int) -> Value:
                if given and position in given:
                    return given[position][part]
                if self._is_plain and position == BETA:
                    return constant(0.0 if part else 1.0)
                value = read(matrix if position == A else layout.array(position), part)
                return dataclasses.replace(value, is_never_zero=self._is_plain and (position, part) == (ALPHA, 0))

            return iter(values_of(formula, input=of_input, norm=lambda k: read(norms[k]), total=totals.__getitem__))

        def terms(totals: list[Array], reductions: Sequence[str], factors: Iterator[Value]) -> list[Write]:
            return [Write(*each, [next(factors), next(factors)]) for each in zip(totals, reductions, strict=True)]

        stages[w.NORMS] = passes.along(COLUMNS, terms(norms, program.norm_reductions, values(program.norms)))
        stages[w.PROBE] = passes.over_block(terms(probed, program.probe_reductions, values(program.probe)))
        before, totals = self._product() if (layout.depth or 0) > 1 else ([], list(map(read, probed)))
        main = values(program.main, totals)
        matrices = stores([target] * (roles[OUT].written or layout.has_tokens), main)
        sums = terms(reduced, program.reductions, main)
        stages[w.MAIN] = before + passes.over_block(matrices + sums)
        if self.keeps_state:
            stages[w.UNSTORED] = stages[w.MAIN]
        elif w.STORE in layout.integers:
            stages[w.UNSTORED] = passes.over_block(sums)

        outputs = [layout.array(k) for k, role in enumerate(roles) if role.written and k != OUT]
        stages[w.FINISH] = passes.along(ROWS, stores(outputs, values(program.finish, list(map(read, reduced)))))
        zeros = [Write(array, "store", [constant(0.0)] * len(parts(array))) for array in outputs]
        stages[w.ZEROS] = passes.along(ROWS, zeros * layout.has_entries)
        if layout.deferral:
            stages |= deferred_stages(layout, passes, program, values, matrix, probed)
            if layout.deferral.kind == "append" and not (self._problem.a.is_complex or self._problem.a.neg):
                shape = block_rows, min(BUFFER_LENGTH, self._problem.shape[-1])
                stages |= Shortcut(layout, passes, program, values).passes(probed, reduced, shape)
        return stages

    def _state(self, block_rows: int) -> Array:
        """A buffer for a block of whole rows, laid out as the state is."""
        columns = max(1, self._problem.shape[-1])
        steps = (1, block_rows) if self._layout.inner == ROWS else (columns, 1)
        state = self._passes.buffer(self._problem.arithmetic, steps, block_rows * columns)
        return state._replace(strides=tuple(state.steps[COLUMNS] * (k == w.COLUMN) for k in range(w.COORDINATES)))

    def _product(self) -> tuple[list[Pass], list[Value]]:
        """The pass that multiplies the factors, if there is one, and the parts of an element of their product."""
        layout, depth, count = self._layout, self._layout.depth or 0, 1 + self._problem.a.is_complex
        x_is_outer = layout.inner == COLUMNS
        if not self.is_deep:
            totals = [constant(0.0) for _ in range(count)]
            for k in range(depth):
                totals = with_term(totals, self._term(X, k), self._term(Y, k), x_is_outer, applied)
            return [], totals

        factors, conjugated = [layout.array(X), layout.array(Y)], [self._is_conjugated(X), self._is_conjugated(Y)]
        return self._passes.product(factors, conjugated, depth, PRODUCT_BLOCK[:: 1 if x_is_outer else -1], count)

    def _term(self, position: int, k: int) -> list[Value]:
        array = self._layout.array(position)
        real, *imaginary = parts(array._replace(offset=k * array.strides[w.DEPTH]))
        return [real, *(applied("neg", part) if self._is_conjugated(position) else part for part in imaginary)]

    def _is_conjugated(self, position: int) -> bool:
        return self._problem.x.conj if position == X else self._problem.y.conj != self._problem.conjugate
