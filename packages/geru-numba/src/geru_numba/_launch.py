"""A call, ready to run: its table for the driver, the shape of its blocks, and the function that launches it."""

import ctypes
import functools
import math
import struct
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

from geru.plugin import Compiled, Config, Launch, Problem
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
from geru_numba._values import COLUMNS, ROWS

#: The word of the frame that bounds a loop along each axis.
_BOUNDS = {ROWS: w.ROW_COUNT, COLUMNS: w.COLUMN_COUNT, None: w.ONE}
#: A thread is worth waking for this many bytes of the matrix.
_BYTES_FOR_A_THREAD = 1 << 20
#: How far ahead of the loads the prefetches are: along the inner loop, or in a narrow block some steps of the outer.
_BYTES_AHEAD = 2048
#: The arithmetic may be float32, in which an `alpha` below this could be 0.
_TINY = 2.0**-126


@functools.cache
def _driver(has_entries: bool) -> tuple[int, Callable[[int, int], None]]:
    """The driver's address, and a function that calls it. ctypes releases the GIL during that call."""

    def write() -> tuple[str, str]:
        from geru_numba._driver import compile_driver

        function = compile_driver(has_entries)
        return function.inspect_llvm(), function.native_name

    address = load(f"driver {has_entries}", write, has_helpers=True)
    return address, ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address)


def _table(layout: Layout, stages: dict[int, list[Pass]], is_narrow: bool) -> "array[int]":
    words = [0] * w.STAGES + [word for which in (w.INDEX, w.STORE, w.OFFSETS) for word in layout.integer_words(which)]
    for stage in range(w.STAGES):
        words[stage] = len(words)
        for tile, arrays, outer, inner in stages.get(stage, ()):
            # Writing a tile works out constants, and the code on disk must not depend on the mode of who wrote it.
            code = load(repr(tile), functools.partial(in_default_mode, write_tile, tile))
            words += code, _BOUNDS[outer], _BOUNDS[inner], len(arrays)
            for own in arrays:
                outer_stride, inner_stride = (0 if axis is None else own.steps[axis] for axis in (outer, inner))
                ahead = outer_stride * math.ceil(_BYTES_AHEAD / abs(outer_stride or 1)) if is_narrow else _BYTES_AHEAD
                words += *own.strides, own.origin, own.offset, outer_stride, inner_stride, ahead
        words.append(0)
    return array("q", words)


