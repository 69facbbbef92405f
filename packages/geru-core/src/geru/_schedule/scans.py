"""The kernel for a scan: the walk "tokens". Its tiles are those of a step."""

import itertools
import math
from dataclasses import replace

from geru._base.errors import Unsupported
from geru._base.positions import OUT, A
from geru._math.program import with_input_moved
from geru._ops.problem import Problem
from geru._ops.recipe import parse
from geru._protocol.target import Target
from geru._schedule.lines import RESIDENT, Lines
from geru._schedule.pieces import Sizes
from geru._schedule.space import Space, ceil_div, dense_like, divisor
from geru._schedule.variant import Geometry, Slot, Tokens
from geru._schedule.work import Block, Launchable, Work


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
        space, shape = _with_tokens_and_entries(space, problem)
        super().__init__(space, shape, work, target, batch_invariant=True)
        self._sizes, self._arithmetic = tuple(shape[d] for d in self._order), problem.arithmetic
        self._slots = problem.a.shape[0] if len(problem.a.shape) > 2 else 1
        parsed = parse(problem.recipe)
        self._tokens = Tokens(
            state=len(space.operands),
            target=OUT if parsed.writes_matrix else None,
            index=parsed.index,
            store=parsed.store,
            offsets=parsed.offsets,
        )

    def best_block(self, shape: Sizes) -> Block:
        """Many turns share the work that each token has for each column."""
        if shape[-1] > RESIDENT or self._space.itemsize > 4:
            return super().best_block(shape)
        return Block(128, 8 // self._space.itemsize) if self._reduced else Block(32, 8)

    def launch(self, block: Block) -> tuple[Launchable, int]:
        """And the bytes of scratch memory, which is its last operand if it needs any."""
        space, sizes, reduced, tokens = self._space, self._sizes, self._reduced, self._tokens
        tile = self._tile(sizes, block)._replace(resident_blocks=0, ahead=0)
        extents = tile.across * tile.vector, tile.down * tile.unroll
        counts = [max(1, ceil_div(size, extent)) for size, extent in zip(sizes[:2], extents, strict=True)]
        *batch, entries, token_count = sizes[2:]
        grid = [counts[1 - reduced], 1, *batch, entries + 2 * (tokens.offsets is not None), 1]
        if math.prod(grid) > self._target.max_blocks:
            raise Unsupported(f"a grid cannot hold {math.prod(grid)} blocks; split the batch")

        operands, strides = self._operands(space, tile), list(space.strides)
        for k in (A, OUT):
            strides[k] = (*strides[k][:-2], 0, 0)
        work, scratch_bytes = replace(self._work, program=with_input_moved(self._work.program, A, tokens.state)), 0
        if tile.looped:
            scratch = dense_like(tuple(range(len(sizes))), (*sizes[:-1], 1), self._arithmetic)
            operands.append(Slot(scratch.dtype, tuple(range(len(sizes) - 1)), by_lane=True, by_turn=True))
            strides.append(scratch.strides)
            work, scratch_bytes = replace(work, out=tokens.state), max(1, math.prod(scratch.shape)) * scratch.itemsize

        bounds = sizes[0], sizes[1], counts[reduced], self._slots, space.axes[-2][A], token_count, entries
        variant = work.variant(
            operands,
            walk="tokens",
            rank=len(sizes),
            reduced=reduced,
            even=all(size == count * extent for size, count, extent in zip(sizes[:2], counts, extents, strict=True)),
            long=max(map(abs, itertools.chain(bounds, *strides))) >= 1 << 31,
            tokens=tokens,
            **tile._asdict(),
        )
        geometry = Geometry(math.prod(grid), bounds, tuple(map(divisor, grid)), tuple(strides))
        return Launchable(variant, geometry), scratch_bytes
