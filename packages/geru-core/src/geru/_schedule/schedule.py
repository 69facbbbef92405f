"""What a family of kernels must answer, so that a backend can launch it. `families.py` picks one for a call."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from geru._math.lowering import imaginary_parts
from geru._math.program import inputs_of
from geru._ops.problem import Problem
from geru._protocol.backend import Config, Launch
from geru._protocol.target import Target
from geru._schedule.launches import in_parts
from geru._schedule.pieces import Sizes
from geru._schedule.space import Space
from geru._schedule.variant import Geometry, Variant
from geru._schedule.work import Work

#: Gives the launch of one kernel at one size.
Binder = Callable[[Variant, Geometry], Launch]


class Schedule(ABC):
    """One family of kernels, for a problem's types, strides and alignments. Its methods take the sizes."""

    #: The walks that a backend must have.
    walks: frozenset[str]

    def __init__(self, problem: Problem, work: Work, target: Target) -> None:
        self.work, self._target = work, target
        # The lowering adds numbers after the operands: imaginary parts, or the length of a row.
        self._in_parts = imaginary_parts([not o for o in problem.operands]) if problem.a.is_complex else []
        self._takes_length = not self._in_parts and len(problem.operands) in inputs_of(work.program.finish)
        self._space = Space.of(problem, len(self._in_parts) + self._takes_length)

    @abstractmethod
    def configs(self, shape: Sizes) -> list[Config]:
        """What tuning tries, with the best guess first."""

    @abstractmethod
    def reason(self, shape: Sizes) -> str:
        """Why that is the best guess."""

    @abstractmethod
    def _launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]: ...

    def launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        """The launch, which takes the arguments of the protocol, and the bytes of its workspace.

        `slots` is the length of the first axis of the matrix. No `config` means the first of `configs`.
        """
        launch, workspace = self._launch(shape, slots, config, bind)
        return (in_parts(launch, self._in_parts) if self._in_parts else launch), workspace
