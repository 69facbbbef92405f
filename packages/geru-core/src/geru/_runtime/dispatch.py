"""From a call to its launch, by the quickest of four ways that fits.

1. The shortcut that was last used for its shape.
2. A known kind of call, at a new size.
3. A known signature.
4. Validating, choosing and compiling.
"""

import json
from collections.abc import Hashable, Sequence
from typing import Any

from geru._base.bounded import Bounded
from geru._base.positions import A
from geru._ops.operation import FRESH
from geru._ops.problem import Problem
from geru._ops.recipe import parse
from geru._runtime.choice import (
    BEST_GUESS,
    VARIABLE,
    Choice,
    ambient_backend,
    build_if_offered,
    choose,
    environment,
    used,
)
from geru._runtime.prepared import Kind, Prepared, first_positions
from geru._runtime.registry import adapters, library_of, named
from geru._runtime.resize import Resizer
from geru._runtime.shortcut import Shortcut, missing
from geru._runtime.traced import route_to, trace
from geru._runtime.validate import as_number, validate

#: How many of the latest kinds a new size is tried against. A factorisation in 16 bits has eight alignments.
_RECENT_KINDS = 16
#: How many shapes are remembered. A factorisation has one for each row.
_SHAPES = 8192


class Calls:
    """What is remembered of earlier calls."""

    def __init__(self, limit: int) -> None:
        self.shortcuts: Bounded[Hashable, Shortcut] = Bounded(limit)
        self.prepared: Bounded[Hashable, Prepared] = Bounded(limit)
        self._resizers: Bounded[Hashable, tuple[Resizer, ...]] = Bounded(256)

    def clear(self) -> None:
        for cache in (self.shortcuts, self.prepared, self._resizers):
            cache.clear()

    def choose(self, problem: Problem, backend: str | None) -> Choice:
        return choose(problem, backend)

    def remember(self, recipe: str, backend: str | None, operands: Sequence[Any], prepared: Prepared) -> None:
        self.shortcuts.put((recipe, backend, operands[A].shape), prepared.shortcut)

    def resized(
        self, recipe: str, backend: str | None, operands: Sequence[Any], only_for_shortcut: bool = False
    ) -> Prepared | None:
        misalignment = None  # many kinds differ only in this, so once it is known they are quickly passed over
        for resizer in self._resizers.get((recipe, backend), ()):
            if (
                misalignment in (None, resizer.misalignment)
                and (found := resizer.misalignment_of(operands)) is not None
            ):
                misalignment = found
                if found == resizer.misalignment and (prepared := resizer.prepare(operands, only_for_shortcut)):
                    return prepared
        return None

    def learn(self, recipe: str, backend: str | None, operands: Sequence[Any], kind: Kind) -> None:
        if resizer := Resizer.of(kind, operands):
            key = recipe, backend
            self._resizers.put(key, (resizer, *self._resizers.get(key, ()))[:_RECENT_KINDS])


class _ReplayedCalls(Calls):
    def choose(self, problem: Problem, backend: str | None) -> Choice:
        if backend is None or not backend.startswith("["):
            return super().choose(problem, backend)
        name, config = json.loads(backend)  # see `route_to`
        return build_if_offered(named(name, problem.device.kind), problem, config)


shared_calls = Calls(_SHAPES)
#: These are kept apart: a library replays a call in a mode of its own, which the shared shortcuts would not fit.
replayed_calls = _ReplayedCalls(_SHAPES)


def forget_calls() -> None:
    shared_calls.clear()
    replayed_calls.clear()


def call(recipe: str, backend: str | None, operands: Sequence[Any]) -> Any:
    """Any public call. `operands` is in launch order, with None as `out` in place. Returns the last output."""
    a = operands[0]
    library = library_of(type(a))  # first, since it may add to `adapters`, and Dynamo reads that only once
    adapter = adapters.get(library)
    if adapter is None:
        raise _explain(TypeError("the matrix is not an array"), recipe, operands, backend)
    if adapter.tracing():
        return trace(adapter, recipe, list(operands), backend)
    name = backend
    if name is None and (used.get() is not False or VARIABLE in environment):  # asking first spares most calls a frame
        name = ambient_backend()
    try:
        quick = shared_calls.shortcuts.get((recipe, name, a.shape))
    except Exception:  # the shape is symbolic, or some argument is of the wrong kind
        quick = missing
    if quick is None and (prepared := shared_calls.resized(recipe, name, operands, only_for_shortcut=True)):
        quick = shared_calls.shortcuts.put((recipe, name, a.shape), prepared.shortcut)
    if quick is not None and (result := quick(*operands)) is not None:
        return result
    if not adapter.intercepts(operands):
        return run(shared_calls, recipe, list(operands), name)
    if not isinstance(backend, str | None):
        named(backend)  # which raises
    return trace(adapter, recipe, list(operands), backend)


