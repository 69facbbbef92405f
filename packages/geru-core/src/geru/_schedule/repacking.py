"""Copying a small operand into the layout of the matrix first, if its elements are scattered.

A `y` that is a column of another matrix is an example, as are `x` and `y` if the batch axis of `A` is innermost. Every
block would gather such an operand again, and fetch a whole sector of the cache for each element.
"""

import math

from geru._base.bounded import Bounded
from geru._base.positions import OUT, A
from geru._base.types import real_of
from geru._math.program import inputs_of, only_copy
from geru._ops.problem import Operand, Problem
from geru._protocol.backend import Config, Launch
from geru._protocol.target import Target
from geru._schedule.launches import in_workspace, one_after_another
from geru._schedule.pieces import Sizes
from geru._schedule.schedule import Binder, Family, Schedule
from geru._schedule.space import Space, bytes_of, dense_like
from geru._schedule.work import Work

#: The copy moves an operand twice more, which pays only if the call uses each element this often.
LEAST_USES = 8
#: Elements that are at most this far apart still share their sectors well enough.
NEAR = 2


def scattered_operands(space: Space, work: Work) -> list[int]:
    """The inputs that are broadcast along some axis, and whose elements lie apart on the finest axis of `out`."""
    axes = sorted((axis for axis in space.axes if axis[OUT]), key=lambda axis: abs(axis[OUT]))
    inputs = inputs_of(work.program.main) if axes else ()
    return [k for k in inputs if k != A and abs(axes[0][k]) > NEAR and not all(axis[k] for axis in axes)]


class Repacking(Schedule):
    """A family of kernels, for a problem that has such operands. `copier` is the one for elementwise calls."""

    def __init__(
        self, problem: Problem, space: Space, work: Work, target: Target, family: Family, copier: Family
    ) -> None:
        super().__init__(problem, space, work, target)
        self._problem, self._family, self._copier = problem, family, copier
        self._scattered, self._as_given = scattered_operands(space, work), family(problem, space, work, target)
        self._latest: Bounded[Sizes, Schedule] = Bounded(1)

    def _copies(self, shape: Sizes) -> dict[int, Operand]:
        """By position, the layouts of the copies that are worth making."""
        copies, space, count = {}, self._space, math.prod(shape)
        for k in self._scattered if space.is_large(shape) else ():
            own = tuple(size if stride else 1 for size, stride in zip(shape, space.strides[k], strict=True))
            if count >= LEAST_USES * math.prod(own):
                copies[k] = dense_like(space.strides[OUT], own, space.operands[k].dtype)  # type: ignore[union-attr]
        return copies

    def _schedule(self, shape: Sizes) -> Schedule:
        """The schedule of the launch that reads the copies."""
        if not (copies := self._copies(shape)):
            return self._as_given
        if (schedule := self._latest.get(shape)) is None:
            space = self._space
            for k, copy in copies.items():
                space = space.with_array(k, copy)
            schedule = self._latest.put(shape, self._family(self._problem, space, self.work, self._target))
        return schedule

    def configs(self, shape: Sizes) -> list[Config]:
        return self._schedule(shape).configs(shape)

    def reason(self, shape: Sizes) -> str:
        copied = "scattered operands are first copied into the layout of the matrix; " * bool(self._copies(shape))
        return copied + self._schedule(shape).reason(shape)

    def bare_launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        launches, offsets, size = [], {}, 0
        for k, copy in self._copies(shape).items():
            launches.append(self._copying(k, copy, size, bind))
            offsets[k], size = size, size + bytes_of(copy)
        launch, workspace = self._schedule(shape).bare_launch(shape, slots, config, bind)
        if not offsets:
            return launch, workspace
        own = {len(self._space.operands): size} if workspace else {}
        return one_after_another([*launches, in_workspace(launch, offsets | own)]), size + workspace

    def _copying(self, k: int, copy: Operand, offset: int, bind: Binder) -> Launch:
        """A copy is an elementwise call with the operand for its matrix, and numbers where the vectors would be."""
        source = self._space.operands[k]
        axes = tuple((axis[k], *[0] * (OUT - 1), own) for axis, own in zip(self._space.axes, copy.strides, strict=True))
        space = Space(axes, (source, *[None] * (OUT - 1), copy), (0,) * (OUT + 1))
        work = Work(real_of(copy.dtype), only_copy(1 + copy.is_complex), OUT)
        launch, _ = self._copier(self._problem, space, work, self._target).bare_launch(copy.shape, 0, None, bind)
        numbers = (0.0,) * (OUT - 1)
        return lambda stream, *arguments: launch(stream, arguments[k], *numbers, arguments[-1] + offset)
