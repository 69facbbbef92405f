"""Choosing how threads cover a call that sums along the rows of the caller's matrix.

The order of a sum follows from which thread holds which element. For a step, that depends on the shape and
strides of one matrix alone: never on the batch, nor on alignment, which only decides how wide accesses are.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

from geru._base.errors import Unsupported
from geru._math.program import Program, only_finish, without_finish
from geru._ops.problem import Operand
from geru._ops.recipe import OUT, A
from geru._schedule.space import REACH_LIMIT, VECTOR_BYTES, WARP, Axis, Space, ceil_div, divisor
from geru._schedule.variant import Geometry, Slot, Variant

#: A line of up to this many elements stays in registers, and is read once.
RESIDENT = 1024
MAX_THREADS = 512
#: A reduction cuts its lines into segments until it has this many blocks, or each has only so many chunks.
ENOUGH_BLOCKS = 2048
MIN_CHUNKS = 4


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


class Lines:
    """The launches for one space, whose last axis is the one to reduce."""

    def __init__(self, space: Space, is_step: bool, prefetch_bytes: int = 0, **fields: Any) -> None:
        self._is_step, self._prefetch_bytes, self._fields = is_step, prefetch_bytes, fields
        *others, line = space.axes
        others.reverse()
        if not is_step:
            others.sort(key=lambda axis: abs(axis.strides[A]) if axis.size > 1 else math.inf)
        kept, *batch = others
        along = line.size > 1 and (kept.size == 1 or abs(line.strides[A]) <= abs(kept.strides[A]))
        self._reduced = 0 if along else 1
        self._space = space.with_axes([line, kept, *batch] if along else [kept, line, *batch])

    @property
    def best_block(self) -> tuple[int, int]:
        """The best guess of threads and turns. A loop hides its set-up; without one, more turns must."""
        if self._space.axes[self._reduced].size > RESIDENT:
            return 128, 2
        return (128, 4) if self._reduced else (64, 4)

    def _block(self, threads: int, unroll: int) -> dict[str, Any]:
        space, width = self._space, self._space.width
        columns, rows = space.axes[:2]
        matrices = [A] if self._fields["out"] is None else [A, OUT]
        packed = width > 1 and columns.size % width == 0
        packed &= all(columns.strides[k] == 1 and rows.strides[k] % width == 0 for k in matrices)
        if self._is_step:  # complex elements are wide enough singly, and then alignment changes nothing at all
            packed &= not any(operand and operand.is_complex for operand in space.operands)
        else:
            packed &= all(space.alignment(k, width) for k in matrices)
        most = min(width, 4) if self._reduced else 4
        vector = width if packed else max(1, min(most, _power_of_two(columns.size) // WARP))
        vectors, height = _power_of_two(ceil_div(columns.size, vector)), _power_of_two(rows.size)
        looped = space.axes[self._reduced].size > RESIDENT
        unroll = max(1, min(2 * unroll, unroll * VECTOR_BYTES // (vector * space.itemsize)))
        block: dict[str, Any] = {"vector": vector, "packed": packed, "looped": looped}

        if self._reduced == 0:
            across = threads if looped else vectors
            unroll = min(unroll, height)
            down = max(1, min(threads // across, height // unroll), WARP // across)
        elif looped:
            across = min(WARP, vectors)
            down = threads // across
        else:
            # The line runs down the tile, and must fit in it. Eight threads abreast read whole cache lines.
            # Crossing warps is what costs, so a thread takes as much of the line as 64 registers hold.
            unroll = min(unroll * (4 if packed and space.itemsize == 4 else 2), 16, height)
            down = height // unroll
            across = max(min(min(MAX_THREADS, max(threads, 8 * down)) // down, vectors), WARP // down)
            if self._is_step and space.itemsize == 2 and unroll == 8:
                # Left alone the compilers take up to 170 registers, and too few blocks fit to keep the bus full.
                block["resident_blocks"] = max(1, MAX_THREADS // (across * down))
            if self._is_step and packed and self._prefetch_bytes:
                # Such blocks are few, and compute for long with no load in flight. Prefetches keep the bus busy.
                block["ahead"] = self._prefetch_bytes // (across * down * unroll * vector * space.itemsize)
                if (space.itemsize, unroll, across * down) == (4, 16, 128):
                    block["resident_blocks"] = 3  # or the prefetches' addresses would take the third's registers
        return block | {"across": across, "down": down, "unroll": unroll}

    def launches(self, threads: int, unroll: int, pool: int = 0) -> tuple[list[tuple[Variant, Geometry]], int]:
        """One launch; or two, and the elements of workspace that each line output then needs.

        The first of two writes partial totals in place of the line outputs. The second takes those, then the
        line outputs, then the length of a line.
        """
        block, space, reduced = self._block(threads, unroll), self._space, self._reduced
        tile = block["across"] * block["vector"], block["down"] * block["unroll"]
        chunks = max(1, ceil_div(space.axes[reduced].size, tile[reduced]))
        grid = [ceil_div(space.axes[1 - reduced].size, tile[1 - reduced]), 1, *(n for n, _ in space.axes[2:])]
        if not self._is_step and self._fields["out"] is not None:
            per_block = max(MIN_CHUNKS, ceil_div(chunks, ceil_div(ENOUGH_BLOCKS, math.prod(grid))))
            grid[1], chunks = ceil_div(chunks, per_block), min(chunks, per_block)
        if math.prod(grid) >= REACH_LIMIT:
            raise Unsupported(f"a grid cannot hold {math.prod(grid)} blocks; split the batch")

        fields, second, workspace = self._fields, [], 0
        if grid[1] > 1:
            space, finishing, workspace = self._segmented(grid[1])
            fields = fields | {"program": without_finish(fields["program"])}
            second = finishing.launches(threads, unroll)[0]
        slots = space.tiled_slots(block["vector"], block["packed"], ragged=False)
        for k in fields["line_outputs"]:  # written an element at a time, and always masked
            slots[k] = Slot(slots[k].dtype, tuple(range(len(space.axes))), by_lane=True, by_turn=True)
        pool_stride = space.axes[-1].strides[A]
        if fields.get("index") is not None:
            size, strides = space.axes[-1]
            unpooled = Axis(size, tuple(0 if k in (A, OUT) else stride for k, stride in enumerate(strides)))
            space = space.with_axes([*space.axes[:-1], unpooled])
        bounds = space.axes[0].size, space.axes[1].size, chunks, pool, pool_stride
        covered = {reduced: grid[1] * chunks * tile[reduced], 1 - reduced: grid[0] * tile[1 - reduced]}
        block["even"] = all(space.axes[axis].size == size for axis, size in covered.items())
        block["long"] = max(map(abs, itertools.chain(bounds, *space.strides))) >= 1 << 31
        variant = Variant(walk="lines", rank=len(space.axes), reduced=reduced, slots=tuple(slots), **block, **fields)
        return [
            (variant, Geometry(math.prod(grid), bounds, tuple(map(divisor, grid)), space.strides)),
            *second,
        ], workspace

    def _segmented(self, segments: int) -> tuple[Space, "Lines", int]:
        """The space with partial totals as its line outputs, what finishes those, and how many there are."""
        space, outputs = self._space, self._fields["line_outputs"]
        program: Program = self._fields["program"]
        partial = Operand(shape=(), strides=(), dtype=self._fields["real"])
        count, steps = segments, []
        for d, axis in enumerate(space.axes):
            steps.append(1 if d == self._reduced else count)
            count *= 1 if d == self._reduced else axis.size

        def into_partials(axis: Axis, step: int) -> Axis:
            return Axis(axis.size, tuple(step if k in outputs else stride for k, stride in enumerate(axis.strides)))

        def from_partials(axis: Axis, step: int) -> Axis:
            return Axis(axis.size, (*[step] * len(outputs), *(axis.strides[k] for k in outputs), 0))

        first = replace(
            space.with_axes(list(map(into_partials, space.axes, steps))),
            operands=tuple(partial if k in outputs else operand for k, operand in enumerate(space.operands)),
        )
        axes = list(map(from_partials, space.axes, steps))
        axes.append(Axis(segments, axes.pop(self._reduced).strides))
        operands = (*[partial] * len(outputs), *(space.operands[k] for k in outputs), None)
        finishing = Lines(
            Space(tuple(axes), operands, (0,) * len(operands)),
            is_step=False,
            real=self._fields["real"],
            program=only_finish(program, len(operands) - 1),
            out=None,
            line_outputs=tuple(range(len(outputs), 2 * len(outputs))),
        )
        # A multiple of 4 starts each output's share of the workspace on a 16-byte boundary.
        return first, finishing, ceil_div(count, 4) * 4
