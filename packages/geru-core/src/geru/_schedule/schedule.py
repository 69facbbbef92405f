"""What a family of kernels must answer, so that a backend can launch it. `families.py` picks one for a call."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from geru._math.lowering import imaginary_parts
from geru._math.program import Program, inputs_of
from geru._ops.problem import Problem
from geru._protocol.backend import Config, Launch
from geru._protocol.target import Target
from geru._schedule.launches import in_parts, with_length, workspace_last
from geru._schedule.pieces import Sizes
from geru._schedule.space import Space
from geru._schedule.variant import Geometry, Variant
from geru._schedule.work import Work

#: Gives the launch of one kernel at one size.
Binder = Callable[[Variant, Geometry], Launch]


def _in_parts(problem: Problem) -> list[int]:
    return imaginary_parts([not operand for operand in problem.operands]) if problem.a.is_complex else []


def space_of(problem: Problem, program: Program) -> Space:
    """The problem's space, with the numbers that lowering adds after the operands: imaginary parts, or a row length."""
    return Space.of(problem, len(_in_parts(problem)) or int(len(problem.operands) in inputs_of(program.finish)))


class Schedule(ABC):
    """One family of kernels, for a problem's types, strides and alignments. Its methods take the sizes."""

    def __init__(self, problem: Problem, space: Space, work: Work, target: Target) -> None:
        self.work, self._space, self._target = work, space, target
        self._operand_count, self._in_parts = len(problem.operands), _in_parts(problem)
        self._takes_length = not self._in_parts and len(space.operands) > self._operand_count

    @abstractmethod
    def configs(self, shape: Sizes) -> list[Config]:
        """What tuning tries, with the best guess first."""

    @abstractmethod
    def reason(self, shape: Sizes) -> str:
        """Why the first of `configs` is the best guess."""

    @abstractmethod
    def bare_launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        """As `launch`, but it takes an argument for each operand of the space, and then any workspace."""

    def launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        """The launch, which takes the arguments of the protocol, and the bytes of its workspace.

        `slots` is the length of the first axis of the matrix. No `config` means the first of `configs`.
        """
        launch, workspace = self.bare_launch(shape, slots, config, bind)
        if workspace and (self._in_parts or self._takes_length):
            launch = workspace_last(launch, self._operand_count)
        if self._in_parts:
            launch = in_parts(launch, self._in_parts)
        return (with_length(launch, float(shape[-1])) if self._takes_length else launch), workspace


#: Makes the schedule of one family of kernels.
Family = Callable[[Problem, Space, Work, Target], Schedule]
