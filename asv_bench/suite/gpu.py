"""Benchmarks on a GPU. Without one they are skipped."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import geru

from . import host, new_sizes, serving, startup, sweeps
from .cases import Case
from .measured import Figures, Measured, in_rounds
from .ordinary import Call
from .pools import Work
from .table import CASES, EXAMPLES
from .timing import ROUNDS, device_seconds, host_seconds, sets_of

KERNEL_BACKENDS = ["cute", "triton", "cupy"]
BACKENDS = [*KERNEL_BACKENDS, "torch"]
#: Processes that share the card to fill the compilers' disk caches.
JOBS = min(12, os.cpu_count() or 1)
TRACKED: list[Case | Call] = [*CASES, *EXAMPLES]
SWEEPS = [sweeps.SweepCase("cuda", *own) for own in [(2048, "float64"), (8192, "float32"), (8192, "complex128")]]
POOLS = [
    *(Work("Gated DeltaNet", "float32", batch) for batch in (128, 16, 1)),
    Work("Gated DeltaNet", "bfloat16", 128),
    Work("Gated DeltaNet", "bfloat16", 128, tokens=4),
    Work("Mamba-2", "float32", 128),
    Work("KDA", "float32", 128),
]
Calls = dict[str, Callable[..., Any]]


def available() -> list[str]:
    found = [name for name, info in geru.backends().items() if name in BACKENDS and info.available]
    return found if set(found) - {"torch"} else []  # torch alone says nothing of a GPU


def kernel_backends() -> list[str]:
    """Those of them that are available."""
    return [name for name in available() if name in KERNEL_BACKENDS]


def calls(case: Case | Call, backends: list[str]) -> Calls:
    return {name: functools.partial(case.run, None if name == "auto" else name) for name in backends}


def warm_up(case: Case | Call, contestants: Calls) -> None:
    """Fill the compilers' disk caches. What fails here, as for want of memory, runs again when it is measured."""
    import torch

    with contextlib.suppress(torch.OutOfMemoryError):
        arrays = case.arrays()
        for call in contestants.values():
            with contextlib.suppress(Exception):
                call(**arrays)
        del arrays
    torch.cuda.empty_cache()


class Device(Measured):
    params = ([case.name for case in TRACKED], BACKENDS)
    param_names = ("case", "backend")

    def setup_cache(self) -> Figures:
        if not available():
            return {}
        importlib.import_module("torch")  # once, for all the forks
        compiling = kernel_backends()
        cases = [case for case in TRACKED if case.exists]
        with ProcessPoolExecutor(JOBS, get_context("fork")) as pool:
            list(pool.map(warm_up, cases, [calls(case, compiling) for case in cases]))
        figures = {}
        for case in cases:
            sets = sets_of(case)
            for backend, call in calls(case, available()).items():
                # The torch backend is so slow that one round is steady, and nine would take most of the run.
                figures[f"{case.name} {backend}"] = device_seconds(call, sets, 1 if backend == "torch" else ROUNDS)
        return figures

    def track_call(self, figures: Figures, case: str, backend: str) -> float:
        return figures[f"{case} {backend}"]


class Host(Measured):
    params = (host.KINDS, ["auto", *BACKENDS])
    param_names = ("call", "backend")

    def setup_cache(self) -> Figures:
        if not available():
            return {}
        import torch

        return host_seconds(host.geru_calls(["auto", *available()]), torch.cuda.synchronize)

    @in_rounds
    def track_call(self, figures: Figures, call: str, backend: str) -> float:
        return figures[f"{call} {backend}"]


class NewSizes(Measured):
    params = (list(new_sizes.JOBS), ["auto"])
    param_names = ("job", "backend")

    def setup_cache(self) -> Figures:
        if not available():
            return {}
        import torch

        updates = new_sizes.updates_of(["auto"])
        return {
            f"{job} auto": new_sizes.seconds_a_call(views, updates, torch.cuda.synchronize)["auto"]
            for job, views in new_sizes.JOBS.items()
        }

    @in_rounds
    def track_call(self, figures: Figures, job: str, backend: str) -> float:
        return figures[f"{job} {backend}"]


class Sweep(Measured):
    """The time for each update of a `Deferred`, with its reads and its share of the folds."""

    params = ([case.name for case in SWEEPS],)
    param_names = ("case",)

    def setup_cache(self) -> Figures:
        return sweeps.tracked(SWEEPS) if available() else {}

    @in_rounds
    def track_update(self, figures: Figures, name: str) -> float:
        return figures[name]


class DeferredPool(Measured):
    """The time of a token on a `Deferred` pool, or of drafts and their `accept`, with a share of the folds."""

    params = ([work.name for work in POOLS], list(serving.DEFERRING_BACKENDS))
    param_names = ("case", "backend")

    def setup_cache(self) -> Figures:
        backends = [name for name in available() if name in serving.DEFERRING_BACKENDS]
        if not backends or not hasattr(getattr(geru, "Deferred", None), "accept"):
            return {}
        importlib.import_module("torch")  # once, for all the forks
        binds = {name: functools.partial(serving.Deferring, backend=name) for name in backends}
        trials = {f"{work.name} {name}": (work, bind) for work in POOLS for name, bind in binds.items()}
        with ProcessPoolExecutor(JOBS, get_context("fork")) as pool:
            checks = {key: pool.submit(serving.check, *trial) for key, trial in trials.items()}
        # What fails here, as for want of memory, runs again in this process.
        for key, check in checks.items():
            if check.exception():
                serving.check(*trials[key])
        return {key: serving.seconds(*trial) for key, trial in trials.items()}

    def track_call(self, figures: Figures, case: str, backend: str) -> float:
        return figures[f"{case} {backend}"]


class Startup(Measured):
    params = (startup.KINDS, BACKENDS)
    param_names = ("caches", "backend")

    def setup_cache(self) -> Figures:
        measured = startup.first_calls(available(), repeats=1)
        return {f"{kind} {name}": seconds for name, own in measured.items() for kind, seconds in own.items()}

    @in_rounds
    def track_first_call(self, figures: Figures, caches: str, backend: str) -> float:
        return figures[f"{caches} {backend}"]
