"""Timing the configs of every backend, on scratch arrays."""

import math
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from geru._api.calls import geru
from geru._api.plan import Plan, Request
from geru._base.errors import Error, Unsupported
from geru._base.locks import preparing
from geru._base.log import log
from geru._base.positions import OUT
from geru._base.symbolic import Trace
from geru._ops.problem import Operand, Problem, contiguous
from geru._ops.recipe import parse
from geru._protocol.adapter import Adapter
from geru._protocol.backend import Config
from geru._runtime import registry, tuned
from geru._runtime.choice import Choice, build, choose, configs_of
from geru._runtime.dispatch import forget_calls
from geru._runtime.entry import Entry, Tracer
from geru._runtime.registry import Installed

# Scratch arrays rotate until they fill this much, or a card's L2 cache would be timed, not its memory.
_WORKING_SET_BYTES = 256 << 20
_MAX_SETS = 64
_MIN_LAUNCHES = 4
_ROUNDS = 7


def tune(*args: Any, op: Callable[..., Any] = geru, progress: bool = True, **kwargs: Any) -> Plan:
    """Time every config of every backend for `op(*args, **kwargs)`, store the winners and return the best plan.

    The arrays only lend their layout: the timing runs on scratch arrays, which need about as much memory again,
    or up to 256 MiB each for a small matrix.
    A named backend is tuned alone. The results serve all calls of similar size, in later processes too.
    """
    request = Request(op, args, kwargs)
    problem = request.problem
    if "autograd" in problem.features:
        raise ValueError("a call that autograd records has nothing to tune; use torch.no_grad() or detach()")
    default = choose(problem, request.backend)
    if 0 not in problem.shape:
        problem = _with_small_pool(problem)
        rivals = registry.working() if request.backend is None else (default.installed,)
        _store(problem, _race(problem, _candidates(rivals, problem), request.numbers, progress))
        forget_calls()
    return request.plan()


def _with_small_pool(problem: Problem) -> Problem:
    """The problem with just the slots that a scratch index counts through, as the caller's pool may fill the card."""
    parsed = parse(problem.recipe)
    extras = [
        contiguous(operand.shape, operand.dtype) if operand and k in parsed.indices else operand
        for k, operand in enumerate(problem.extras, OUT + 1)
    ]
    index = None if parsed.index is None else problem.operands[parsed.index]
    if index is None:
        return replace(problem, extras=tuple(extras))
    pool = replace(problem.a, shape=(min(index.shape[0], problem.a.shape[0]), *problem.a.shape[1:]))
    return replace(problem, a=pool, out=pool, extras=tuple(extras))


def _candidates(rivals: tuple[Installed, ...], problem: Problem) -> list[tuple[Installed, Config]]:
    found = []
    for installed in rivals:
        try:
            found += [(installed, config) for config in configs_of(installed, problem)]
        except Error as reason:
            log.debug("not tuning: %s", reason)
    return found


def _scratch_sets(adapter: Adapter, problem: Problem, numbers: list[Any]) -> list[list[Any]]:
    """Operands for an entry. A view needs all the memory that it spans, so a wide one has fewer copies."""
    matrix_bytes = math.prod(problem.a.shape) * problem.a.itemsize
    count = max(1, min(_MAX_SETS, _WORKING_SET_BYTES // max(1, matrix_bytes)))

    def copies(operand: Operand) -> list[Any]:
        low, high = operand.span
        affordable = count * matrix_bytes // max(1, (high - low) * operand.itemsize)
        return [adapter.scratch(operand, problem.device) for _ in range(max(1, min(count, affordable)))]

    choices = [
        copies(operand) if operand and (k != OUT or "out" in problem.features) else [number]
        for k, (operand, number) in enumerate(zip(problem.operands, numbers, strict=True))
    ]
    return [[values[k % len(values)] for values in choices] for k in range(count)]


def _unchecked_entry(adapter: Adapter, problem: Problem, choice: Choice, operands: list[Any]) -> Entry:
    """Scratch arrays have the problem's layouts, but their slots may clash."""
    with closing(Trace()) as trace:
        symbols = [trace.parameter(value) for value in operands]
        symbols[OUT] = None if operands[OUT] is None else symbols[OUT]  # type: ignore[assignment]
        tracer = Tracer(trace=trace, adapter=adapter, recipe=problem.recipe, choose=lambda _: choice, is_exact=True)
        return trace.function(tracer.launch(problem, choice, symbols, symbols))


def _race(
    problem: Problem, candidates: list[tuple[Installed, Config]], numbers: list[Any], progress: bool
) -> list[tuple[Choice, float]]:
    """The seconds per call of each candidate that compiles."""
    with preparing:
        from tqdm import tqdm

    adapter = registry.adapter_named(problem.library)
    results = []
    with adapter.on_device(problem.device):
        sets = _scratch_sets(adapter, problem, numbers)
        in_rotation = sets * math.ceil(_MIN_LAUNCHES / len(sets))
        for installed, config in tqdm(candidates, "tuning", unit="config", disable=not progress, leave=False):
            try:
                choice = build(installed, problem, config)
            except Unsupported:
                continue
            except Error as failure:
                registry.report_once(f"geru does not tune a backend: {failure}")
                continue
            launch = _unchecked_entry(adapter, problem, choice, sets[0])

            def work(launch: Entry = launch) -> None:
                for operands in in_rotation:
                    launch(*operands)

            launch(*sets[0])
            stopwatch = adapter.stopwatch(work, problem.device)
            seconds = sorted(stopwatch() for _ in range(_ROUNDS))[_ROUNDS // 2] / len(in_rotation)
            log.info("%s %s: %.2f µs", installed.name, config, seconds * 1e6)
            results.append((choice, seconds))
    return results


def _store(problem: Problem, results: list[tuple[Choice, float]]) -> None:
    best: dict[str, tuple[Choice, float]] = {}
    for choice, seconds in results:
        name = choice.installed.name
        if name not in best or seconds < tuned.MARGIN * best[name][1]:
            best[name] = choice, seconds
    saved = [tuned.save(choice.installed, problem, choice.config, time) for choice, time in best.values()]
    if not all(saved):
        warnings.warn(
            f"cannot write to {tuned.folder()}, so the tuning holds for this process only; "
            "set GERU_CACHE_DIR to a writable folder",
            RuntimeWarning,
            stacklevel=3,
        )
