"""Calls that are made on views of the caller's arrays. Making the views would take longer than the call itself.

A kernel is given addresses. If each view starts where its array does, an entry can launch from the arrays themselves.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from geru._api.calls import OPERATION_OF
from geru._base.bounded import Bounded
from geru._base.positions import A
from geru._base.symbolic import Symbol, Trace, computed
from geru._ops.operation import Call
from geru._protocol.adapter import Adapter
from geru._runtime import steps
from geru._runtime.buffer import Buffer
from geru._runtime.choice import ambient_backend, choose
from geru._runtime.dispatch import StandIn, add_and_run, direct_calls, run_first
from geru._runtime.entry import Entry, Tracer
from geru._runtime.registry import adapters, library_of
from geru._runtime.validate import as_number, describe

#: Such an entry serves one size, and tracing it takes as long as some dozens of calls that make their views.
CALLS_BEFORE_AN_ENTRY = 16
_calls: Bounded[Hashable, int] = Bounded(1024)


def call_on_views(
    op: Callable[..., Any],
    arguments: Callable[..., dict[str, Any]],
    arrays: Sequence[Any],
    settings: tuple[Hashable, ...],
) -> None:
    """Do `op(**arguments(*arrays, *settings))`. Once the same layouts have come often, it skips `arguments`.

    So what that returns may depend only on the settings and the layouts. Each array in it must be one of `arrays`, or
    a view that starts at the same address; that includes the outputs. The first array is never None, but others may be.
    The second may be a `Deferred`, for which `arguments` gets its matrix.
    """
    if isinstance(arrays[1], StandIn):
        return arrays[1]._run_on_views(partial(_call_of, op, arguments, settings), (arguments, settings), arrays)
    library = library_of(type(arrays[0]))  # first, since it may add to `adapters`, and Dynamo reads that only once
    adapter = adapters.get(library)
    if adapter is None or adapter.tracing():
        op(**arguments(*arrays, *settings))
        return
    backend = ambient_backend()
    try:
        entries = direct_calls.entries(key := (arguments, settings, backend, arrays[0].shape))
    except TypeError:  # a size or a setting is a compiler's symbol
        entries = None
    if entries and run_first(entries, arrays) is not None:
        return
    if entries is None or adapter.intercepts(arrays) or not _has_come_often(key):
        op(**arguments(*arrays, *settings))
        return
    add_and_run(entries, _entry(adapter, partial(_call_of, op, arguments, settings), arrays, backend), arrays)


def step_on_views(buffer: Buffer, on_views: Callable[..., Call], key: Hashable, arrays: Sequence[Any]) -> bool:
    """`call_on_views` on the value of a deferred matrix. It does nothing, and says so, if the view cuts matrices up."""
    backend = ambient_backend()
    key = key, backend, buffer.key, arrays[0].shape
    if arrangement := buffer.arrangements.get(key):
        buffer.before_a_step(backend)
        if run_first(direct_calls.entries((key, arrangement)), (*arrays, *buffer.views(arrangement))) is not None:
            return True

    recipe, _, operands = on_views(*arrays)
    if sorted(operands[A].shape[-2:]) != sorted(buffer.matrix.shape[-2:]):
        return False
    kind, arrangement = steps.kind_of(buffer, recipe, operands), buffer.arrangement_of(operands[A])
    if kind != "append" or buffer.adapter.intercepts(arrays) or not _has_come_often(key):
        steps.step(buffer, recipe, backend, operands)
        return True

    def with_the_buffer(*given: Any) -> Call:
        return steps.recipe_of(kind, recipe), None, [*on_views(*given[:count])[2], *given[count:]]

    count, arrays = len(arrays), (*arrays, *buffer.views(buffer.arrangements.put(key, arrangement)))
    buffer.before_a_step(backend)
    entry = _entry(buffer.adapter, with_the_buffer, arrays, backend)
    add_and_run(direct_calls.entries((key, arrangement)), entry, arrays)
    return True


def _has_come_often(key: Hashable) -> bool:
    return _calls.put(key, _calls.get(key, 0) + 1) >= CALLS_BEFORE_AN_ENTRY


def _call_of(op: Callable[..., Any], arguments: Callable[..., Any], settings: Sequence[Any], *arrays: Any) -> Call:
    return OPERATION_OF[op].arguments(**arguments(*arrays, *settings))


def _entry(adapter: Adapter, on_views: Callable[..., Call], arrays: Sequence[Any], backend: str | None) -> Entry:
    """It calls `on_views` only if it needs a view itself, and the adapter has no quicker way to that."""
    with closing(Trace()) as trace:
        parameters = [trace.parameter(array) for array in arrays]
        call = computed(on_views, *parameters)
        recipe, _, values = call.value
        infos = describe(recipe, values)[1]
        tracer = Tracer(
            trace=trace, adapter=adapter, recipe=recipe, choose=lambda problem: choose(problem, backend), is_exact=True
        )
        present = list({id(own): own for own in tracer.guarded(parameters) if own is not None}.values())

        operands, owners = list(values), list(values)
        for k, value in enumerate(values):
            if k in infos:
                operands[k] = next((own for own in present if own.value is value), call[2][k])
                owners[k] = _owner_of(adapter, operands[k], present)
                if owners[k] is not operands[k] and (viewer := adapter.viewer(owners[k].value, value)):
                    operands[k] = computed(viewer, owners[k])
            elif (number := as_number("a setting", value)) is not None:
                operands[k] = owners[k] = number
        tracer.call(operands, owners)
        return trace.function(True)


def _owner_of(adapter: Adapter, view: Symbol, arrays: Sequence[Symbol]) -> Symbol:
    """The array that starts where the view does; or the view itself, unless there is just one."""
    found = [array for array in arrays if adapter.address(array.value) == adapter.address(view.value)]
    if len(found) > 1:  # a later call whose arrays lie apart then gets an entry of its own
        view.trace.guard("{} == {}", True, *(computed(adapter.address, array) for array in found[:2]))
    return found[0] if len(found) == 1 else view
