"""From a call to its launch: by a shortcut if there is one, else by a key, else by preparing it anew."""

import json
from collections.abc import Hashable, Sequence
from typing import Any

from geru._base.bounded import Bounded
from geru._ops.problem import Problem
from geru._ops.recipe import OUT, A, X, roles_of, written_by
from geru._ops.rules import warn_of_ambiguous_shapes
from geru._runtime.cards import GPU_KINDS
from geru._runtime.choice import Choice, ambient_backend, build_if_offered, choose
from geru._runtime.overlap import Aliasing
from geru._runtime.registry import adapter_named, adapters, library_of, named
from geru._runtime.shortcut import Shortcut, missing, repeats_in, shortcut
from geru._runtime.traced import trace
from geru._runtime.validate import FRESH, as_number, validate


class Prepared:
    """A problem with its kernels, and all that surrounds a launch: aliasing, workspace, device and stream."""

    def __init__(self, problem: Problem, choice: Choice) -> None:
        self.problem, self.choice, self.adapter = problem, choice, adapter_named(problem.library)
        self.aliasing, self.by_address = Aliasing(problem), choice.installed.backend.takes == "addresses"
        #: Which operand lends its type to the new output of a step.
        self.output_like = A if problem.a.is_complex else X
        #: In elements of the matrix's type.
        self.workspace = -(-choice.compiled.workspace // problem.a.itemsize)
        #: Made on the second call: a signature that is seen only once would not repay it.
        self.shortcuts: Bounded[tuple[int, ...], Shortcut] = Bounded(4)

    def __call__(self, operands: list[Any], check_only: bool = False) -> Any:
        """The general way, which also copies clashing inputs and changes device. Returns the last output."""
        problem, adapter, by_address = self.problem, self.adapter, self.by_address
        written, in_place = written_by(problem.recipe), operands[OUT] is None
        if operands[written[-1]] is FRESH:
            operands[written[-1]] = adapter.empty(operands[self.output_like], problem.shape[:-1])
        values = [operands[A] if k == OUT and in_place else value for k, value in enumerate(operands)]
        for role, operand, value in zip(problem.roles, problem.operands, values, strict=True):
            if operand and not adapter.has_memory(value):
                raise ValueError(f"{role.name} has no memory: its storage was freed or shrunk; restore it first")
        addresses = [adapter.address(v) if o else v for o, v in zip(problem.operands, values, strict=True)]
        clashes = self.aliasing.inputs_to_copy(addresses)
        if check_only:
            return None
        if clashes:
            copies = [adapter.copy(value) if k in clashes else value for k, value in enumerate(operands)]
            return run(shared_calls, problem.recipe, copies, self.choice.installed.name)

        arguments = addresses if by_address else values.copy()
        if self.workspace:
            memory = adapter.empty(values[A], (self.workspace,), temporary=True)
            arguments.append(adapter.address(memory) if by_address else memory)
        with adapter.on_device(problem.device):
            stream = adapter.stream(problem.device.ordinal) if problem.device.kind in GPU_KINDS else 0
            self.choice.compiled.launch(stream, *arguments)
        if by_address:
            adapter.mark_written([values[k] for k in written])
        return values[written[-1]]


class Calls:
    """Prepared calls by signature, and the shortcut last used for each recipe, backend and shape."""

    def __init__(self, limit: int) -> None:
        self.prepared: Bounded[Hashable, Prepared] = Bounded(limit)
        self.shortcuts: Bounded[Hashable, Shortcut] = Bounded(limit)

    def choose(self, problem: Problem, backend: str | None) -> Choice:
        warn_of_ambiguous_shapes(problem)
        return choose(problem, backend)

    def remember(self, recipe: str, backend: str | None, problem: Problem, shortcut: Shortcut) -> None:
        self.shortcuts.put((recipe, backend, problem.a.shape), shortcut)

    def clear(self) -> None:
        self.prepared.clear()
        self.shortcuts.clear()


class _ReplayedCalls(Calls):
    def choose(self, problem: Problem, backend: str | None) -> Choice:
        if backend is None or not backend.startswith("["):
            return super().choose(problem, backend)
        name, config = json.loads(backend)  # see `route_to`
        return build_if_offered(named(name, problem.device.kind), problem, config)


shared_calls = Calls(2048)
#: Apart from those, since a library calls back in a state of its own, which their shortcuts would not fit.
replayed_calls = _ReplayedCalls(2048)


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
    try:
        quick = shared_calls.shortcuts.get(
            (recipe, ambient_backend() if backend is None else backend, a.shape), missing
        )
    except Exception:  # the shape is symbolic, or some argument is of the wrong kind
        quick = missing
    if (result := quick(*operands)) is not None:
        return result
    if adapter.intercepts(operands):
        if not isinstance(backend, str | None):
            named(backend)
        return trace(adapter, recipe, list(operands), backend)
    return run(shared_calls, recipe, list(operands), ambient_backend() if backend is None else backend)


def run(calls: Calls, recipe: str, operands: list[Any], backend: str | None, check_only: bool = False) -> Any:
    """A call that the latest shortcut did not fit."""
    try:
        adapter = adapters[library_of(type(operands[A]))]
        parts: list[Any] = [recipe, backend, adapter.mode()]
        for k, (role, value) in enumerate(zip(roles_of(recipe), operands, strict=True)):
            if type(value) is float or value is None or value is FRESH:
                parts.append(type(value))
            elif role.may_be_number and (number := as_number(role.name, value)) is not None:
                parts.append(type(number))
                operands[k] = number
            else:
                parts.append(adapter.signature(value)[0])
        prepared = calls.prepared.get(key := tuple(parts))
    except Exception as error:
        raise _explain(error, recipe, operands, backend) from None

    if prepared is None:
        problem = validate(recipe, operands)
        return calls.prepared.put(key, Prepared(problem, calls.choose(problem, backend)))(operands, check_only)
    if check_only:
        return prepared(operands, check_only)
    repeats = repeats_in(prepared.problem, operands)
    quick = prepared.shortcuts.get(repeats) or prepared.shortcuts.put(repeats, shortcut(prepared, operands))
    calls.remember(recipe, backend, prepared.problem, quick)
    result = quick(*operands)
    return prepared(operands) if result is None else result


def replay(recipe: str, operands: Sequence[Any], backend: str | None, *, check_only: bool = False) -> None:
    """Make the call that `Adapter.trace` was given, now on real arrays; or only raise what it would raise."""
    if len(operands) != len(roles_of(recipe)):
        raise ValueError(f"{recipe!r} takes {len(roles_of(recipe))} operands, not {len(operands)}")
    route = ambient_backend() if backend is None else backend
    for error in (TypeError, ValueError):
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
