"""A call, ready to run: its table for the driver, the shape of its blocks, and the function that launches it."""

import ctypes
import functools
import inspect
import math
import struct
import sys
from array import array
from collections.abc import Callable
from typing import Any

from geru.plugin import Compiled, Launch, Problem
from geru_numba import _words as w
from geru_numba._layout import OUT, A, Layout
from geru_numba._machine import load
from geru_numba._passes import BUFFER_LENGTH, COLUMNS, ROWS, Pass
from geru_numba._stages import PRODUCT_BLOCK, Stages
from geru_numba._threads import Frame, allowed_threads, give_back, run_in_threads, take_frame
from geru_numba._tiles import write_tile

#: The word of the frame that bounds a loop along each axis.
_BOUNDS = {ROWS: w.ROW_COUNT, COLUMNS: w.COLUMN_COUNT, None: w.ONE}
#: A thread is worth waking for this many bytes of the matrix.
_BYTES_FOR_A_THREAD = 1 << 20


@functools.cache
def _driver(has_entries: bool) -> Callable[[int, int], None]:
    """ctypes lets other threads run Python meanwhile."""

    def write() -> tuple[str, str]:
        from geru_numba._driver import compile_driver

        function = compile_driver(has_entries)
        return function.inspect_llvm(), function.native_name

    address = load(f"driver {has_entries}", write, has_helpers=True)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address)


def _table(layout: Layout, stages: dict[int, list[Pass]]) -> "array[int]":
    words = [0] * w.STAGES + [word for which in (w.INDEX, w.STORE, w.OFFSETS) for word in layout.integer_words(which)]
    for stage in range(w.STAGES):
        words[stage] = len(words)
        for tile, arrays, outer, inner in stages.get(stage, ()):
            words += load(repr(tile), functools.partial(write_tile, tile)), _BOUNDS[outer], _BOUNDS[inner], len(arrays)
            for own, access in zip(arrays, tile.arrays, strict=True):
                words += (
                    *own.strides,
                    own.origin,
                    own.offset,
                    *(0 if k is None else own.steps[k] for k in (outer, inner)),
                )
                if access.prefetches:
                    words[-1] = int(os.environ.get("AHEAD", 0)) or own.steps[outer]
        words.append(0)
    return array("q", words)


import os


