"""A call, ready to run: its table for the driver, the shape of its blocks, and the function that launches it."""

import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from geru.plugin import Compiled, Problem, computed, is_symbolic, maximum, minimum, perform
from geru_numba import _words as w
from geru_numba._blocks import Blocks
from geru_numba._frames import give_back, take_frame
from geru_numba._layout import ALPHA, BETA, Layout
from geru_numba._machine import load
from geru_numba._mode import in_default_mode
from geru_numba._passes import Pass
from geru_numba._stages import Stages
from geru_numba._threads import MOST_THREADS, allowed_threads, team, team_code
from geru_numba._tiles import write_tile
from geru_numba._values import COLUMNS, ROWS, UPDATES

#: The word of the frame that bounds a loop along each axis.
_BOUNDS = {ROWS: w.ROW_COUNT, COLUMNS: w.COLUMN_COUNT, UPDATES: w.PENDING, None: w.ONE}
#: A thread is worth waking for this many bytes of the matrix.
_BYTES_FOR_A_THREAD = 1 << 20
#: This many terms of a product take about as long as one pass over the matrix.
_TERMS_FOR_A_PASS = 12
#: How far ahead of the loads the prefetches are: along the inner loop, or in a narrow block some steps of the outer.
_BYTES_AHEAD = 2048
#: A deferred step only reads, and so gets through its bytes sooner.
_BYTES_AHEAD_IF_DEFERRED = 8192
#: The arithmetic may be float32, in which an `alpha` below this could be 0.
_TINY = 2.0**-126
#: The byte of a frame from which a launch writes it.
_START = 8 * w.SELF


@functools.cache
def _driver(has_entries: bool, is_deferred: bool) -> tuple[int, Callable[[bytes, int], None]]:
    """The driver's address, and a function that calls it. ctypes releases the GIL during that call."""

    def write() -> tuple[str, str]:
        from geru_numba._driver import compile_driver

        function = compile_driver(has_entries, is_deferred)
        return function.inspect_llvm(), function.native_name

    address = load(f"driver {has_entries} {is_deferred}", write, has_helpers=True)
    return address, ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address)


