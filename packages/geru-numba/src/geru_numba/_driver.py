"""The loops over blocks, tokens and slots, for every call. `_words.py` describes the arrays `job`, `table` and `frame`.

Only a process that finds no compiled driver on disk imports this, and so Numba.
"""

from typing import Any

import numba
from numba.core.registry import CPUDispatcher

from geru.toolkit import DRAFT
from geru_numba import _words as w
from geru_numba._mode import DEFAULT_MODE
from geru_numba._pointers import WORDS, call_tile, exchange_mode, fetch_and_add, integer_at, words_at

#: Nothing here allocates or raises, so the compiled code needs nothing of Numba's when it runs.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}


def jitable(function: Any) -> Any:
    """This is `numba.njit`, except that NUMBA_DISABLE_JIT does not turn it off."""
    options = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return CPUDispatcher(function, targetoptions=options | OPTIONS)


@jitable
def least(p: int, q: int) -> int:
    """NUMBA_DISABLE_JIT also turns off Numba's own `min` and `max`."""
    return p if p < q else q


@jitable
def greatest(p: int, q: int) -> int:
    return p if p > q else q


@jitable
def run(frame: Any, stage: int) -> None:
    """Each pass of a stage, at the coordinates in hand."""
    table = frame[w.TABLE]
    at = words_at(table, 0)[stage]
    while words_at(table, at)[w.CODE]:
        head = words_at(table, at)
        at += w.PASS_WORDS
        arrays = words_at(table, at)
        for k in range(head[w.ARRAY_COUNT]):
            array = words_at(table, at)
            address = frame[array[w.ORIGIN]] + array[w.OFFSET]
            for axis in range(w.COORDINATES):
                address += frame[axis] * array[axis]
            frame[w.ADDRESSES + k] = address
            at += w.ARRAY_WORDS
        addresses = words_at(frame[w.SELF], w.ADDRESSES)
        call_tile(head[w.CODE], frame[head[w.OUTER_BOUND]], frame[head[w.INNER_BOUND]], addresses, arrays)


@jitable
def run_stages(job: Any, frame: Any, first_stage: int, last_stage: int) -> None:
    """Each goes along the block's rows a chunk at a time, which bounds the buffers. Some stages have no columns."""
    first = frame[w.COLUMN]
    end = least(first + job[w.LENGTHS + w.COLUMN], job[w.COLUMNS])
    for stage in range(first_stage, last_stage + 1):
        if stage == w.START or stage >= w.FINISH:
            run(frame, stage)
            continue
        while frame[w.COLUMN] < end:
            frame[w.COLUMN_COUNT] = least(job[w.CHUNK], end - frame[w.COLUMN])
            run(frame, w.UNSTORED if stage == w.MAIN and frame[w.WRITE_SLOT] < 0 else stage)
            frame[w.COLUMN] += job[w.CHUNK]
        frame[w.COLUMN] = first


@jitable
def integer(job: Any, frame: Any, which: int, entry: int, otherwise: int) -> int:
    """An entry's value in the index, the store or the offsets; or `otherwise`, if the call lacks that array."""
    array = words_at(frame[w.TABLE], which)
    if array[0] == 0:
        return otherwise
    return integer_at(frame[array[0]] + entry * array[2] + frame[w.TOKEN] * array[3], array[1])


@jitable
def bound(job: Any, frame: Any, entry: int, otherwise: int) -> int:
    """An entry's offset, brought into the range of the tokens. The length of a range of any others could overflow."""
    return least(greatest(integer(job, frame, w.OFFSETS, entry, otherwise), 0), job[w.TOKENS])


@jitable
def slot_in(job: Any, frame: Any, which: int, entry: int, otherwise: int) -> int:
    """An entry's slot in the index or the store, or -1 if that is outside the pool."""
    slot = integer(job, frame, which, entry, otherwise)
    return slot if 0 <= slot < job[w.SLOTS] else -1


@jitable
def go_to_entry(job: Any, frame: Any) -> tuple[int, int, int]:
    """Its slot, and the range of its tokens. Packed tokens after all entries, and before them, are two of padding."""
    entry, entries, tokens = frame[w.ENTRY], job[w.ENTRIES], job[w.TOKENS]
    first = 0 if entry > entries else bound(job, frame, entry, 0)
    end = tokens if entry == entries else bound(job, frame, 0 if entry > entries else entry + 1, tokens)
    frame[w.READ_SLOT] = slot_in(job, frame, w.INDEX, entry, entry) if entry < entries else -1
    return frame[w.READ_SLOT], first, end


@jitable
def run_tokens(job: Any, frame: Any, first_stage: int, last_stage: int) -> None:
    """A block of one entry."""
    entry, (slot, first, end) = frame[w.ENTRY], go_to_entry(job, frame)
    for token in range(first, end):
        frame[w.TOKEN] = token
        if slot < 0:
            run(frame, w.ZEROS)
            continue
        frame[w.WRITE_SLOT] = slot_in(job, frame, w.STORE, entry, slot if token == end - 1 else -1)
        run_stages(job, frame, w.LOAD_STATE if token == first else first_stage, last_stage)
        if frame[w.WRITE_SLOT] >= 0:
            run_stages(job, frame, w.SAVE_STATE, w.SAVE_STATE)


