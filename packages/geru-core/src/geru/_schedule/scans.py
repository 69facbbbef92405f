"""The kernels for a scan: the walk "tokens", whose tiles are those of a step, and the walk "windows"."""

import math
from dataclasses import replace
from typing import Any

from geru._base.positions import OUT, A
from geru._math.program import with_input_moved
from geru._ops.problem import Problem
from geru._ops.recipe import parse
from geru._protocol.target import Target
from geru._schedule.lines import Lines
from geru._schedule.pieces import Sizes
from geru._schedule.space import Space, ceil_div, dense_like, power_of_two
from geru._schedule.variant import Geometry, Slot, Tokens, Variant
from geru._schedule.windows import ROWS_OF_A_WARP, VECTOR, window_of
from geru._schedule.work import Block, Launchable, LineTile, Work, blocks_that_fit, needs_64_bits

#: With fewer blocks than this for each multiprocessor, a scan waits on each thread's work, so threads get fewer lines.
LEAST_BLOCKS = 4


def _with_tokens_and_entries(space: Space, problem: Problem) -> tuple[Space, Sizes]:
    """The space and its sizes, with an axis of tokens and then one of entries. The call may have one axis for both."""
    parsed, (first, *others), (tokens, *sizes) = parse(problem.recipe), space.axes, problem.shape
    if parsed.offsets is not None:
        offsets = problem.operands[parsed.offsets]
        assert offsets is not None
        of_entries = (A, OUT, parsed.index, parsed.offsets)
        by_token = tuple(0 if k in of_entries else stride for k, stride in enumerate(first))
        by_entry = tuple(stride if k in of_entries else 0 for k, stride in enumerate(first))
        return space.with_axes([by_token, by_entry, *others]), (tokens, offsets.shape[0] - 1, *sizes)
    if len(others) == 2:
        return space.with_axes([first, (0,) * len(first), *others]), (tokens, 1, *sizes)
    return space, problem.shape