def _table(layout: Layout, stages: dict[int, list[Pass]], is_narrow: bool) -> list[int]:
    words = [0] * w.STAGES + [word for which in (w.INDEX, w.STORE, w.OFFSETS) for word in layout.integer_words(which)]
    distance = _BYTES_AHEAD_IF_DEFERRED if layout.deferral else _BYTES_AHEAD
    for stage in range(w.STAGES):
        words[stage] = len(words)
        for tile, arrays, outer, inner in stages.get(stage, ()):
            # Writing a tile works out constants, and the code on disk must not depend on the mode of who wrote it.
            code = load(repr(tile), functools.partial(in_default_mode, write_tile, tile))
            words += code, _BOUNDS[outer], _BOUNDS[inner], len(arrays)
            for own in arrays:
                outer_stride, inner_stride = (0 if axis is None else own.steps[axis] for axis in (outer, inner))
                ahead = outer_stride * -(-distance // abs(outer_stride or 1)) if is_narrow else distance
                words += *own.strides, own.origin, own.offset, outer_stride, inner_stride, ahead
        words.append(0)
    return words


def _packed(words: list[int]) -> bytes:
    """The runs of constants among the words are packed now, which leaves little for each call."""
    codes = ""
    values: list[int | bytes] = []
    for varies, group in itertools.groupby(words, is_symbolic):
        run = list(group)
        codes += f"{len(run)}q" if varies else f"{8 * len(run)}s"
        values += run if varies else [computed(struct.Struct(f"{len(run)}q").pack, *run)]
    return computed(struct.Struct(codes).pack, *values)


class _Call:
    def __init__(self, problem: Problem, block_bytes: int) -> None:
        self._problem, self._library, self._is_complex = problem, problem.library, problem.a.is_complex
        self._layout = layout = Layout(problem)
        stages = Stages(problem, layout)
        self._blocks = blocks = Blocks(problem, layout, stages, block_bytes)
        rows = blocks.shape(problem.shape)[0]
        self.passes = stages.passes(rows)
        job = self._job()

        #: The job and the table: for any call, and for the usual one, which has less to do.
        self._general = self._plain = _packed(job + _table(layout, self.passes, blocks.are_narrow))
        frame_bytes = stages.frame_bytes
        if problem.operands[ALPHA] is None and problem.operands[BETA] is None:
            plain = Stages(problem, layout, is_plain=True)
            self._plain = _packed(job + _table(layout, plain.passes(rows), blocks.are_narrow))
            frame_bytes = maximum(frame_bytes, plain.frame_bytes)

        work_bytes = math.prod(problem.shape) * (problem.a.itemsize * (1 + (layout.depth or 0) // _TERMS_FOR_A_PASS))
        useful_threads = 1
        if work_bytes >= 2 * _BYTES_FOR_A_THREAD:
            useful_threads = minimum(job[w.BLOCKS], work_bytes // _BYTES_FOR_A_THREAD)
            team_code()  # so that a launch never compiles
        self._sizes = frame_bytes, job[w.BLOCKS], useful_threads, problem.shape[-1]
        self._driver_address, self._driver = _driver(layout.has_entries, layout.deferral is not None)
        self._numbers = [k for k, operand in enumerate(problem.operands) if not operand]
        number = "dd" if problem.a.is_complex else "d"
        #: Writes the words of a frame from `SELF` on: see `_words.py`.
        self._pack = struct.Struct("QQqqd" + "".join("Q" if o else number for o in problem.operands)).pack_into

    def _job(self) -> list[int]:
        problem, layout, job = self._problem, self._layout, [0] * w.JOB_WORDS
        sizes = [problem.shape[layout.axes[k]] if k in layout.axes else 1 for k in range(w.TOKEN + 1)]
        if layout.is_packed:
            sizes[w.ENTRY] = problem.operands[layout.integers[w.OFFSETS]].shape[0] + 1  # type: ignore[union-attr]
        rows, chunk = self._blocks.shape(problem.shape)
        columns = maximum(1, sizes[w.COLUMN])  # an empty row still has totals
        lengths = [columns if self._blocks.have_whole_rows else chunk, rows, 1, 1, 1, 1]
        for axis, length in enumerate(lengths):
            job[w.COUNTS + axis] = ((sizes[axis] if axis else columns) - 1) // length + 1
            job[w.LENGTHS + axis] = length
        job[w.BLOCKS] = math.prod(job[w.COUNTS : w.COUNTS + w.BLOCK_AXES])
        # Threads that work side by side in memory take cache lines from each other, so each takes a long run of blocks.
        filling_a_block = self._blocks.elements // (lengths[w.COLUMN] * rows)
        job[w.GRAIN] = maximum(1, maximum(filling_a_block, job[w.BLOCKS] // (8 * MOST_THREADS)))
        job[w.ROWS], job[w.COLUMNS], job[w.CHUNK] = sizes[w.ROW], sizes[w.COLUMN], chunk
        job[w.TOKENS], job[w.ENTRIES] = sizes[w.TOKEN], sizes[w.ENTRY] - 2 * layout.is_packed
        job[w.SLOTS] = problem.a.shape[0] if len(problem.a.shape) > 2 else 1
        used = [stage for stage in range(w.START, w.FINISH + 1) if self.passes[stage]] or [w.MAIN]
        job[w.FIRST_STAGE], job[w.LAST_STAGE] = used[0], used[-1]
        if layout.deferral:
            job[w.KIND], job[w.CAPACITY] = w.KINDS[layout.deferral.kind], layout.deferral.capacity
            if w.SHORTCUT_END in self.passes:
                job[w.SHORTCUT_BELOW] = layout.deferral.capacity - (not self.passes[w.SHORTCUT_FOLD])
        return job

    def launch(self, stream: int, *operands: Any) -> None:
        is_plain = self._plain is not self._general and computed(_is_plain, operands[ALPHA], operands[BETA])
        perform(self._run, self._plain if is_plain else self._general, *self._sizes, operands)

    def _run(self, job: bytes, frame_bytes: int, blocks: int, useful: int, length: int, operands: Any) -> None:
        if self._is_complex:
            operands = _in_parts(operands, self._numbers)
        if useful > 1 and (threads := min(useful, allowed_threads(self._library))) > 1:
            frames = [take_frame(frame_bytes) for _ in range(threads)]
            for k, frame in enumerate(frames):
                share = blocks * k // threads, blocks * (k + 1) // threads
                self._pack(frame.memory, _START, frame.address, frames[k - 1].address, *share, length, *operands)
            team.run(threads, self._driver_address, job, frames[0].address)
            for frame in frames:
                give_back(frame, frame_bytes)
            return
        frame = take_frame(frame_bytes)
        self._pack(frame.memory, _START, frame.address, frame.address, 0, blocks, length, *operands)
        self._driver(job, frame.address)
        give_back(frame, frame_bytes)


def _is_plain(alpha: complex, beta: complex) -> bool:
    return beta == 1 and abs(alpha.real) > _TINY


def _in_parts(operands: tuple[Any, ...], numbers: list[int]) -> Any:
    parts = list(operands)
    for k in reversed(numbers):
        parts[k : k + 1] = operands[k].real, operands[k].imag
    return parts


def compiled(problem: Problem, block_bytes: int) -> Compiled:
    call = _Call(problem, block_bytes)

    def source() -> str:
        tiles = dict.fromkeys(own.tile for passes in call.passes.values() for own in passes)
        return "\n".join([Path(__file__).with_name("_driver.py").read_text(), *(write_tile(tile)[0] for tile in tiles)])

    return Compiled(call.launch, source)
