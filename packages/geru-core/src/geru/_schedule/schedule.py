"""Which kernels a kind of call needs, and how its arguments reach them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from geru._base.positions import BETA, OUT
from geru._base.types import ITEMSIZES
from geru._math.lowering import Stored, imaginary_parts
from geru._math.program import inputs_of
from geru._ops.problem import Problem
from geru._ops.recipe import has_columns, lower, parse
from geru._protocol.backend import Config, Launch
from geru._protocol.target import Target
from geru._schedule.elementwise import BEST, Walks
from geru._schedule.lines import Lines
from geru._schedule.pieces import Cutter, Piece, Sizes
from geru._schedule.space import VECTOR_BYTES, Space
from geru._schedule.variant import Geometry, Variant
from geru._schedule.work import Block, Work

#: What tuning tries.
_BLOCKS = (Block(256, 2), Block(128, 2), Block(128, 4), Block(256, 4), Block(64, 4), Block(128, 8))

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

    @staticmethod
    def of(problem: Problem, target: Target) -> "Schedule":
        parsed, operands = parse(problem.recipe), problem.operands
        stored = (
            Stored(o.dtype, o.conj, o.neg, has_columns(parameter, o.shape)) if o else Stored(None)
            for parameter, o in zip(parsed.parameters, operands, strict=True)
        )
        program = lower(problem.recipe, tuple(stored))
        real = "float64" if problem.arithmetic in ("float64", "complex128") else "float32"
        # A beta of zero on the host saves reading `a`. One in memory is not worth waiting for.
        parts_of_beta = () if problem.beta else (BETA, len(operands) + 1)[: 1 + problem.a.is_complex]
        out = OUT if parsed.writes_matrix else None
        work = Work(real, program, out, parsed.row_outputs, parsed.index, parsed.store, parts_of_beta)
        by_lines = program.reductions or parsed.operation.batch_invariant
        return (_ByLines if by_lines else _Elementwise)(problem, work, target)

    @abstractmethod
    def best(self, shape: Sizes) -> tuple[dict[str, Block], str]:
        """The best guess of a block for each walk, with the best walk first; and the reason for that one."""

    @abstractmethod
    def _launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]: ...

    def configs(self, shape: Sizes) -> list[Config]:
        return [
            {"walk": walk, "threads": threads, "unroll": unroll}
            for walk, block in self.best(shape)[0].items()
            for threads, unroll in dict.fromkeys([block, *_BLOCKS])
        ]

    def launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        """The launch, which takes the arguments of the protocol, and the bytes of its workspace.

        `slots` is the length of the first axis of the matrix. No `config` means the first of `configs`.
        """
        launch, workspace = self._launch(shape, slots, config, bind)
        return (_in_parts(launch, self._in_parts) if self._in_parts else launch), workspace


def _block_of(config: Config) -> Block:
    return Block(int(config["threads"]), int(config["unroll"]))


class _Elementwise(Schedule):
    walks = frozenset(BEST)

    def __init__(self, problem: Problem, work: Work, target: Target) -> None:
        super().__init__(problem, work, target)
        self._cutter = Cutter(self._space, target.max_offset)
        self._known: dict[tuple[object, ...], Walks] = {}

    def _walks(self, piece: Piece) -> Walks:
        """Sizes change these only by merging axes, or by moving the start of a reversed one."""
        phases = tuple([origin % VECTOR_BYTES for origin in piece.origins]) if any(piece.origins) else piece.origins
        key = piece.axes, phases
        if (walks := self._known.get(key)) is None:
            walks = self._known[key] = Walks(Space(piece.axes, self._space.operands, phases), self.work, self._target)
        return walks

    def best(self, shape: Sizes) -> tuple[dict[str, Block], str]:
        pieces = self._cutter.pieces(shape)
        if not pieces:
            return {"flat": BEST["flat"]}, "the matrix is empty"
        (variant, _), reason = self._walks(pieces[0]).best(pieces[0].sizes)
        return {variant.walk: BEST[variant.walk]} | BEST, reason

    def _launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        pieces, launches = self._cutter.pieces(shape), []
        if config is None and len(pieces) > 1:  # all take the walk of the first
            config = self.configs(shape)[0]
        for piece in pieces:
            walks = self._walks(piece)
            if config is None:
                launch = bind(*walks.best(piece.sizes)[0])
            else:
                launch = bind(*getattr(walks, str(config["walk"]))(piece.sizes, _block_of(config)))
            launches.append(_moved(launch, piece.origins) if any(piece.origins) else launch)
        return launches[0] if len(launches) == 1 else _one_after_another(launches), 0


class _ByLines(Schedule):
    walks = frozenset({"lines"})

    def __init__(self, problem: Problem, work: Work, target: Target) -> None:
        super().__init__(problem, work, target)
        self._lines = Lines(self._space, problem.shape, work, target, parse(problem.recipe).operation.batch_invariant)

    def best(self, shape: Sizes) -> tuple[dict[str, Block], str]:
        return {"lines": self._lines.best_block(shape)}, self._lines.reason(shape)

    def _launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        if 0 in shape[:-1] or not self.work.program.main.results:
            return _one_after_another([]), 0
        block = _block_of(config) if config else self._lines.best_block(shape)
        launchables, partials = self._lines.launches(shape, block, slots)
        first, *finishing = (bind(*launchable) for launchable in launchables)
        outputs, length = self.work.line_outputs, float(shape[-1])
        added = (length,) * self._takes_length
        if not finishing:
            return (lambda *arguments: first(*arguments, *added)) if added else first, 0
        share = partials * ITEMSIZES[self.work.real]

        def launch(stream: int, *arguments: Any) -> None:
            *operands, workspace = arguments
            shares = range(workspace, workspace + share * len(outputs), share)
            for position, address in zip(outputs, shares, strict=True):
                operands[position] = address
            first(stream, *operands, *added)
            finishing[0](stream, *shares, *(arguments[position] for position in outputs), length)

        return launch, share * len(outputs)


def _one_after_another(launches: list[Launch]) -> Launch:
    def launch_all(*arguments: Any) -> None:
        for launch in launches:
            launch(*arguments)

    return launch_all


def _moved(launch: Launch, origins: tuple[int, ...]) -> Launch:
    def moved(stream: int, *operands: Any) -> None:
        launch(stream, *(value + origin if origin else value for value, origin in zip(operands, origins, strict=True)))

    return moved


def _in_parts(launch: Launch, positions: list[int]) -> Launch:
    """A kernel's numbers are real. An address is an int, whose real part is itself."""

    def alpha_and_beta(stream: int, a: int, x: int, y: int, alpha: Any, beta: Any, *rest: Any) -> None:
        launch(stream, a, x, y, alpha.real, beta.real, *rest, float(alpha.imag), float(beta.imag))

    def every_number(stream: int, *operands: Any) -> None:
        launch(stream, *[value.real for value in operands], *[float(operands[k].imag) for k in positions])

    return alpha_and_beta if len(positions) == 2 else every_number  # the first is quicker
