"""The launches of a call with sums. A few long lines are cut into segments, so that every multiprocessor has work.

The blocks of one launch cannot wait for each other. So each leaves its totals in the workspace, and another launch
combines those. A step uses some sums before it can go on, and then has such a pair of launches for each of its passes.
"""

from dataclasses import replace
from typing import NamedTuple

from geru._base.bounded import Bounded
from geru._base.positions import A
from geru._math.program import inputs_of, only_finish, passes_apart, without_finish
from geru._ops.problem import Operand, contiguous
from geru._protocol.backend import Launch
from geru._protocol.target import Target
from geru._schedule.launches import in_workspace, one_after_another, picking
from geru._schedule.lines import Lines
from geru._schedule.pieces import Sizes
from geru._schedule.schedule import Binder
from geru._schedule.space import Space, bytes_of, dense_like, power_of_two
from geru._schedule.work import Block, Work

#: How many layouts of the workspace are kept for a kind of call.
_KEPT = 16


def _with_room(shape: Sizes, per_row: int) -> Sizes:
    """The shape of an array with `per_row` values for each row. It is rounded up, so that one serves many sizes."""
    return (*shape[:-2], power_of_two(shape[-2]), power_of_two(per_row))


def _with_arrays(space: Space, arrays: list[Operand]) -> tuple[Space, dict[int, int], int]:
    """The space with the arrays as more operands; by position, their offsets in the workspace; and their bytes."""
    offsets, size = {}, 0
    for position, array in enumerate(arrays, len(space.operands)):
        space, offsets[position] = space.with_array(position, array), size
        size += bytes_of(array)
    return space, offsets, size


class _Cut(NamedTuple):
    """A pass in two launches."""

    first: Lines
    finishing: Lines
    #: Which of the first launch's operands the second takes.
    positions: list[int]
    offsets: dict[int, int]
    workspace: int


class Passes:
    """For one space, whose last axis is the one to reduce, and any sizes that have the same axes of length 1."""

    def __init__(self, space: Space, shape: Sizes, work: Work, target: Target, batch_invariant: bool = False) -> None:
        self._space, self._work, self._target, self._batch_invariant = space, work, target, batch_invariant
        self.lines = Lines(space, shape, work, target, batch_invariant)
        self._cuts: Bounded[Sizes, _Cut] = Bounded(_KEPT)
        self._apart: Bounded[Sizes, _Apart] = Bounded(_KEPT)

    def launch(self, shape: Sizes, block: Block, slots: int, bind: Binder) -> tuple[Launch, int]:
        """The launch, and the bytes of its workspace. It takes the operands of the space, and then any workspace."""
        program, segments = self._work.program, self.lines.segments(shape, block)
        if segments > 1 and (program.norms.results or program.probe.results):
            room = _with_room(shape, 1)
            apart = self._apart.get(room) or self._apart.put(room, _Apart(self._space, shape, self._work, self._target))
            return apart.launch(shape, block, slots, bind)
        if segments == 1 or not program.reductions:
            return bind(*self.lines.launch(shape, block, slots, segments)), 0

        room, totals = _with_room(shape, segments), (*shape[:-1], segments)
        cut = self._cuts.get(room) or self._cuts.put(room, self._cut(shape, room))
        first = bind(*cut.first.launch(shape, block, slots, segments))
        finishing = bind(*cut.finishing.launch(totals, cut.finishing.best_block(totals), slots))
        return in_workspace(one_after_another([first, picking(finishing, cut.positions)]), cut.offsets), cut.workspace

    def _cut(self, shape: Sizes, room: Sizes) -> _Cut:
        work, program = self._work, self._work.program
        partial = contiguous(room, work.real)
        if room[-2] > room[-1]:  # the longer axis is the finer, for whole lines of the cache in both launches
            partial = dense_like((*reversed(range(2, len(room))), 0, 1), room, work.real)
        space, offsets, workspace = _with_arrays(self._space, [partial] * len(program.reductions))
        first = replace(work, program=without_finish(program), line_outputs=tuple(offsets))

        # The sums of a padding entry are zeros. Only a finish that adds to them needs to know which entries those are.
        index = [work.index] if work.index is not None and inputs_of(program.finish) else []
        positions = [*offsets, *inputs_of(program.finish), *work.line_outputs, *index]
        finishing = Work(
            work.real,
            only_finish(program, positions),
            out=None,
            line_outputs=tuple(map(positions.index, work.line_outputs)),
            index=len(positions) - 1 if index else None,
            is_pooled=False,
        )
        return _Cut(
            Lines(space, shape, first, self._target, self._batch_invariant),
            Lines(space.only(positions), room, finishing, self._target, self._batch_invariant),
            positions,
            offsets,
            workspace,
        )


class _Apart:
    """A step whose passes are launched one by one. The totals of the first two go through the workspace."""

    def __init__(self, space: Space, shape: Sizes, work: Work, target: Target) -> None:
        program, first = work.program, len(space.operands)
        norms = [contiguous((*shape[:-2], 1, 1), work.real)] * len(program.norm_reductions)
        probed = [contiguous(_with_room(shape, 1), work.real)] * len(program.probe_reductions)
        space, self._offsets, self._size = _with_arrays(space, norms + probed)
        totals, (of_norms, of_probe, of_main) = tuple(self._offsets), passes_apart(program, first)

        #: Each pass, and whether it takes all rows. A norm is the same for every row, so its pass takes one.
        self._passes: list[tuple[Passes, bool]] = []
        if norms:
            unread = space.with_array(A, contiguous((1,) * len(shape), work.real))
            own = Work(work.real, of_norms, None, totals[: len(norms)])
            self._passes.append((Passes(unread, _one_row(shape), own, target, batch_invariant=True), False))
        if probed:
            own = replace(work, program=of_probe, out=None, store=None, line_outputs=totals[len(norms) :])
            self._passes.append((Passes(space, shape, own, target, batch_invariant=True), True))
        self._passes.append((Passes(space, shape, replace(work, program=of_main), target, batch_invariant=True), True))

    def launch(self, shape: Sizes, block: Block, slots: int, bind: Binder) -> tuple[Launch, int]:
        launches, most = [], 0
        for passes, takes_all_rows in self._passes:
            launch, workspace = passes.launch(shape if takes_all_rows else _one_row(shape), block, slots, bind)
            own = {max(self._offsets) + 1: self._size} if workspace else {}
            launches.append(in_workspace(launch, self._offsets | own))
            most = max(most, workspace)
        return one_after_another(launches), self._size + most


def _one_row(shape: Sizes) -> Sizes:
    return (*shape[:-2], 1, shape[-1])
