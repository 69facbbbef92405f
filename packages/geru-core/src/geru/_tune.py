"""Timing the configs of every backend, on scratch arrays."""

import math
import statistics
import warnings
from collections.abc import Callable
from typing import Any

from geru import _registry, _tuned
from geru._api import Array, geru, name_of
from geru._choice import Choice, ambient_backend, build, choose, configs_of
from geru._dispatch import bind, shared_calls
from geru._errors import Error, Unsupported
from geru._log import log
from geru._plan import Plan
from geru._problem import Problem
from geru._protocol import Adapter, Config
from geru._registry import Installed
from geru._validate import as_number, validate

# Scratch arrays take turns until they fill this much, or a card's L2 cache would be timed, not its memory.
_WORKING_SET_BYTES = 256 << 20
_MAX_SETS = 64
_MIN_LAUNCHES = 4
_ROUNDS = 7
# A later candidate must win by more than the noise, so that ties go to priority and to the default config.
_MARGIN = 0.99


def tune(
    A: Array,
    x: Array,
    y: Array,
    alpha: Any = 1.0,
    *,
    beta: Any = 1.0,
    out: Array | None = None,
    backend: str | None = None,
    op: Callable[..., Any] = geru,
    progress: bool = True,
) -> Plan:
    """Time every config of every backend for this call, store the winners and return the best plan.

    The arrays only lend their layout: the timing runs on scratch arrays, which need as much memory again.
    A named backend is tuned alone. The results serve all calls of similar size, in later processes too.
    """
    name = name_of(op)
    problem = validate(name, A, x, y, alpha, beta, out)
    backend = ambient_backend() if backend is None else backend
    if "autograd" in problem.features:
        raise ValueError("a call that autograd records has nothing to tune; use torch.no_grad() or detach()")
    default = choose(problem, backend)
    if 0 not in problem.out.shape:
        rivals = _registry.working() if backend is None else (default.installed,)
        numbers = as_number("alpha", alpha), as_number("beta", beta)
        _store(problem, _race(name, problem, _candidates(rivals, problem), numbers, progress))
        shared_calls.clear()
    return Plan(name, problem, choose(problem, backend), alpha, beta)


def _candidates(rivals: tuple[Installed, ...], problem: Problem) -> list[tuple[Installed, Config]]:
    found = []
    for installed in rivals:
        try:
            found += [(installed, config) for config in configs_of(installed, problem)]
        except Error as reason:
            log.debug("not tuning: %s", reason)
    return found


def _scratch_sets(adapter: Adapter, problem: Problem, numbers: tuple[Any, Any]) -> list[tuple[Any, ...]]:
    """Arguments for a prepared call: the operands, then their addresses."""
    low, high = problem.out.span
    sets = []
    for _ in range(max(1, min(_MAX_SETS, _WORKING_SET_BYTES // ((high - low) * problem.out.itemsize)))):
        values = [
            number if operand is None else adapter.scratch(operand, problem.device)
            for operand, number in zip(problem.operands[:-1], (None, None, None, *numbers), strict=True)
        ]
        values.append(adapter.scratch(problem.out, problem.device) if "out" in problem.features else values[0])
        pairs = zip(problem.operands, values, strict=True)
        sets.append((tuple(values), *(v if operand is None else adapter.signature(v)[1] for operand, v in pairs)))
    return sets


def _race(
    op: str,
    problem: Problem,
    candidates: list[tuple[Installed, Config]],
    numbers: tuple[Any, Any],
    progress: bool,
) -> list[tuple[Choice, float]]:
    """The seconds per call of each candidate that compiles."""
    from tqdm import tqdm

    adapter = _registry.adapter_named(problem.library)
    results = []
    with adapter.on_device(problem.device):
        sets = _scratch_sets(adapter, problem, numbers)
        turns = sets * math.ceil(_MIN_LAUNCHES / len(sets))
        for installed, config in tqdm(candidates, "tuning", unit="config", disable=not progress, leave=False):
            try:
                choice = build(installed, problem, config)
            except Unsupported:
                continue
            except Error as failure:
                _registry.report_once(f"geru does not tune a backend: {failure}")
                continue
            call = bind(op, problem, choice)

            def work(call: Callable[..., None] = call) -> None:
                for arguments in turns:
                    call(*arguments)

            call(*sets[0])
            stopwatch = adapter.stopwatch(work, problem.device)
            seconds = statistics.median(stopwatch() for _ in range(_ROUNDS)) / len(turns)
            log.info("%s %s: %.2f µs", installed.name, config, seconds * 1e6)
            results.append((choice, seconds))
    return results


def _store(problem: Problem, results: list[tuple[Choice, float]]) -> None:
    best: dict[str, tuple[Choice, float]] = {}
    for choice, seconds in results:
        name = choice.installed.name
        if name not in best or seconds < _MARGIN * best[name][1]:
            best[name] = choice, seconds
    saved = [_tuned.save(choice.installed, problem, choice.config, time) for choice, time in best.values()]
    if not all(saved):
        warnings.warn(
            f"cannot write to {_tuned.folder()}, so the tuning holds for this process only; "
            "set GERU_CACHE_DIR to a writable folder",
            RuntimeWarning,
            stacklevel=3,
        )
