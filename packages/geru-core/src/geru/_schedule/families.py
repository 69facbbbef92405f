"""Which kernels a kind of call needs, and how its arguments reach them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from geru._base.positions import BETA, OUT, A, X
from geru._base.types import ITEMSIZES, real_of
from geru._math.lowering import SEVERAL
from geru._math.program import after_product, only_product
from geru._ops.problem import Problem, as_stored
from geru._ops.recipe import lower, parse
from geru._protocol.backend import Config, Launch
from geru._protocol.target import Target
from geru._schedule.elementwise import BEST, Walks
from geru._schedule.launches import in_workspace, moved, one_after_another
from geru._schedule.pieces import Cutter, Piece, Sizes
from geru._schedule.product import Products
from geru._schedule.repacking import Repacking, scattered_operands
from geru._schedule.scans import Scans
from geru._schedule.schedule import Binder, Schedule, space_of
from geru._schedule.segments import Passes
from geru._schedule.space import VECTOR_BYTES, Space, aligned_half, bytes_of, dense_like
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
    real = real_of(problem.a.dtype)
    # A beta of zero on the host saves reading `a`. One in memory is not worth waiting for.
    parts_of_beta = () if problem.beta else (BETA, len(operands) + 1)[: 1 + problem.a.is_complex]
    out = OUT if parsed.writes_matrix else None
    work = Work(real, program, out, parsed.row_outputs, parsed.index, parsed.store, parts_of_beta)
    space = space_of(problem, program)
    if parsed.has_tokens:
        return _ByTokens(problem, space, Work(real, program, None, parsed.row_outputs), target)
    if described[X].depth == SEVERAL:
        return (_ProductThenLines if program.reductions else _ByProducts)(problem, space, work, target)
    if parsed.operation.batch_invariant:
        return _ByLines(problem, space, work, target)
    family = _ByLines if program.reductions else _Elementwise
    if scattered_operands(space, work):
        return Repacking(problem, space, work, target, family, copier=_Elementwise)
    return family(problem, space, work, target)


def _configs_of(best: dict[str, Block]) -> list[Config]:
    return [
        {"walk": walk, "threads": threads, "unroll": unroll}
        for walk, block in best.items()
        for threads, unroll in dict.fromkeys([block, *_BLOCKS])
    ]


def _block_of(config: Config) -> Block:
    return Block(int(config["threads"]), int(config["unroll"]))


class _Elementwise(Schedule):
    def __init__(self, problem: Problem, space: Space, work: Work, target: Target) -> None:
        super().__init__(problem, space, work, target)
        self._cutter = Cutter(self._space, target.max_offset)
        self._known: dict[tuple[object, ...], Walks] = {}

    def _walks(self, piece: Piece) -> Walks:
        """Walks are kept, as sizes change them only by merging axes, or by moving the start of a reversed axis."""
        phases = tuple([origin % VECTOR_BYTES for origin in piece.origins]) if any(piece.origins) else piece.origins
        key = piece.axes, phases
        if (walks := self._known.get(key)) is None:
            walks = self._known[key] = Walks(Space(piece.axes, self._space.operands, phases), self.work, self._target)
        return walks

    def _best(self, shape: Sizes) -> tuple[str, Block, str]:
        """The walk, its block, and the reason for them."""
        pieces = self._cutter.pieces(shape)
        if not pieces:
            return "flat", BEST["flat"], "the matrix is empty"
        (variant, _), block, reason = self._walks(pieces[0]).best(pieces[0].sizes)
        return variant.walk, block, reason

    def configs(self, shape: Sizes) -> list[Config]:
        walk, block, _ = self._best(shape)
        return _configs_of({walk: block} | {other: own for other, own in BEST.items() if other != walk})

    def reason(self, shape: Sizes) -> str:
        return self._best(shape)[2]

    def bare_launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        pieces, launches = self._cutter.pieces(shape), []
        if config is None and len(pieces) > 1:  # all take the walk of the first
            config = self.configs(shape)[0]
        for piece in pieces:
            walks = self._walks(piece)
            if config is None:
                launch = bind(*walks.best(piece.sizes)[0])
            else:
                launch = bind(*getattr(walks, str(config["walk"]))(piece.sizes, _block_of(config)))
            launches.append(moved(launch, piece.origins))
        return one_after_another(launches), 0


class _ByLines(Schedule):
    def __init__(self, problem: Problem, space: Space, work: Work, target: Target) -> None:
        super().__init__(problem, space, work, target)
        self._passes = Passes(self._space, problem.shape, work, target, parse(problem.recipe).operation.batch_invariant)

    def configs(self, shape: Sizes) -> list[Config]:
        return _configs_of({"lines": self._passes.lines.best_block(shape)})

    def reason(self, shape: Sizes) -> str:
        return self._passes.lines.reason(shape)

    def bare_launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        return self._by_lines(self._passes, shape, slots, config, bind)

    def _by_lines(
        self, passes: Passes, shape: Sizes, slots: int, config: Config | None, bind: Binder
    ) -> tuple[Launch, int]:
        if 0 in shape[:-1] or not self.work.program.main.results:
            return one_after_another([]), 0
        return passes.launch(shape, _block_of(config) if config else passes.lines.best_block(shape), slots, bind)


class _ByTokens(Schedule):
    def __init__(self, problem: Problem, space: Space, work: Work, target: Target) -> None:
        super().__init__(problem, space, work, target)
        self._scans = Scans(self._space, problem, work, target)

    def configs(self, shape: Sizes) -> list[Config]:
        warps = dict.fromkeys([self._target.window_warps, 1, 2, 4, 8] if self._scans.window else [])
        windows: list[Config] = [{"walk": "windows", "threads": count * self._target.warp} for count in warps]
        return windows + _configs_of({"tokens": self._scans.best_block(self._scans.shape)})

    def reason(self, shape: Sizes) -> str:
        if self._scans.window:
            return "its vectors are 16-bit and a token has one decay, so tensor cores can take several tokens at once"
        return self._scans.reason(self._scans.shape)

    def bare_launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        if 0 in shape[:-1]:
            return one_after_another([]), 0
        config = config or self.configs(shape)[0]
        if config["walk"] == "windows":
            return bind(*self._scans.by_windows(int(config["threads"]))), 0
        launchable, scratch_bytes = self._scans.by_tokens(_block_of(config))
        return bind(*launchable), scratch_bytes


class _ByProducts(Schedule):
    def __init__(self, problem: Problem, space: Space, work: Work, target: Target) -> None:
        super().__init__(problem, space, work, target)
        self._products = Products(self._space, problem.shape, work, target, parse(problem.recipe).operation.conjugates)

    def configs(self, shape: Sizes) -> list[Config]:
        return [
            {"walk": "product"} | {name: getattr(strip, name) for name in _TUNED_IN_A_STRIP}
            for strip in variations(self._products.best(shape))
        ]

    def reason(self, shape: Sizes) -> str:
        return self._products.reason()

    def bare_launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        if 0 in shape:
            return one_after_another([]), 0
        strip = self._products.best(shape)
        if config:
            strip = strip._replace(**{name: int(config[name]) for name in _TUNED_IN_A_STRIP})  # type: ignore[arg-type]
        return bind(*self._products.launch(shape, strip)), 0


class _ProductThenLines(_ByLines):
    """For a product whose rows are summed. One launch leaves a band of it in the workspace, and the next reads that."""

    def __init__(self, problem: Problem, space: Space, work: Work, target: Target) -> None:
        super().__init__(problem, space, replace(work, program=after_product(work.program, X)), target)

    def bare_launch(self, shape: Sizes, slots: int, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        bands = list(self._bands(shape, self._space.origins))
        by_shape = {own: self._band(own, config, bind) for own in dict(bands)}
        launches = [moved(by_shape[own][0], (*origins, 0)) for own, origins in bands]
        return one_after_another(launches), max(workspace for _, workspace in by_shape.values())

    def _bands(self, shape: Sizes, origins: tuple[int, ...]) -> Iterator[tuple[Sizes, tuple[int, ...]]]:
        """The shape and the origins of each band. Rows stay whole, and batch axes are cut first."""
        axes = [d for d, size in enumerate(shape[:-1]) if size > 1]
        if not axes or math.prod(shape) * ITEMSIZES[self.work.real] <= BAND_BYTES:
            yield shape, origins
            return
        d = axes[0]
        half = aligned_half(shape[d])
        for start, size in ((0, half), (half, shape[d] - half)):
            yield from self._bands((*shape[:d], size, *shape[d + 1 :]), self._space.moved(origins, d, start))

    def _band(self, shape: Sizes, config: Config | None, bind: Binder) -> tuple[Launch, int]:
        """The launch for one band, which always takes a workspace. Its second kernel reads the product as `X`."""
        product = dense_like(self._space.strides[OUT], shape, self.work.real)
        size = bytes_of(product)
        multiply = one_after_another([])
        if 0 not in shape:
            space, work = self._space.with_array(A, product).with_array(OUT, product), self.work
            products = Products(space, shape, Work(work.real, only_product(), OUT), self._target, conjugates=False)
            multiply = bind(*products.launch(shape, products.best(shape)))
        passes = Passes(self._space.with_array(X, product), shape, self.work, self._target)
        finish, partials = self._by_lines(passes, shape, 0, config, bind)
        of_partials = {len(self._space.operands): size} if partials else {}
        launches = [in_workspace(multiply, {A: 0, OUT: 0}), in_workspace(finish, {X: 0} | of_partials)]
        return one_after_another(launches), size + partials