class _Call:
    """All that the sizes of one kind of call share."""

    def __init__(self, problem: Problem, block_bytes: int) -> None:
        self._problem, self._block_bytes = problem, block_bytes
        self._layout = layout = Layout(problem)
        self._stages = stages = Stages(problem, layout)
        program = stages.program
        self._has_whole_rows = bool(
            stages.keeps_state or program.reductions or program.probe.results or program.norms.results
        )
        self._rereads = bool(stages.keeps_state or program.probe.results)
        full = [
            layout.array(k)
            for k, operand in enumerate(problem.operands)
            if operand and k not in layout.integers.values()
        ]
        self._is_crossed = any(0 < abs(a.steps[1 - layout.inner]) < abs(a.steps[layout.inner]) for a in full)
        self.passes = stages.passes(self.block(problem.shape)[0])
        self._table, self._driver = _table(layout, self.passes), _driver(layout.has_entries)
        used = [stage for stage in range(w.START, w.FINISH + 1) if self.passes[stage]] or [w.MAIN]
        self._first_and_last_stage = used[0], used[-1]
        number = "dd" if problem.a.is_complex else "d"
        self._pack = struct.Struct("QQd" + "".join("Q" if o else number for o in problem.operands)).pack_into

    def block(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The rows of a block, and the columns of a chunk. They never depend on the batch or on the threads."""
        layout, elements = self._layout, self._block_bytes // self._problem.a.itemsize
        sizes = [max(1, shape[layout.axes[coordinate]]) for coordinate in (w.ROW, w.COLUMN)]
        if self._stages.deep:
            outer, inner = PRODUCT_BLOCK
        elif (layout.depth or 0) > 1:
            outer, inner = int(os.environ.get("KO", 256)), int(os.environ.get("KI", 2048)) // self._problem.a.itemsize
        elif self._is_crossed:  # an operand lies across the matrix, so both must stay in the cache
            outer, inner = 256, 64
        elif self._rereads and layout.inner == COLUMNS:
            outer, inner = max(1, elements // sizes[COLUMNS]), BUFFER_LENGTH
        elif self._rereads:
            outer, inner = BUFFER_LENGTH, max(64, elements // sizes[COLUMNS] // 32 * 32)
        else:
            inner = BUFFER_LENGTH
            outer = max(16, elements // min(inner, sizes[layout.inner]))
        rows, columns = (inner, outer) if layout.inner == ROWS else (outer, inner)
        return min(rows, sizes[ROWS], BUFFER_LENGTH), min(columns, sizes[COLUMNS], BUFFER_LENGTH)

    def _job(self, shape: tuple[int, ...], slots: int) -> "array[int]":
        layout, job = self._layout, array("q", [0]) * w.JOB_WORDS
        sizes = [shape[layout.axes[k]] if k in layout.axes else 1 for k in range(w.TOKEN + 1)]
        if layout.is_packed:
            sizes[w.ENTRY] = self._problem.operands[layout.integers[w.OFFSETS]].shape[0] + 1  # type: ignore[union-attr]
        rows, chunk = self.block(shape)
        columns = max(1, sizes[w.COLUMN])  # an empty row still has totals
        lengths = [columns if self._has_whole_rows else chunk, rows, 1, 1, 1, 1]
        for axis, length in enumerate(lengths):
            job[w.COUNTS + axis], job[w.LENGTHS + axis] = -(-(sizes[axis] if axis else columns) // length), length
        job[w.BLOCKS] = math.prod(job[w.COUNTS : w.COUNTS + w.BLOCK_AXES])
        job[w.GRAIN] = max(1, self._block_bytes // (lengths[w.COLUMN] * rows * self._problem.a.itemsize))
        job[w.ROWS], job[w.COLUMNS], job[w.CHUNK], job[w.DEEP] = sizes[w.ROW], sizes[w.COLUMN], chunk, self._stages.deep
        job[w.TOKENS], job[w.ENTRIES] = sizes[w.TOKEN], sizes[w.ENTRY] - 2 * layout.is_packed
        job[w.SLOTS], job[w.TABLE] = slots if len(self._problem.a.shape) > 2 else 1, self._table.buffer_info()[0]
        job[w.FIRST_STAGE], job[w.LAST_STAGE] = self._first_and_last_stage
        return job

    def launch(self, shape: tuple[int, ...], slots: int) -> Launch:
        job, problem = self._job(shape, slots), self._problem
        driver, pack, frame_bytes, length = self._driver, self._pack, self._stages.frame_bytes, shape[-1]
        address, start, is_complex = job.buffer_info()[0], 8 * w.SELF, problem.a.is_complex
        work_bytes = math.prod(shape) * problem.a.itemsize * (1 + self._stages.deep // w.TERMS)
        useful = min(job[w.BLOCKS], work_bytes // _BYTES_FOR_A_THREAD)
        numbers = [k for k, operand in enumerate(problem.operands) if not operand]

        def launch(stream: int, *operands: Any, _keeps_alive: Any = (self, job)) -> None:
            if is_complex:
                operands = _in_parts(operands, numbers)
            if useful > 1 and (threads := min(useful, _threads_for(problem.library))) > 1:

                def work(frame: Frame, taken: int) -> None:
                    pack(frame.memory, start, frame.address, taken, length, *operands)
                    driver(address, frame.address)

                return run_in_threads(threads, frame_bytes, work)
            frame = take_frame(frame_bytes)
            pack(frame.memory, start, frame.address, frame.address + 8 * w.TAKEN_ALONE, length, *operands)
            driver(address, frame.address)
            give_back(frame, frame_bytes)

        return launch


def _in_parts(operands: tuple[Any, ...], numbers: list[int]) -> Any:
    parts = list(operands)
    for k in reversed(numbers):
        parts[k : k + 1] = operands[k].real, operands[k].imag
    return parts


def _threads_for(library: str) -> int:
    return min(allowed_threads(), sys.modules["torch"].get_num_threads()) if library == "torch" else allowed_threads()


def compiled(problem: Problem, block_bytes: int) -> Compiled:
    call = _Call(problem, block_bytes)

    def source() -> str:
        tiles = dict.fromkeys(own.tile for passes in call.passes.values() for own in passes)
        from geru_numba import _driver

        return "\n".join([inspect.getsource(_driver), *(write_tile(tile)[0] for tile in tiles)])

    def resize(shape: tuple[int, ...], slots: int, config: Any) -> tuple[Launch, int] | None:
        return None if call._stages.keeps_state else (call.launch(shape, slots), 0)

    return Compiled(call.launch(problem.shape, problem.a.shape[0]), source, resize=resize)
