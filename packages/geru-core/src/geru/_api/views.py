"""Calls that are made on views of the caller's arrays. Making the views would take longer than the call itself.

A kernel is given addresses. If each view starts where its array does, a repeat can launch from the arrays themselves.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from geru._api.calls import OPERATION_OF
from geru._ops.operation import FRESH
from geru._protocol.adapter import Adapter
from geru._runtime.choice import ambient_backend
from geru._runtime.dispatch import call, find_or_prepare, shared_calls
from geru._runtime.prepared import Prepared
from geru._runtime.registry import adapters, library_of
from geru._runtime.shortcut import Shortcut


def call_on_views(
    op: Callable[..., Any],
    arguments: Callable[..., dict[str, Any]],
    arrays: Sequence[Any],
    settings: tuple[Hashable, ...],
) -> None:
    """Do `op(**arguments(*arrays, *settings))`. A repeat on arrays of the same layouts skips `arguments`.

    So what that returns may depend only on the settings and the layouts. Each array in it must be one of `arrays`, or
    a view that starts at the same address; that includes the outputs. The first array is never None, but others may be.
    """
    library = library_of(type(arrays[0]))  # first, since it may add to `adapters`, and Dynamo reads that only once
    adapter = adapters.get(library)
    if adapter is None or adapter.tracing():
        op(**arguments(*arrays, *settings))
        return
    present, backend = [array for array in arrays if array is not None], ambient_backend()
    try:
        key: Hashable = arguments, settings, backend, arrays[0].shape, *[array is None for array in arrays]
        quick = shared_calls.shortcuts.get(key)
    except TypeError:  # a size or a setting is symbolic
        key = quick = None
    if quick is not None and quick(*present) is not None:
        return

    recipe, _, operands = OPERATION_OF[op].arguments(**arguments(*arrays, *settings))
    call(recipe, backend, operands)
    if key and not adapter.intercepts(present):
        prepared, _ = find_or_prepare(shared_calls, recipe, list(operands), backend)
        if prepared.kind.form.by_address and (quick := _shortcut_from(present, prepared, operands, adapter)):
            shared_calls.shortcuts.put(key, quick)


def _shortcut_from(arrays: list[Any], prepared: Prepared, operands: Sequence[Any], adapter: Adapter) -> Shortcut | None:
    """A shortcut that takes the caller's arrays, or None unless it is plain which one each operand is a view of."""
    numbers = dict(prepared.kind.form.numbers)
    by_address = {adapter.address(array): k for k, array in enumerate(arrays)}
    if len(by_address) < len(arrays) or any(value is FRESH for value in operands):
        return None
    # The values of slots are checked on the host, and for that an address is not enough.
    checked = prepared.kind.parsed.indices if prepared.kind.form.checks_slots else ()
    if not all(any(operands[k] is array for array in arrays) for k in checked):
        return None
    sources: list[int] = []
    others: list[Any] = []
    for position, value in enumerate(operands):
        if value is None or position in numbers:
            sources.append(len(arrays) + len(others))
            others.append(value)
        elif (source := by_address.get(adapter.address(value))) is not None:
            sources.append(source)
        else:
            return None
    matches, pick, rest = adapter.matcher(arrays), operator.itemgetter(*sources), tuple(others)
    unguarded = prepared.shortcut_with(lambda *operands: True)
    return lambda *arrays: unguarded(*pick(arrays + rest)) if matches(*arrays) else None
