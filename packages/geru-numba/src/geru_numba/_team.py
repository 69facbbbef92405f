"""How threads share a call. They meet at a board of words, which `_words.py` describes.

Waking a thread takes as long as updating a matrix of a few MiB. So a helper that has finished watches the board for a
moment, without Python, and the next call of a loop finds it awake.
"""

from typing import Any

import numba

from geru_numba import _words as w
from geru_numba._driver import OPTIONS, jitable
from geru_numba._pointers import call_driver, call_without_arguments, exchange, fetch_and_add, read_shared, words_at

#: How often an idle helper looks before it goes to sleep. That takes a fraction of a millisecond. A longer watch would
#: hold up the threads of BLAS or torch, which a loop often calls next.
_LOOKS = 1 << 18
#: How often a waiting thread looks before it offers its processor to another. That takes about a microsecond.
_LOOKS_IN_A_TURN = 1 << 10


@jitable
def count_look(board: Any, looks: int) -> int:
    """Two threads may share a processor, and then the one that waits must not keep it from the one that works."""
    looks += 1
    if looks % _LOOKS_IN_A_TURN == 0:
        call_without_arguments(board[w.YIELD])
    return looks


@jitable
def lead(board: Any, address: int, threads: int) -> None:
    """Offer seats and work. Then withdraw those still free, and wait only for the helpers that came."""
    board[w.FINISHED] = 0
    exchange(address + 8 * w.SEATS, threads - 1)
    call_driver(board[w.DRIVER], board[w.JOB], board[w.FRAMES])
    came = threads - 1 - max(0, exchange(address + 8 * w.SEATS, 0))
    looks = 0
    while read_shared(address + 8 * w.FINISHED) < came:
        looks = count_look(board, looks)


@jitable
def assist(board: Any, address: int) -> None:
    looks = 0
    while looks < _LOOKS:
        looks = count_look(board, looks)
        if read_shared(address + 8 * w.SEATS) > 0:
            seat = fetch_and_add(address + 8 * w.SEATS, -1)
            if seat > 0:
                call_driver(board[w.DRIVER], board[w.JOB], board[w.FRAMES + seat])
                fetch_and_add(address + 8 * w.FINISHED, 1)
                looks = 0


def compile_team() -> Any:
    def take_part(address: int, threads: int) -> None:
        """The caller's thread says how many there may be. A helper says 0."""
        if threads:
            lead(words_at(address, 0), address, threads)
        else:
            assist(words_at(address, 0), address)

    return numba.cfunc(numba.void(numba.int64, numba.int64), **OPTIONS)(take_part)
