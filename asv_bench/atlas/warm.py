"""Filling the compilers' disk caches, in several processes at once."""

import os
from concurrent.futures import ProcessPoolExecutor, wait
from multiprocessing import get_context

import torch

from asv_bench.atlas import peer
from asv_bench.suite.ordinary import Call


def compile_all(
    calls: list[Call], backends: list[str], with_peer: list[Call], device: str, jobs: int, seconds: float | None
) -> int:
    """Returns how many cases failed to compile or were not begun within `seconds`. Measuring tries those again."""
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        # The peer's are the slowest, so they go first.
        futures = [pool.submit(_compile_peer, call, device) for call in with_peer]
        futures += [pool.submit(_compile, call, backends, device) for call in calls]
        wait(futures, seconds)
        pool.shutdown(cancel_futures=True)
    return sum(future.cancelled() or future.exception() is not None for future in futures)


def _compile(call: Call, backends: list[str], device: str) -> None:
    try:
        for backend in backends:
            call.plan(None if backend == "auto" else backend, call.empty_arrays(device))
    finally:
        torch.cuda.empty_cache()


def _compile_peer(call: Call, device: str) -> None:
    """torch.compile works only when it is called, so these arrays need values."""
    try:
        for form in peer.forms(call):
            form(**call.arrays(device))
    finally:
        torch.cuda.empty_cache()
