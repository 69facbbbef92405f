"""Whether a call may have `EngineSlots`."""

from collections.abc import Sequence
from typing import Any

from geru._ops.engine_slots import FEATURE
from geru._runtime import registry
from geru._runtime.choice import ambient_backend


def takes_engine_slots(arrays: Sequence[Any]) -> bool:
    """Whether a call on these arrays is plain and eager, and may go to a backend with the feature "engine-slots".

    The first array is never None, but others may be.
    """
    adapter = registry.adapter_named(registry.library_of(type(arrays[0])))
    if adapter.tracing() or adapter.intercepts(arrays):
        return False
    kind, name = adapter.describe(arrays[0]).device.kind, ambient_backend()
    backends = [own.backend for own in (registry.working() if name is None else [registry.named(name, kind)])]
    return any(FEATURE in own.features and (own.devices is None or kind in own.devices) for own in backends)
