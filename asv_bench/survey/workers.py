"""Compiling in several processes at once, and then timing in one of them at a time.

A process times what it has compiled itself, since even loading a compiled function from disk would take too long.
"""

import itertools
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context

import torch

from asv_bench.survey.contest import Contest, Row

#: Those of this process, if it is a worker.
_prepared: list[Contest] = []


def run(contests: Sequence[Contest], jobs: int, rounds: int) -> Iterator[list[Row]]:
    """It yields no rows once all is compiled, and then those of each process."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # The contests of one feature and size share their kernels, so they go to one process.
    groups = [list(group) for _, group in itertools.groupby(contests, lambda c: (c.feature, c.scale))]
    shares = [list(itertools.chain(*groups[k::jobs])) for k in range(min(jobs, len(groups)))]
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in shares]
        for future in [worker.submit(_prepare, share) for worker, share in zip(workers, shares, strict=True)]:
            future.result()
        yield []
        for worker in workers:
            yield worker.submit(_measure, rounds).result()
        for worker in workers:  # all at once, as each takes a second or so to end
            worker.shutdown(wait=False)


def _prepare(contests: list[Contest]) -> None:
    warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
    torch._dynamo.config.recompile_limit = 64  # features share their functions
    for contest in contests:
        contest.prepare()
        _give_back_memory()
    _prepared.extend(contests)


def _measure(rounds: int) -> list[Row]:
    rows = []
    for contest in _prepared:
        try:
            rows += contest.measure(rounds)
        except Exception as error:  # a fault on the card must not lose the figures of the other processes
            rows.append(contest.row | {"backend": "any", "failure": f"{type(error).__name__}: {error}"})
    _give_back_memory()
    return rows


def _give_back_memory() -> None:
    """The processes share the card."""
    if torch.cuda.is_initialized() and (cupy := sys.modules.get("cupy")):
        cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
