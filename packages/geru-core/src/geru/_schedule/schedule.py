"""Which kernels a problem needs, and how a call's arguments reach them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from geru._math.program import Stored, lower
from geru._ops.problem import ITEMSIZES, Problem
from geru._ops.recipe import BETA, OUT, A, is_indexed, written_by
from geru._protocol.backend import Config, Launch
from geru._schedule.lines import Lines
from geru._schedule.space import Space
from geru._schedule.variant import Geometry, Variant
from geru._schedule.walks import Walks

# (threads, turns per thread): what tuning tries.
_BLOCKS = ((256, 2), (128, 2), (128, 4), (256, 4), (64, 4), (128, 8))
# The best guesses, from sweeps on an H100 and an H200. `Lines` has its own.
_BEST = {"tiles": (256, 2), "flat": (128, 2)}

Launcher = Callable[[Variant, Geometry], Launch]


class Schedule:
    def __init__(self, problem: Problem, prefetch_bytes: int = 0) -> None:
        self._problem, self._prefetch_bytes = problem, prefetch_bytes
        stored = tuple(Stored(o.dtype, o.conj, o.neg) if o else Stored(None) for o in problem.operands)
        program = lower(problem.recipe, stored)
        self._real = "float64" if problem.arithmetic in ("float64", "complex128") else "float32"
        self._arithmetic: dict[str, Any] = {"real": self._real, "program": program}
        self._by_lines = bool(program.reductions) or "step" in problem.features
        # The numbers that the lowering adds: two imaginary parts, or the length of a row.
        self._has_length = "reduce_mean" in problem.recipe
        self._space = Space.of(problem, 2 if problem.a.is_complex else self._has_length)

    def configs(self) -> list[Config]:
        if self._by_lines:
            best = {"lines": self._lines().best_block}
        else:
            piece = next(self._space.pieces(), None)
            walks = Walks(piece, **self._arithmetic).ranked(*_BEST["tiles"]) if piece else ["flat"]
            best = {walk: _BEST[walk] for walk in walks}
        return [
            {"walk": walk, "threads": threads, "unroll": unroll}
            for walk, block in best.items()
            for threads, unroll in dict.fromkeys([block, *_BLOCKS])
        ]

    def launch(self, config: Config, launcher: Launcher) -> tuple[Launch, int]:
        """The launch, which takes the arguments of the protocol, and the bytes of its workspace."""
        block, problem = (int(config["threads"]), int(config["unroll"])), self._problem

        def sparing(variant: Variant, geometry: Geometry) -> Launch:
            """A beta of zero on the host saves reading `a`. One in memory is not worth waiting for."""
            if problem.beta is None and variant.out is not None:
                parts = (BETA, len(problem.operands) + 1)[: 1 + problem.a.is_complex]
                variant = replace(variant, slots=(replace(variant.slots[A], scaled_by=parts), *variant.slots[1:]))
            return launcher(variant, geometry)

        if self._by_lines:
            launch, workspace = self._launch_lines(block, sparing)
        else:
            walks = ((piece, Walks(piece, **self._arithmetic)) for piece in self._space.pieces())
            launches = [_moved(sparing(*getattr(w, str(config["walk"]))(*block)), p.origins) for p, w in walks]
            launch, workspace = _in_turn(launches), 0
        return (_in_parts(launch) if problem.a.is_complex else launch), workspace

    def _lines(self) -> Lines:
        problem = self._problem
        index = len(problem.operands) - 1 if is_indexed(problem.recipe) else None
        slots = {"out": OUT, "line_outputs": written_by(problem.recipe)[1:], "index": index}
        return Lines(self._space, "step" in problem.features, self._prefetch_bytes, **slots, **self._arithmetic)

    def _launch_lines(self, block: tuple[int, int], launcher: Launcher) -> tuple[Launch, int]:
        problem = self._problem
        if 0 in problem.shape[:-1]:
            return _in_turn([]), 0
        outputs, length = written_by(problem.recipe)[1:], float(problem.shape[-1])
        launches, partials = self._lines().launches(*block, pool=problem.a.shape[0])
        first, *finishing = (launcher(*launch) for launch in launches)
        added = (length,) * self._has_length
        if not finishing:
            return (lambda *arguments: first(*arguments, *added)) if added else first, 0
        share = partials * ITEMSIZES[self._real]

        def launch(stream: int, *arguments: Any) -> None:
            *slots, workspace = arguments
            shares = range(workspace, workspace + share * len(outputs), share)
            for position, address in zip(outputs, shares, strict=True):
                slots[position] = address
            first(stream, *slots, *added)
            finishing[0](stream, *shares, *(arguments[position] for position in outputs), length)

        return launch, share * len(outputs)


def _in_turn(launches: list[Launch]) -> Launch:
    def launch_all(*arguments: Any) -> None:
        for launch in launches:
            launch(*arguments)

    return launches[0] if len(launches) == 1 else launch_all


def _moved(launch: Launch, origins: tuple[int, ...]) -> Launch:
    def moved(stream: int, *slots: Any) -> None:
        launch(stream, *(slot + origin if origin else slot for slot, origin in zip(slots, origins, strict=True)))

    return moved if any(origins) else launch


def _in_parts(launch: Launch) -> Launch:
    """Slots are real. An address is an int, whose real part is itself."""

    def in_parts(stream: int, a: int, x: int, y: int, alpha: Any, beta: Any, *rest: Any) -> None:
        launch(stream, a, x, y, alpha.real, beta.real, *rest, float(alpha.imag), float(beta.imag))

    return in_parts
