"""The warm path: a key, a look-up and a launch. Every line here is paid for on every call."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from geru._bounded import Bounded
from geru._cards import GPU_KINDS
from geru._choice import Choice, ambient_backend, choose
from geru._overlap import Aliasing, window
from geru._problem import Problem
from geru._protocol import Adapter
from geru._registry import adapter_for, adapter_named, named
from geru._validate import as_number, validate

#: Runs a call, given its six operands and then their six addresses. A number stands for its own address.
Call: TypeAlias = Callable[[tuple[Any, ...], Any, Any, Any, Any, Any, Any], None]


class Calls(Bounded[Hashable, Call]):
    """Prepared calls by signature."""

    def choose(self, problem: Problem, backend: str | None) -> Choice:
        return choose(problem, backend)


shared_calls = Calls(2048)


def update(
    calls: Calls, op: str, a: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any, backend: str | None
) -> Any:
    adapter = adapter_for(type(a))
    if adapter is None:
        validate(op, a, x, y, alpha, beta, out)
        raise AssertionError("validation accepted an A that has no adapter")
    target = a if out is None else out
    mode = adapter.mode()
    if mode is None:
        adapter.trace(op, a, x, y, alpha, beta, out, backend)
        return target
    if backend is None:
        backend = ambient_backend()

    signature = adapter.signature
    try:
        a_key, a_at = signature(a)
        x_key, x_at = signature(x)
        y_key, y_at = signature(y)
        out_key, out_at = (None, a_at) if out is None else signature(out)
        alpha_key = beta_key = None
        alpha_at, beta_at = alpha, beta
        if type(alpha) is not float:
            alpha, alpha_key, alpha_at = _scalar(adapter, "alpha", alpha)
        if type(beta) is not float:
            beta, beta_key, beta_at = _scalar(adapter, "beta", beta)
        key = (op, backend, mode, a_key, x_key, y_key, alpha_key, beta_key, out_key)
        call = calls.get(key)
    except Exception as error:
        raise _explain(error, op, a, x, y, alpha, beta, out, backend) from None

    if call is None:
        problem = validate(op, a, x, y, alpha, beta, out)
        call = calls.put(key, bind(op, problem, calls.choose(problem, backend)))
    call((a, x, y, alpha, beta, target), a_at, x_at, y_at, alpha_at, beta_at, out_at)
    return target


def _scalar(adapter: Adapter, name: str, value: Any) -> tuple[Any, Hashable, Any]:
    """The value to pass on, its key and its address, for a scalar that is not a plain float."""
    number = value if type(value) is complex else as_number(name, value)
    if number is None:
        return value, *adapter.signature(value)
    return number, None if type(number) is float else complex, number


def _explain(error: Exception, op: str, *arguments: Any) -> Exception:
    """Why no key could be made: some argument is of the wrong kind, and validation knows which."""
    *operands, backend = arguments
    try:
        validate(op, *operands)
        if backend is not None:
            named(backend)
    except Exception as reason:
        return reason
    return error


def bind(op: str, problem: Problem, choice: Choice) -> Call:
    """Decide once all that surrounds a launch: aliasing, device, stream and version counter."""
    adapter = adapter_named(problem.library)
    launch, name, device = choice.compiled.launch, choice.installed.name, problem.device
    by_address = choice.installed.backend.takes == "addresses"
    on_gpu, ordinal = device.kind in GPU_KINDS, device.ordinal
    current_device, stream, mark_written = adapter.current_device, adapter.stream, adapter.mark_written

    aliasing = Aliasing(problem)
    x_low, x_high = window(problem.x, problem.out)
    y_low, y_high = window(problem.y, problem.out)
    has_out = "out" in problem.features
    more_to_check = has_out or "array-scalars" in problem.features

    def call(operands: tuple[Any, ...], a: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any) -> None:
        near = more_to_check or x_low < x - out < x_high or y_low < y - out < y_high
        if near and (clashes := aliasing.inputs_to_copy((a, x, y, alpha, beta, out))):
            return call_on_copies(operands, clashes)
        if not by_address:
            a, x, y, alpha, beta, out = operands
        if not on_gpu:
            launch(0, a, x, y, alpha, beta, out)
        elif current_device() == ordinal:
            launch(stream(ordinal), a, x, y, alpha, beta, out)
        else:
            with adapter.on_device(device):
                launch(stream(ordinal), a, x, y, alpha, beta, out)
        if by_address:
            mark_written(operands[5])

    def call_on_copies(operands: tuple[Any, ...], clashes: list[int]) -> None:
        a, x, y, alpha, beta, out = (adapter.copy(v) if k in clashes else v for k, v in enumerate(operands))
        update(shared_calls, op, a, x, y, alpha, beta, out if has_out else None, name)

    return call