def run(calls: Calls, recipe: str, operands: list[Any], backend: str | None, check_only: bool = False) -> Any:
    """A call that the latest shortcut did not fit."""
    prepared, is_new = find_or_prepare(calls, recipe, operands, backend)
    calls.remember(recipe, backend, operands, prepared)
    if not (is_new or check_only) and (result := prepared.shortcut(*operands)) is not None:
        return result

    clashes = prepared.check(operands)
    if check_only:
        return None
    if not clashes:
        return prepared.launch(operands)
    adapter, choice = prepared.kind.adapter, prepared.kind.choice
    copies = [adapter.copy(value) if k in clashes else value for k, value in enumerate(operands)]
    # A best guess was for the size of the kind's first call, so it is made again.
    route = choice.installed.name if choice.origin == BEST_GUESS else route_to(choice.installed.name, choice.config)
    return run(replayed_calls, recipe, copies, route)


def find_or_prepare(calls: Calls, recipe: str, operands: list[Any], backend: str | None) -> tuple[Prepared, bool]:
    """The prepared call for these operands, and whether it is new."""
    try:
        prepared = calls.prepared.get(key := _signature(recipe, operands, backend))
    except Exception as error:
        raise _explain(error, recipe, operands, backend) from None
    if prepared is not None:
        return prepared, False
    prepared = calls.resized(recipe, backend, operands) or _prepare(calls, recipe, operands, backend)
    return calls.prepared.put(key, prepared), True


def _signature(recipe: str, operands: list[Any], backend: str | None) -> Hashable:
    """All that a prepared call depends on. On the way, each number among the operands becomes a float or a complex."""
    adapter = adapters[library_of(type(operands[A]))]
    parts: list[Any] = [recipe, backend, adapter.mode()]
    for k, (role, value) in enumerate(zip(parse(recipe).roles, operands, strict=True)):
        if type(value) is float or value is None or value is FRESH:
            parts.append(type(value))
        elif role.may_be_number and (number := as_number(role.name, value)) is not None:
            parts.append(type(number))
            operands[k] = number
        else:
            parts.append(adapter.signature(value)[0])
    return *parts, first_positions(operands)


def _prepare(calls: Calls, recipe: str, operands: list[Any], backend: str | None) -> Prepared:
    problem = validate(recipe, operands)
    kind = Kind(problem, calls.choose(problem, backend), operands)
    calls.learn(recipe, backend, operands, kind)
    return kind.at_its_own_size(operands)


def replay(recipe: str, operands: Sequence[Any], backend: str | None, *, check_only: bool = False) -> None:
    """Make the call that `Adapter.trace` was given, now on real arrays; or only raise what it would raise."""
    if len(operands) != len(parse(recipe).roles):
        raise ValueError(f"{recipe!r} takes {len(parse(recipe).roles)} operands, not {len(operands)}")
    route = ambient_backend() if backend is None else backend
    for error in (TypeError, ValueError):  # `trace` sends an error that a compiled graph must raise as the route
        if isinstance(route, str) and route.startswith(prefix := f"{error.__name__}: "):
            raise error(route.removeprefix(prefix))
    quick = replayed_calls.shortcuts.get((recipe, route, getattr(operands[A], "shape", None)), missing)
    if check_only or quick(*operands) is None:
        run(replayed_calls, recipe, list(operands), route, check_only)


def _explain(error: Exception, recipe: str, operands: Sequence[Any], backend: str | None) -> Exception:
    """Why no key could be made: some argument is of the wrong kind, and validation knows which."""
    try:
        validate(recipe, operands)
        if backend is not None:
            named(backend)
    except Exception as reason:
        return reason
    return error
