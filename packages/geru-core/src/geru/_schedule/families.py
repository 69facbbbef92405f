"""Which kernels a kind of call needs, and how its arguments reach them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from geru._base.positions import BETA, OUT, A, X
from geru._base.types import ITEMSIZES
from geru._math.lowering import SEVERAL
from geru._math.program import after_product, only_product
from geru._ops.problem import Problem, as_stored
from geru._ops.recipe import lower, parse
from geru._protocol.backend import Config, Launch
from geru._protocol.target import Target
from geru._schedule.elementwise import BEST, Walks
from geru._schedule.launches import moved, one_after_another
from geru._schedule.lines import Lines
from geru._schedule.pieces import Cutter, Piece, Sizes
from geru._schedule.product import Products
from geru._schedule.scans import Scans
from geru._schedule.schedule import Binder, Schedule
from geru._schedule.space import VECTOR_BYTES, Space, ceil_div, dense_like
from geru._schedule.strips import variations
from geru._schedule.work import Block, Work

#: What tuning tries.
_BLOCKS = (Block(256, 2), Block(128, 2), Block(128, 4), Block(256, 4), Block(64, 4), Block(128, 8))
_TUNED_IN_A_STRIP = ("threads", "width", "height", "tiles")
#: A product whose rows are summed is made in bands of at most this size, which the L2 cache holds.
BAND_BYTES = 16 << 20


def schedule_of(problem: Problem, target: Target) -> Schedule:
    parsed, operands = parse(problem.recipe), problem.operands
    described = as_stored(problem)
    program = lower(problem.recipe, described)
    real = "float64" if problem.arithmetic in ("float64", "complex128") else "float32"
    # A beta of zero on the host saves reading `a`. One in memory is not worth waiting for.
    parts_of_beta = () if problem.beta else (BETA, len(operands) + 1)[: 1 + problem.a.is_complex]
    out = OUT if parsed.writes_matrix else None
    work = Work(real, program, out, parsed.row_outputs, parsed.index, parsed.store, parts_of_beta)
    if parsed.has_tokens:
        return _ByTokens(problem, Work(real, program, None, parsed.row_outputs), target)
    if described[X].depth == SEVERAL:
        return (_ProductThenLines if program.reductions else _ByProducts)(problem, work, target)
    by_lines = program.reductions or parsed.operation.batch_invariant
    return (_ByLines if by_lines else _Elementwise)(problem, work, target)


def _configs_of(best: dict[str, Block]) -> list[Config]:
    return [
        {"walk": walk, "threads": threads, "unroll": unroll}
        for walk, block in best.items()
        for threads, unroll in dict.fromkeys([block, *_BLOCKS])
    ]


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

    def _best(self, shape: Sizes) -> tuple[str, str]:
        """The walk, and the reason for it."""
        pieces = self._cutter.pieces(shape)
        if not pieces:
            return "flat", "the matrix is empty"
        (variant, _), reason = self._walks(pieces[0]).best(pieces[0].sizes)
        return variant.walk, reason

    def configs(self, shape: Sizes) -> list[Config]:
        walk, _ = self._best(shape)
        return _configs_of({walk: BEST[walk]} | BEST)

    def reason(self, shape: Sizes) -> str:
        return self._best(shape)[1]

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
            launches.append(moved(launch, piece.origins) if any(piece.origins) else launch)
        return launches[0] if len(launches) == 1 else one_after_another(launches), 0


class _ByLines(Schedule):
    walks = frozenset({"lines"})

    def __init__(self, problem: Problem, work: Work, target: Target) -> None:
        super().__init__(problem, work, target)
        self._lines = Lines(self._space, problem.shape, work, target, parse(problem.recipe).operation.batch_invariant)

    def configs(self, shape: Sizes) -> list[Config]:
        return _configs_of({"lines": self._lines.best_block(shape)})

    def reason(self, shape: Sizes) -> str:
        return self._lines.reason(shape)

    def _launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        return self._by_lines(self._lines, shape, slots, config, bind)

    def _by_lines(
        self, lines: Lines, shape: Sizes, slots: int, config: Config | None, bind: Binder
    ) -> tuple[Launch, int]:
        if 0 in shape[:-1] or not self.work.program.main.results:
            return one_after_another([]), 0
        launchables, partials = lines.launches(shape, _block_of(config) if config else lines.best_block(shape), slots)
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


class _ByTokens(Schedule):
    walks = frozenset({"tokens"})

    def __init__(self, problem: Problem, work: Work, target: Target) -> None:
        super().__init__(problem, work, target)
        self._scans, self._operand_count = Scans(self._space, problem, work, target), len(problem.operands)

    def configs(self, shape: Sizes) -> list[Config]:
        warps = dict.fromkeys([self._target.window_warps, 1, 2, 4, 8] if self._scans.window else [])
        windows: list[Config] = [{"walk": "windows", "threads": count * self._target.warp} for count in warps]
        return windows + _configs_of({"tokens": self._scans.best_block(shape)})

    def reason(self, shape: Sizes) -> str:
        if self._scans.window:
            return "its vectors are 16-bit and a token has one decay, so tensor cores can take several tokens at once"
        return self._scans.reason(shape)

    def _launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        if 0 in shape[:-1]:
            return one_after_another([]), 0
        config = config or self.configs(shape)[0]
        if config["walk"] == "windows":
            return bind(*self._scans.by_windows(int(config["threads"]))), 0
        launchable, scratch_bytes = self._scans.by_tokens(_block_of(config))
        kernel, count = bind(*launchable), self._operand_count

        def with_scratch_last(stream: int, *arguments: Any) -> None:
            """Any imaginary parts come after the workspace, but the program has them straight after the operands."""
            kernel(stream, *arguments[:count], *arguments[count + 1 :], arguments[count])

        return with_scratch_last if scratch_bytes else kernel, scratch_bytes


class _ByProducts(Schedule):
    walks = frozenset({"product"})

    def __init__(self, problem: Problem, work: Work, target: Target) -> None:
        super().__init__(problem, work, target)
        self._products = Products(self._space, problem.shape, work, target, parse(problem.recipe).operation.conjugates)

    def configs(self, shape: Sizes) -> list[Config]:
        return [
            {"walk": "product"} | {name: getattr(strip, name) for name in _TUNED_IN_A_STRIP}
            for strip in variations(self._products.best(shape))
        ]

    def reason(self, shape: Sizes) -> str:
        return self._products.reason()

    def _launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        if 0 in shape:
            return one_after_another([]), 0
        strip = self._products.best(shape)
        if config:
            strip = strip._replace(**{name: int(config[name]) for name in _TUNED_IN_A_STRIP})  # type: ignore[arg-type]
        return bind(*self._products.launch(shape, strip)), 0


class _ProductThenLines(_ByLines):
    """For a product whose rows are summed. One launch leaves a band of it in the workspace, and the next reads that."""

    walks = frozenset({"product", "lines"})

    def __init__(self, problem: Problem, work: Work, target: Target) -> None:
        super().__init__(problem, replace(work, program=after_product(work.program, X)), target)
        self._operand_count = len(problem.operands)

    def _launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        bands = list(self._bands(shape, self._space.origins))
        by_shape = {own: self._band(own, config, bind) for own in dict(bands)}
        launches = [moved(by_shape[own][0], (*origins[: self._operand_count], 0)) for own, origins in bands]
        return one_after_another(launches), max(workspace for _, workspace in by_shape.values())

    def _bands(self, shape: Sizes, origins: tuple[int, ...]) -> Iterator[tuple[Sizes, tuple[int, ...]]]:
        """The shape and the origins of each. Rows stay whole, and batch axes are cut first."""
        axes = [d for d, size in enumerate(shape[:-1]) if size > 1]
        if not axes or math.prod(shape) * ITEMSIZES[self.work.real] <= BAND_BYTES:
            yield shape, origins
            return
        d = axes[0]
        half = shape[d] // 32 * 16 or shape[d] // 2
        for start, size in ((0, half), (half, shape[d] - half)):
            yield from self._bands((*shape[:d], size, *shape[d + 1 :]), self._space.moved(origins, d, start))

    def _band(self, shape: Sizes, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        """Its launch always takes a workspace. The second kernel finds the product in the place of `X`."""
        product = dense_like(self._space.strides[OUT], shape, self.work.real)
        size = ceil_div(max(1, math.prod(shape)) * product.itemsize, VECTOR_BYTES) * VECTOR_BYTES
        multiply = one_after_another([])
        if 0 not in shape:
            space, work = self._space.with_array(A, product).with_array(OUT, product), self.work
            products = Products(space, shape, Work(work.real, only_product(), OUT), self._target, conjugates=False)
            multiply = bind(*products.launch(shape, products.best(shape)))
        lines = Lines(self._space.with_array(X, product), shape, self.work, self._target)
        finish, partials = self._by_lines(lines, shape, 0, config, bind)
        length = (0.0,) * self._takes_length

        def launch(stream: int, a: int, x: int, y: int, alpha: Any, beta: Any, out: int, *rest: Any) -> None:
            *extras, workspace = rest
            multiply(stream, workspace, x, y, alpha, beta, workspace, *extras, *length)
            finish(stream, a, workspace, y, alpha, beta, out, *extras, *[workspace + size] * bool(partials))

        return launch, size + partials