class _Call:
    """All that the sizes of one kind of call share."""

    def __init__(self, problem: Problem, block_bytes: int) -> None:
        self._problem = problem
        self._layout = layout = Layout(problem)
        self.stages = stages = Stages(problem, layout)
        self._blocks = blocks = Blocks(problem, layout, stages, block_bytes)
        rows = blocks.shape(problem.shape)[0]
        self.passes = stages.passes(rows)
        self._table, self._driver = _table(layout, self.passes, blocks.are_narrow), _driver(layout.has_entries)
        self._plain_table, self._frame_bytes = None, stages.frame_bytes
        if problem.operands[ALPHA] is None and problem.operands[BETA] is None:
            plain = Stages(problem, layout, is_plain=True)
            self._plain_table = _table(layout, plain.passes(rows), blocks.are_narrow)
            self._frame_bytes = max(stages.frame_bytes, plain.frame_bytes)
        used = [stage for stage in range(w.START, w.FINISH + 1) if self.passes[stage]] or [w.MAIN]
        self._first_and_last_stage = used[0], used[-1]
        number = "dd" if problem.a.is_complex else "d"
        #: Writes the words of a frame from `SELF` on: see `_words.py`.
        self._pack = struct.Struct("QQqqd" + "".join("Q" if o else number for o in problem.operands)).pack_into

    def _job(self, shape: tuple[int, ...], slots: int, table: "array[int]") -> "array[int]":
        layout, job = self._layout, array("q", [0]) * w.JOB_WORDS
        sizes = [shape[layout.axes[k]] if k in layout.axes else 1 for k in range(w.TOKEN + 1)]
        if layout.is_packed:
            sizes[w.ENTRY] = self._problem.operands[layout.integers[w.OFFSETS]].shape[0] + 1  # type: ignore[union-attr]
        rows, chunk = self._blocks.shape(shape)
        columns = max(1, sizes[w.COLUMN])  # an empty row still has totals
        lengths = [columns if self._blocks.have_whole_rows else chunk, rows, 1, 1, 1, 1]
        for axis, length in enumerate(lengths):
            job[w.COUNTS + axis], job[w.LENGTHS + axis] = -(-(sizes[axis] if axis else columns) // length), length
        job[w.BLOCKS] = math.prod(job[w.COUNTS : w.COUNTS + w.BLOCK_AXES])
        # Threads that work side by side in memory take cache lines from each other, so each takes a long run of blocks.
        job[w.GRAIN] = max(1, self._blocks.elements // (lengths[w.COLUMN] * rows), job[w.BLOCKS] // (8 * MOST_THREADS))
        job[w.ROWS], job[w.COLUMNS], job[w.CHUNK], job[w.DEEP] = sizes[w.ROW], sizes[w.COLUMN], chunk, self.stages.deep
        job[w.TOKENS], job[w.ENTRIES] = sizes[w.TOKEN], sizes[w.ENTRY] - 2 * layout.is_packed
        job[w.SLOTS], job[w.TABLE] = slots if len(self._problem.a.shape) > 2 else 1, table.buffer_info()[0]
        job[w.FIRST_STAGE], job[w.LAST_STAGE] = self._first_and_last_stage
        return job

    def threads_worth_waking(self, shape: tuple[int, ...]) -> int:
        work_bytes = math.prod(shape) * self._problem.a.itemsize * (1 + self.stages.deep // w.TERMS)
        return work_bytes // _BYTES_FOR_A_THREAD

    def launch(self, shape: tuple[int, ...], slots: int) -> Launch:
        problem, pack, frame_bytes = self._problem, self._pack, self._frame_bytes
        driver_address, driver = self._driver
        jobs = [self._job(shape, slots, table) for table in (self._table, self._plain_table) if table]
        general, plain = jobs[0].buffer_info()[0], jobs[-1].buffer_info()[0]
        start, length, is_complex = 8 * w.SELF, shape[-1], problem.a.is_complex
        blocks = jobs[0][w.BLOCKS]
        useful = min(blocks, self.threads_worth_waking(shape))
        if self.threads_worth_waking(shape) > 1:
            team_code()  # so that a launch never compiles
        numbers = [k for k, operand in enumerate(problem.operands) if not operand]

        # The driver knows the jobs and the tables only by their addresses, so the launch must hold them.
        def launch(stream: int, *operands: Any, _keeps_alive: Any = (self, jobs)) -> None:
            address = plain if operands[BETA] == 1 and abs(operands[ALPHA].real) > _TINY else general
            if is_complex:
                operands = _in_parts(operands, numbers)
            if useful > 1 and (threads := min(useful, allowed_threads(problem.library))) > 1:
                frames = [take_frame(frame_bytes) for _ in range(threads)]
                for k, frame in enumerate(frames):
                    share = blocks * k // threads, blocks * (k + 1) // threads
                    pack(frame.memory, start, frame.address, frames[k - 1].address, *share, length, *operands)
                team.run(threads, driver_address, address, frames[0].address)
                for frame in frames:
                    give_back(frame, frame_bytes)
                return
            frame = take_frame(frame_bytes)
            pack(frame.memory, start, frame.address, frame.address, 0, blocks, length, *operands)
            driver(address, frame.address)
            give_back(frame, frame_bytes)

        return launch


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

    def resize(shape: tuple[int, ...], slots: int, config: Config | None) -> tuple[Launch, int] | None:
        # Core resizes in any number of threads at once, so nothing may be compiled here.
        lacks_team = not team_code.cache_info().currsize and call.threads_worth_waking(shape) > 1
        return None if call.stages.keeps_state or lacks_team else (call.launch(shape, slots), 0)

    return Compiled(call.launch(problem.shape, problem.a.shape[0]), source, resize=resize)
