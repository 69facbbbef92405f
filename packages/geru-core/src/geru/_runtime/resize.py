"""A new size of a known kind, as in each step of a factorisation, without validating or choosing again."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from geru._base.positions import OUT, A
from geru._ops import rules
from geru._ops.operation import FRESH
from geru._ops.problem import contiguous
from geru._ops.recipe import Shape, lined_up
from geru._runtime import tuned
from geru._runtime.choice import BEST_GUESS
from geru._runtime.overlap import Aliasing
from geru._runtime.prepared import Kind, Prepared
from geru._runtime.validate import as_number

#: The sizes are `(..., m, n)` and the length of the matrix's own first axis. After them come the k of any factors,
#: which is the same for a whole kind, and a 1.
_DEPTH, _ONE = -2, -1


class _Shapes:
    """The shape rules at other sizes. A call passes if its operands broadcast just as those of the first one did."""

    def __init__(self, kind: Kind) -> None:
        problem, form, rank = kind.problem, kind.form, len(kind.problem.shape)
        self._is_one = [size == 1 for size in (*problem.shape, problem.a.shape[0])]
        self._depth = problem.x.shape[-1] if kind.parsed.has_factors else 1
        #: For each array, its position and which of the sizes each of its axes has.
        self._axes: list[tuple[int, list[int]]] = []
        for k, (parameter, operand) in enumerate(zip(kind.parsed.parameters, problem.operands, strict=True)):
            if operand and k not in (A, OUT):
                spread = lined_up(parameter, tuple(range(len(operand.shape))), rank, -1)
                own = [spread.index(d) if d in spread else _DEPTH for d in range(len(operand.shape))]
                self._axes.append((k, [_ONE if n == 1 else d for d, n in zip(own, operand.shape, strict=True)]))
        #: The positions of the caller's other arrays. One array at two positions must fit both.
        self._checked = [k for k, first in enumerate(form.firsts) if first in kind.given and k != A]
        if form.in_place:
            self._checked.remove(OUT)
        outputs = ((k, problem.operands[k]) for k in kind.parsed.written if k not in form.fresh)
        self._outputs = [(k, rules.finest_first(operand)) for k, operand in outputs if operand]
        #: A new result is contiguous, so its strides change with its size. The launch has those of the first call.
        self._results = [(k, operand) for k in form.fresh if (operand := problem.operands[k])]

    def of(self, operands: Sequence[Any], shape: Shape, matrix: Shape) -> list[Any] | None:
        """The shape of each operand, if the call passes."""
        sizes = (*shape, matrix[0], self._depth, 1)
        if 0 in sizes or [size == 1 for size in sizes[:_DEPTH]] != self._is_one:
            return None
        shapes: list[Any] = [matrix] * len(operands)  # nothing reads those of numbers
        for k, axes in self._axes:
            shapes[k] = tuple([sizes[d] for d in axes])
        for k in self._checked:
            if operands[k].shape != shapes[k]:
                return None
        for k, strides in self._outputs:
            if not rules.elements_are_distinct(strides, shapes[k]):
                return None
        for k, first in self._results:
            if contiguous(shapes[k], first.dtype).strides != first.strides:
                return None
        return shapes


class Resizer:
    """What the one call that was validated proves for its whole kind, and what must be checked at each size."""

    def __init__(self, kind: Kind, matches: Callable[..., bool]) -> None:
        problem, form = kind.problem, kind.form
        self._kind, self._matches = kind, matches
        self.misalignment = problem.a.misalignment
        #: The operands that are no array of their own: what each must be, or the position of the array that it repeats.
        self._markers = [(k, FRESH) for k in form.fresh] + [(OUT, None)] * form.in_place
        self._repeats = [
            (k, first) for k, first in enumerate(form.firsts) if k != first and (k, None) not in self._markers
        ]
        self._config = None if kind.choice.origin == BEST_GUESS else kind.choice.config
        #: A tuning result may change the choice from one bucket to the next.
        self._bucket = tuned.sizes_in_bucket(problem, problem.shape) if tuned.records(tuned.folder()) else None
        #: Made when first needed, as many kinds are seen at one size only.
        self._shapes: _Shapes | None = None
        #: The latest sizes that were given a proof of their own that nothing overlaps, and that proof.
        self._proved: tuple[Shape, Aliasing] | None = None

    @staticmethod
    def of(kind: Kind, operands: Sequence[Any]) -> "Resizer | None":
        """None if other sizes must go the whole way."""
        problem, choice = kind.problem, kind.choice
        shapes = {k: operand.shape for k, operand in enumerate(problem.operands) if operand}
        may_become_ambiguous = any(
            parameter.scale and len(shape) == len(problem.shape) - 2 > 0
            for parameter, shape in rules.argument_shapes(kind.parsed, shapes)
        )
        if (
            not (choice.compiled.resize and choice.holds_for_any_size)
            or may_become_ambiguous
            or kind.parsed.has_tokens
            or 0 in (*problem.shape, *problem.a.shape)
        ):
            return None
        matches = kind.adapter.kind_matcher(kind.arrays_among(operands))
        return Resizer(kind, matches) if matches else None

    def misalignment_of(self, operands: Sequence[Any]) -> int | None:
        """The address of the matrix modulo 16; or None, unless the arrays have this kind's types and strides."""
        kind = self._kind
        return kind.adapter.address(operands[A]) & 15 if self._matches(*kind.arrays_among(operands)) else None

    def prepare(self, operands: Sequence[Any], only_for_shortcut: bool) -> Prepared | None:
        """The prepared call, for operands that passed `misalignment_of`.

        None if they are of another kind after all, or are invalid, or if their kernel is not loaded yet.
        """
        kind = self._kind
        if not self._is_alike_otherwise(operands):
            return None
        matrix, index = tuple(operands[A].shape), kind.parsed.index
        shape = matrix if index is None else (*operands[index].shape, *matrix[1:])
        self._shapes = self._shapes or _Shapes(kind)
        shapes = self._shapes.of(operands, shape, matrix)
        if shapes is None or (self._bucket and tuned.sizes_in_bucket(kind.problem, shape) != self._bucket):
            return None
        resized = kind.choice.compiled.resize(shape, matrix[0], self._config)  # type: ignore[misc]
        if resized is None:
            return None
        aliasing = self._aliasing((matrix[0], *shape), shapes) if only_for_shortcut else Aliasing(kind.watch, shapes)
        return Prepared(kind, shape, aliasing, resized[0], resized[1], operands)

    def _aliasing(self, sizes: Shape, shapes: Sequence[Shape]) -> Aliasing:
        """Interleaved views that shrink, as in a factorisation, share the proof of a larger size.

        That may see an overlap where there is none, so it will do only for a shortcut, which then declines the call.
        """
        proved = self._proved
        if not (proved and proved[1].harmless and all(map(operator.le, sizes, proved[0]))):
            proved = self._proved = sizes, Aliasing(self._kind.watch, shapes)
        return proved[1]

    def _is_alike_otherwise(self, operands: Sequence[Any]) -> bool:
        kind, address = self._kind, self._kind.adapter.address
        for k, misalignment in kind.form.arrays:
            if address(operands[k]) & 15 != misalignment:
                return False
        for k, wanted in kind.form.numbers:
            if (
                type(operands[k]) is not wanted
                and type(as_number(kind.parsed.roles[k].name, operands[k])) is not wanted
            ):
                return False
        for k, marker in self._markers:
            if operands[k] is not marker:
                return False
        return not self._repeats or all(operands[k] is operands[first] for k, first in self._repeats)