class Scans(Lines):
    """For one problem, at its own sizes."""

    def __init__(self, space: Space, problem: Problem, work: Work, target: Target) -> None:
        #: None if the scan must go token by token.
        self.window = window_of(problem, space, work.program) if target.window_warps else None
        space, shape = _with_tokens_and_entries(space, problem)
        #: What the methods of `Lines` take. It has one axis more than a call that is packed or has no batch.
        self.shape = shape
        self._slots = problem.a.shape[0] if len(problem.a.shape) > 2 else 1
        parsed = parse(problem.recipe)
        self._tokens = Tokens(
            state=len(space.operands),
            target=OUT if parsed.writes_matrix else None,
            index=parsed.index,
            store=parsed.store,
            offsets=parsed.offsets,
        )
        super().__init__(space, shape, work, target, batch_invariant=True, tokens=self._tokens)
        self._sizes, self._arithmetic = self._in_order(shape), problem.arithmetic

    def best_block(self, shape: Sizes) -> Block:
        """Many turns share the work that each token has for each column."""
        if self._tiles.is_looped(self._sizes) or self._space.itemsize > 4 or self._tiles.is_snug(self._sizes):
            return super().best_block(shape)
        if self._reduced:
            return Block(128, 8 // self._space.itemsize)
        fills_the_card = math.prod(self._sizes[1:-1]) >= 16 * LEAST_BLOCKS * self._target.processors
        return Block(32, 16 if self._target.fits_tiles and self._space.itemsize == 4 and fills_the_card else 8)

    def _for_arithmetic(self, tile: LineTile) -> LineTile:
        """Each token waits for its loads and its sums, so many warps must fit, and sums must take few instructions."""
        itemsize, threads = self._space.itemsize, tile.across * tile.down * tile.stack
        if not tile.resident_blocks and itemsize <= 4 and tile.unroll * tile.vector <= 64:
            # Left alone the compilers take up to 250 registers. With 128 they would spill if a vector is of 16-bit
            # elements, or if a thread stores 16 rows after each token.
            stores_many_rows = self._tokens.store is not None and not self._reduced and tile.unroll == 16
            registers = 168 if itemsize == 2 or stores_many_rows else 128
            tile = tile._replace(resident_blocks=blocks_that_fit(threads, registers))
        is_along = not self._reduced and not tile.interleaved
        return tile._replace(halving=is_along and tile.across >= 8 and tile.unroll >= 4)

    def by_tokens(self, block: Block) -> tuple[Launchable, int]:
        """The launch of the walk "tokens", and its bytes of scratch memory. If it has any, that is its last operand."""
        sizes, state = self._sizes, self._tokens.state
        tile = self._tiles.tile_of_a_scan(sizes[:-1], block, is_packed=self._tokens.offsets is not None)
        if self._target.fits_tiles and not tile.looped:
            tile = self._for_arithmetic(tile)
        operands, strides = self._operands(tile), list(self._space.strides)
        work, scratch_bytes = replace(self._work, program=with_input_moved(self._work.program, A, state)), 0
        if tile.looped:
            scratch = dense_like(tuple(range(len(sizes))), (*sizes[:-1], 1), self._arithmetic)
            operands.append(Slot(scratch.dtype, tuple(range(len(sizes) - 1)), by_lane=True, by_turn=True))
            strides.append(scratch.strides)
            work, scratch_bytes = replace(work, out=state), max(1, math.prod(scratch.shape)) * scratch.itemsize
        variant = work.variant(operands, walk="tokens", rank=len(sizes), **tile._asdict())
        return self._launchable(variant, tile.extents, strides), scratch_bytes

    def by_windows(self, threads: int) -> Launchable:
        """The launch of the walk "windows".

        Four threads share two rows. In a column-major matrix those rows are neighbours, and make a vector.
        """
        assert self.window
        space, sizes, reduced = self._space, self._sizes, self._reduced
        warps = min(threads // self._target.warp, power_of_two(ceil_div(sizes[1 - reduced], ROWS_OF_A_WARP)))
        window, vector = replace(self.window, height=warps * ROWS_OF_A_WARP), 2 if reduced else space.width
        operands = [replace(slot, by_lane=True, by_turn=True) for slot in space.tiled_slots(1, False, ragged=False)]
        strides = list(space.strides)
        for k in (A, OUT):
            operands[k] = replace(operands[k], alignment=0 if sizes[0] % vector else space.alignment(k, vector))
        for k in self._work.line_outputs:
            operands[k] = replace(operands[k], axes=tuple(range(len(sizes))))
        along_rows = space.with_axes([space.axes[reduced], space.axes[1 - reduced], *space.axes[2:]])
        for k in (k for k in (window.key, window.probe, window.query) if k is not None):
            slot, strides[k] = along_rows.tiled_slots(VECTOR, True, ragged=False)[k], along_rows.strides[k]
            operands[k] = replace(slot, by_turn=True)
        shape = {"across": 4, "down": warps * self._target.warp // 4, "unroll": window.width // 2 // vector}
        if window.width <= 128 and warps > 1:
            # Cap registers where few would spill. Left alone a thread takes 220, and too few blocks fit on an SM.
            shape["resident_blocks"] = blocks_that_fit(warps * self._target.warp, 128 if window.length == 8 else 168)
        if (space.itemsize, window.length, reduced) == (4, 8, 0) and self._tokens.target is not None:
            # Only here is memory the limit. On an H200, prefetching slowed every other kind of window.
            shape["ahead"] = self._target.prefetch_bytes // (window.width * window.height * space.itemsize)
        variant = self._work.variant(
            operands, walk="windows", rank=len(sizes), vector=vector, packed=True, window=window, **shape
        )
        extents = (window.height, window.width) if reduced else (window.width, window.height)
        return self._launchable(variant, extents, strides)

    def _launchable(self, variant: Variant, extents: tuple[int, int], strides: list[tuple[int, ...]]) -> Launchable:
        """Complete a variant of either walk, and add its geometry. `extents` are a tile's columns and rows."""
        sizes, reduced = self._sizes, self._reduced
        counts = [max(1, ceil_div(size, extent)) for size, extent in zip(sizes[:2], extents, strict=True)]
        *batch, entries, token_count = sizes[2:]
        # Packed tokens have two more entries, for the tokens that none owns: see `Tokens.offsets`.
        entries_of_blocks = entries + 2 * (self._tokens.offsets is not None)
        blocks, divisors = self._grid(variant, [counts[1 - reduced], 1], [*batch, entries_of_blocks, 1])
        bounds = sizes[0], sizes[1], counts[reduced], self._slots, strides[A][-2], token_count, entries
        strides = [(*own[:-2], 0, 0) if k in (A, OUT) else own for k, own in enumerate(strides)]
        is_even = all(size == count * extent for size, count, extent in zip(sizes[:2], counts, extents, strict=True))
        facts: dict[str, Any] = {"even": is_even and variant.stack == 1, "long": needs_64_bits(bounds, strides)}
        variant = replace(variant, reduced=reduced, tokens=self._tokens, **facts)
        return Launchable(variant, Geometry(blocks, bounds, divisors, tuple(strides)))
