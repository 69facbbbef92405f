"""geru against the decode kernels of the serving engines.

Each contestant has a process for each job. First the processes compile and check, side by side. Then each in turn times
its calls while the others are idle. FlashInfer's kernels are not cached on disk, so no other process could time them.
A fault on the card also ruins no more than its own process.

For some of the figures alone, call `measure_all` with some of `all_trials()`, under `if __name__ == "__main__"`.
"""

import faulthandler
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from asv_bench import engine_peers, engines_report, report
from asv_bench.report import Results
from asv_bench.suite import serving
from asv_bench.suite.pools import Model, Work
from asv_bench.suite.timing import give_back_spare_memory

JOBS: list[tuple[Model, int, bool]] = [
    ("Gated DeltaNet", 1, True),
    ("Gated DeltaNet", 4, True),
    ("Gated DeltaNet", 4, False),
    ("Mamba-2", 1, True),
    ("KDA", 1, True),
    ("GLA", 1, True),
]
WORKS = [
    Work(model, dtype, batch, tokens, stores)
    for model, tokens, stores in JOBS
    for dtype in ("float32", "bfloat16")
    for batch in (128, 16, 1)
]
#: A process that takes longer than this to check or to time one work is taken to hang.
PATIENCE_SECONDS = 60


class Trial(NamedTuple):
    work: Work
    name: str
    bind: serving.Bind

    @property
    def is_slow_to_compile(self) -> bool:
        return self.name.startswith("FlashInfer")

    @property
    def process(self) -> Hashable:
        """The forms of a contestant share their kernels."""
        return self.name.partition(": ")[0], self.work.job, self.is_slow_to_compile and self.work.dtype


def all_trials() -> list[Trial]:
    each = {work: serving.contestants(work) | engine_peers.peers_of(work) for work in WORKS}
    return [Trial(work, name, bind) for work, contestants in each.items() for name, bind in contestants.items()]


def _attempt(function: Callable[[Work, serving.Bind], float], trial: Trial) -> float | str:
    """In a trial's process. It returns the figure, or what went wrong."""
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
    try:
        figure = function(trial.work, trial.bind)
        give_back_spare_memory()  # the card has room for only some of the processes' pools
        return figure
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        faulthandler.cancel_dump_traceback_later()


def _run(process: ProcessPoolExecutor, function: Callable[[Work, serving.Bind], float], trial: Trial) -> float | str:
    try:
        return process.submit(_attempt, function, trial).result()
    except BrokenProcessPool:
        return "its process crashed or hung"


def measure_all(trials: Sequence[Trial], jobs: int, path: Path) -> Results:
    """`jobs` processes compile at a time. The results so far are written to `path` as each process finishes."""
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, "triton"])  # neither starts CUDA, which would not survive a fork
    by_process: dict[Hashable, list[Trial]] = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: not trial.is_slow_to_compile):
        by_process[trial.process].append(trial)
    processes = {ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)): own for own in by_process.values()}

    cases: dict[Work, Any] = {trial.work: engines_report.new_case(trial.work) for trial in trials}
    results = {"card": torch.cuda.get_device_name(), "versions": report.versions(), "absent": engine_peers.absent()}
    results["cases"] = list(cases.values())

    def record(trial: Trial, part: str, figure: float | str) -> None:
        cases[trial.work]["failures" if isinstance(figure, str) else part][trial.name] = figure

    def check_all(process: ProcessPoolExecutor) -> None:
        for trial in processes[process]:
            record(trial, "errors", _run(process, serving.check, trial))

    with ThreadPoolExecutor(jobs) as threads:
        list(tqdm(threads.map(check_all, processes), "compiling", len(processes), mininterval=5))
        for process, own in tqdm(processes.items(), "timing", mininterval=5):
            for trial in own:
                if trial.name in cases[trial.work]["errors"]:
                    record(trial, "seconds", _run(process, serving.seconds, trial))
            engines_report.write(results, path)
        list(threads.map(ProcessPoolExecutor.shutdown, processes))  # not before, as a process that ends slows the card
    return results