@jitable
def run_stage(job: Any, frame: Any, stage: int) -> None:
    run_stages(job, frame, stage, stage)


@jitable
def take_shortcut(job: Any, frame: Any, is_due: bool) -> bool:
    """Run a token without loading the state. If a result is not finite, this writes nothing and returns False."""
    frame[w.DEPTH], frame[w.NOT_FINITE] = frame[w.PENDING] - 1, 0
    run_stages(job, frame, w.START, w.NORMS)
    run(frame, w.SHORTCUT_START)
    run_stage(job, frame, w.SHORTCUT_SUMS)
    frame[w.DEPTH] = 0
    run(frame, w.SHORTCUT_END)
    if frame[w.NOT_FINITE]:
        return False
    frame[w.DEPTH] = frame[w.PENDING]
    run_stage(job, frame, w.APPEND)
    run(frame, w.FINISH)
    frame[w.PENDING] += 1
    run_stages(job, frame, w.SHORTCUT_FOLD if is_due else w.WRITE_COUNTS, w.WRITE_COUNTS)
    return True


@jitable
def due_and_next_count(job: Any, count: int, tokens: int) -> tuple[bool, int]:
    """Whether a deferred matrix's state is stored, and its count after the call."""
    kind, capacity, pending = job[w.KIND], job[w.CAPACITY], count % DRAFT
    if kind == w.APPENDS and pending + tokens < capacity:
        return False, pending + tokens
    if kind == w.DRAFTS:
        is_due = pending > 0 and pending + tokens > capacity
        return is_due, (0 if is_due else pending) + DRAFT * least(tokens, capacity)
    if kind == w.FOLDS:
        return pending > 0, count - pending
    return kind != w.PEEKS, 0


@jitable
def run_deferred(job: Any, frame: Any, first_stage: int, last_stage: int) -> None:
    """As `run_tokens`, on a deferred matrix. A block goes by the count of its own first row."""
    kind, (slot, first, end) = job[w.KIND], go_to_entry(job, frame)
    if slot < 0 or first >= end:
        for token in range(first, end):
            frame[w.TOKEN] = token
            run(frame, w.ZEROS)
        return
    frame[w.TOKEN], frame[w.WRITE_SLOT], frame[w.COUNT] = first, slot, 0
    run(frame, w.READ_COUNT)
    frame[w.PENDING] = pending = frame[w.COUNT] % DRAFT
    is_due, frame[w.COUNT] = due_and_next_count(job, frame[w.COUNT], end - first)
    if end - first == 1 and pending < job[w.SHORTCUT_BELOW] and take_shortcut(job, frame, is_due):
        return
    run_stage(job, frame, w.LOAD_STATE)
    for update in range(pending):
        frame[w.DEPTH] = update
        run_stage(job, frame, w.APPLY)
    if is_due and (kind == w.DRAFTS or kind == w.FOLDS):
        run_stage(job, frame, w.SAVE_STATE)
        is_due = False
    for token in range(first, end):
        frame[w.TOKEN], frame[w.DEPTH] = token, token - first + (pending if kind == w.APPENDS else 0)
        run_stages(job, frame, first_stage, w.MAIN)
        if not is_due and frame[w.DEPTH] < job[w.CAPACITY]:
            run_stage(job, frame, w.APPEND)  # before the output, which may take the place of an input
        run(frame, w.FINISH)
        frame[w.WRITE_SLOT] = slot_in(job, frame, w.STORE, frame[w.ENTRY], slot if token == end - 1 else -1)
        if frame[w.WRITE_SLOT] >= 0:
            run_stages(job, frame, w.WRITE_COUNTS, w.SAVE_STATE if is_due else w.WRITE_COUNTS)


@jitable
def go_to_block(job: Any, frame: Any, block: int) -> None:
    for axis in range(w.BLOCK_AXES):
        frame[axis], count = 0, job[w.COUNTS + axis]
        if count > 1:
            frame[axis] = block % count * job[w.LENGTHS + axis]
            block //= count
    frame[w.ROW_COUNT] = least(job[w.LENGTHS + w.ROW], job[w.ROWS] - frame[w.ROW])


def compile_driver(has_entries: bool, is_deferred: bool) -> Any:
    run_block = run_deferred if is_deferred else run_tokens if has_entries else run_stages

    def driver(job_address: int, frame: Any) -> None:
        """Each thread does its own share, which its cache may still hold, and then helps those that are late."""
        job, frame[w.TABLE] = words_at(job_address, 0), job_address + 8 * w.JOB_WORDS
        frame[w.ONE], frame[w.DEPTH], frame[w.WRITE_SLOT], owner = 1, 0, 0, frame[w.SELF]
        own_mode = exchange_mode(DEFAULT_MODE)
        while True:
            first, end = fetch_and_add(owner + 8 * w.UNTAKEN, job[w.GRAIN]), words_at(owner, 0)[w.END]
            for block in range(first, least(first + job[w.GRAIN], end)):
                go_to_block(job, frame, block)
                run_block(job, frame, job[w.FIRST_STAGE], job[w.LAST_STAGE])
            if first + job[w.GRAIN] >= end:
                owner = words_at(owner, 0)[w.NEXT]
                if owner == frame[w.SELF]:
                    break
        exchange_mode(own_mode)

    return numba.cfunc(numba.void(numba.int64, WORDS), **OPTIONS)(driver)
