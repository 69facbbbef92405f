"""How device time, host time and the roof are measured."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from .cases import Arrays, Case, random
from .ordinary import Call

#: Arrays take turns until they fill this much, or the L2 cache would be timed instead of memory.
WORKING_SET_BYTES = 256 << 20
MAX_SETS = 256
MIN_LAUNCHES = 6
ROUNDS = 9
SAMPLE_SECONDS = 0.03
#: After 8 GiB were given back to the driver, an H200 ran a tenth slower for 13 ms, presumably while it wiped them. This
#: rate allows three times as long.
WIPED_BYTES_PER_SECOND = 200e9


def sets_of(case: Case | Call) -> list[Arrays]:
    return [case.arrays() for _ in range(max(1, min(MAX_SETS, WORKING_SET_BYTES // case.size)))]


def give_back_spare_memory() -> None:
    """Capturing a graph would do this too, but would not wait until the memory is wiped."""
    import torch

    torch.cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / WIPED_BYTES_PER_SECOND)


def device_seconds(call: Callable[..., Any], sets: Sequence[Arrays], rounds: int = ROUNDS) -> float:
    """The median time of one call, from replays of a CUDA graph of several."""
    import torch

    for arrays in sets[:2]:
        call(**arrays)
    give_back_spare_memory()
    graph, launches = torch.cuda.CUDAGraph(), max(len(sets), MIN_LAUNCHES)
    with torch.cuda.graph(graph):
        for k in range(launches):
            call(**sets[k % len(sets)])
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events:  # the first replay is not counted, and keeps the card busy while the next is queued
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / launches / 1e3


def roof() -> float:
    """Bytes per second, read and written, of an in-place scale of 2 GiB."""
    data = random(1 << 29)
    return 2 * data.nbytes / device_seconds(lambda: data.mul_(1.0001), [{}])


def sample(call: Callable[[], Any]) -> float:
    """The time of a call on the CPU: the mean of as many as fill `SAMPLE_SECONDS`, after one that wakes the threads."""
    start = time.perf_counter()
    call()
    count = max(1, int(SAMPLE_SECONDS / (time.perf_counter() - start)))
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def best_times(measures: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The measures take turns, so that a short slow spell of the host does not spoil all the rounds of one."""
    times = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: min(own[name] for own in times) for name in measures}


def host_seconds(calls: dict[str, Callable[[], Any]], wait: Callable[[], Any]) -> dict[str, float]:
    """The time per call of an eager loop."""

    def measure(call: Callable[[], Any]) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(300):  # few enough to fit in the launch queue
            call()
        return (time.perf_counter() - start) / 300

    return best_times({name: functools.partial(measure, call) for name, call in calls.items()}, rounds=6)
