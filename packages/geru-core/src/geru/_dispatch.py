"""The warm path: a key, a look-up and a launch. Every line here is paid for on every call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from geru._bounded import Bounded
from geru._cards import GPU_KINDS
from geru._choice import Choice, ambient_backend, choose
from geru._overlap import Aliasing
from geru._problem import Problem
from geru._protocol import Adapter
from geru._recipe import OUT, A, X, roles_of, written_by
from geru._registry import adapter_named, adapters, library_of, named
from geru._validate import FRESH, as_number, validate

#: Runs a call, given its operands and their addresses. A number stands for its own address.
Call: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], None]


class Calls(Bounded[Hashable, Call]):
    """Prepared calls by signature."""

    def choose(self, problem: Problem, backend: str | None) -> Choice:
        return choose(problem, backend)

    def prepare(self, key: Hashable, recipe: str, operands: Sequence[Any], backend: str | None) -> Call:
        problem = validate(recipe, operands)
        return self.put(key, bind(problem, self.choose(problem, backend)))


shared_calls = Calls(2048)


def update(
    calls: Calls, op: str, a: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any, backend: str | None
) -> None:
    """`run`, with its loop written out for the commonest call: in place, with floats as scalars."""
    adapter = adapters.get(library_of(type(a)))
    plain = out is None and type(alpha) is float and type(beta) is float
    if not plain or adapter is None or (mode := adapter.mode()) is None:
        return run(calls, op, [a, x, y, alpha, beta, out], backend)
    if backend is None:
        backend = ambient_backend()
    signature = adapter.signature
    try:
        a_key, a_at = signature(a)
        x_key, x_at = signature(x)
        y_key, y_at = signature(y)
        key = (op, backend, mode, a_key, x_key, y_key)
        call = calls.get(key)
    except Exception as error:
        raise _explain(error, op, (a, x, y, alpha, beta, out), backend) from None
    if call is None:
        call = calls.prepare(key, op, (a, x, y, alpha, beta, out), backend)
    call((a, x, y, alpha, beta, a), (a_at, x_at, y_at, alpha, beta, a_at))


def run(calls: Calls, recipe: str, operands: list[Any], backend: str | None) -> None:
    """Any call. `operands` is in launch order, with None as `out` in place; a FRESH output is filled in."""
    adapter = adapters.get(library_of(type(operands[A])))
    if adapter is None:
        raise _explain(TypeError("the matrix is not an array"), recipe, operands, backend)
    mode = adapter.mode()
    if mode is None:
        return _trace(adapter, recipe, operands, backend)
    if backend is None:
        backend = ambient_backend()

    signature, roles = adapter.signature, roles_of(recipe)
    parts: list[Hashable] = [recipe, backend, mode]
    addresses, fresh = operands.copy(), 0
    try:
        for k, value in enumerate(operands):
            if type(value) is float or value is None:
                parts.append(type(value))
            elif value is FRESH:
                parts.append(FRESH)
                fresh = k
            elif roles[k].may_be_number and (number := as_number(roles[k].name, value)) is not None:
                parts.append(type(number))
                operands[k] = addresses[k] = number
            else:
                part, addresses[k] = signature(value)
                parts.append(part)
        key = tuple(parts)
        call = calls.get(key)
    except Exception as error:
        raise _explain(error, recipe, operands, backend) from None

    if call is None:
        call = calls.prepare(key, recipe, operands, backend)
    if fresh:
        operands[fresh] = _step_output(adapter, recipe, operands)
        addresses[fresh] = adapter.address(operands[fresh])
    if operands[OUT] is None:
        operands[OUT], addresses[OUT] = operands[A], addresses[A]
    call(operands, addresses)


def _step_output(adapter: Adapter, recipe: str, operands: list[Any]) -> Any:
    state = operands[A]
    shape = (*operands[-1].shape, *state.shape[1:-1]) if recipe.endswith("index") else state.shape[:-1]
    return adapter.empty(state if adapter.is_complex(state) else operands[X], shape)


def _trace(adapter: Adapter, recipe: str, operands: list[Any], backend: str | None) -> None:
    written = written_by(recipe)
    if operands[written[-1]] is FRESH:
        operands[written[-1]] = _step_output(adapter, recipe, operands)
    adapter.trace(recipe, tuple(operands), (A if operands[OUT] is None else OUT, *written[1:]), backend)


def replay(recipe: str, operands: Sequence[Any], backend: str | None, *, check_only: bool = False) -> None:
    """Make the call that `Adapter.trace` was given, now on real arrays; or only raise what it would raise."""
    if check_only:
        choose(validate(recipe, operands), ambient_backend() if backend is None else backend)
    else:
        run(shared_calls, recipe, list(operands), backend)


def _explain(error: Exception, recipe: str, operands: Sequence[Any], backend: str | None) -> Exception:
    """Why no key could be made: some argument is of the wrong kind, and validation knows which."""
    try:
        validate(recipe, operands)
        if backend is not None:
            named(backend)
    except Exception as reason:
        return reason
    return error


def bind(problem: Problem, choice: Choice) -> Call:
    """Decide once all that surrounds a launch: aliasing, workspace, device, stream and version counters."""
    adapter = adapter_named(problem.library)
    launch, name, device = choice.compiled.launch, choice.installed.name, problem.device
    by_address = choice.installed.backend.takes == "addresses"
    on_gpu, ordinal = device.kind in GPU_KINDS, device.ordinal
    current_device, stream, mark_written = adapter.current_device, adapter.stream, adapter.mark_written
    inputs_to_copy = Aliasing(problem).inputs_to_copy
    to_mark = written_by(problem.recipe) if by_address else ()
    workspace = -(-choice.compiled.workspace // problem.a.itemsize)

    def call(operands: Sequence[Any], addresses: Sequence[Any]) -> None:
        if clashes := inputs_to_copy(addresses):
            return call_on_copies(operands, clashes)
        arguments = addresses if by_address else operands
        if workspace:
            memory = adapter.empty(operands[A], (workspace,), temporary=True)
            arguments = (*arguments, adapter.address(memory) if by_address else memory)
        if not on_gpu:
            launch(0, *arguments)
        elif current_device() == ordinal:
            launch(stream(ordinal), *arguments)
        else:
            with adapter.on_device(device):
                launch(stream(ordinal), *arguments)
        for k in to_mark:
            mark_written(operands[k])

    def call_on_copies(operands: Sequence[Any], clashes: list[int]) -> None:
        copies = [adapter.copy(value) if k in clashes else value for k, value in enumerate(operands)]
        if "out" not in problem.features:
            copies[OUT] = None
        run(shared_calls, problem.recipe, copies, name)

    return call
