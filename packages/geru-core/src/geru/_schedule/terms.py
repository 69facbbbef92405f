"""A product with a small k as the sum of k outer products, for the kernels of the plain update.

The walk "product" keeps up only on matrices that fill its tiles, and needs a second launch to sum rows. The other walks
suit any size, and sum as they go. They take each column of the two factors as a vector of its own.
"""

import functools
import math
import operator
from dataclasses import replace
from typing import Any

from geru._base.positions import A, X, Y
from geru._math.pair import Pair
from geru._math.program import with_product
from geru._math.tape import Tape, Value, apply
from geru._ops.problem import Problem
from geru._ops.recipe import parse
from geru._protocol.backend import Config, Launch
from geru._protocol.target import Target
from geru._schedule.pieces import Sizes
from geru._schedule.repacking import Repacking, scattered_operands
from geru._schedule.schedule import Binder, Family, Schedule
from geru._schedule.space import VECTOR_BYTES, Space
from geru._schedule.work import Work


def _least_side(k: int) -> int:
    """From this side of the matrix on, the walk "product" takes fewer instructions. Each term costs more loads."""
    return 256 if k <= 4 else 16


class Terms(Schedule):
    """Takes the product apart for that `family` of kernels where that is faster, and otherwise leaves it `whole`.

    `copier` is as `Repacking` takes it.
    """

    def __init__(
        self,
        problem: Problem,
        space: Space,
        work: Work,
        target: Target,
        whole: Schedule,
        family: Family,
        copier: Family,
    ) -> None:
        super().__init__(problem, space, work, target)
        self._problem, self._whole, self.walks = problem, whole, whole.walks
        self._family, self._copier = family, copier
        #: The first columns stand where the factors did, and the others follow the last operand of the space. For
        #: each of those, this has the position of its factor and how many bytes into the factor it starts.
        self._columns = [
            (k, term * factor.strides[-1] * factor.itemsize)
            for term in range(1, problem.x.shape[-1])
            for k, factor in ((X, problem.x), (Y, problem.y))
        ]

    @functools.cached_property
    def _apart(self) -> Schedule:
        space, work = self._space, self.work
        for k, start in self._columns:
            factor = self._problem.x if k == X else self._problem.y
            misalignment = (factor.misalignment + start) % VECTOR_BYTES
            column = replace(factor, strides=space.strides[k], misalignment=misalignment)
            space = space.with_array(len(space.operands), column)
        work = replace(work, program=with_product(work.program, work.real, self._sum_of_terms))
        if self._has_batch_innermost and scattered_operands(space, work):
            terms = self._problem.x.shape[-1]
            return Repacking(self._problem, space, work, self._target, self._family, self._copier, terms)
        return self._family(self._problem, space, work, self._target)

    def _sum_of_terms(self, tape: Tape) -> list[Value]:
        x, y, first = self._problem.x, self._problem.y, len(self._space.operands)
        pairs = [(X, Y), *((k, k + 1) for k in range(first, first + len(self._columns), 2))]
        if not self._problem.a.is_complex:
            (p, q), *others = ((tape.record("input", i, 0), tape.record("input", j, 0)) for i, j in pairs)
            return [functools.reduce(lambda total, pair: apply("fma", *pair, total), others, p * q)]

        def read(k: int, is_complex: bool, conjugated: bool) -> Pair:
            imaginary = tape.record("input", k, 1) if is_complex else tape.record("const", 0.0)
            return Pair(tape.record("input", k, 0), -imaginary if conjugated else imaginary)

        conjugates_y = y.conj != parse(self._problem.recipe).operation.conjugates
        terms = (read(i, x.is_complex, x.conj) * read(j, y.is_complex, conjugates_y) for i, j in pairs)
        total = functools.reduce(operator.add, terms)
        return [total.re, total.im]

    @functools.cached_property
    def _has_batch_innermost(self) -> bool:
        """Whether a matrix that the call reads or writes has none of its own elements next to each other."""
        strides = ([abs(stride) or math.inf for stride in self._space.strides[k]] for k in self._space.matrices)
        return any(min(own) < min(own[-2:]) for own in strides)

    @functools.cached_property
    def _is_two_terms_on_ragged_rows(self) -> bool:
        """On such rows the walk "product" moves 16-bit elements singly, which costs more than a second term does."""
        space = self._space
        is_ragged = max(map(abs, space.strides[A][-2:])) % space.width != 0
        return self._problem.x.shape[-1] == 2 and space.itemsize == 2 and is_ragged

    def _schedule(self, shape: Sizes, config: Config | None = None) -> Schedule:
        if self.work.program.reductions:  # both then have the same configs
            is_apart = self._space.is_large(shape)
        elif config:
            is_apart = config["walk"] != "product"
        else:
            is_narrow = min(shape[-2:]) < _least_side(self._problem.x.shape[-1])
            is_awkward = is_narrow or self._has_batch_innermost or self._is_two_terms_on_ragged_rows
            is_apart = is_awkward and self._space.is_large(shape)
        return self._apart if is_apart else self._whole

    def configs(self, shape: Sizes) -> list[Config]:
        return self._schedule(shape).configs(shape)

    def reason(self, shape: Sizes) -> str:
        schedule = self._schedule(shape)
        return "k is small, so the product is taken apart; " * (schedule is not self._whole) + schedule.reason(shape)

    def bare_launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        schedule, first, columns = self._schedule(shape, config), len(self._space.operands), self._columns
        launch, workspace = schedule.bare_launch(shape, slots, config, bind)

        def launch_with_columns(stream: int, *given: Any) -> None:
            launch(stream, *given[:first], *[given[k] + start for k, start in columns], *given[first:])

        return launch if schedule is self._whole else launch_with_columns, workspace
