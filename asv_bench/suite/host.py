"""The calls whose host time is measured. Their arrays are so small that the card keeps up."""

from collections.abc import Callable, Iterable
from typing import Any

import geru

from .cases import ALPHA, Step, Update

KINDS = ("geru", "plan", "step")


def geru_calls(backends: Iterable[str]) -> dict[str, Callable[[], Any]]:
    """By "kind backend", where the backend may be "auto"."""
    A, x, y = Update((64, 64)).arrays().values()
    S, v, k, q, beta, decay = Step((1, 4, 64, 64)).arrays().values()
    calls: dict[str, Callable[[], Any]] = {}

    def add(name: str, backend: str | None) -> None:
        plan = geru.plan(A, x, y, ALPHA, backend=backend)
        calls[f"geru {name}"] = lambda: geru.geru(A, x, y, ALPHA, backend=backend)
        calls[f"plan {name}"] = lambda: plan(A, x, y)
        calls[f"step {name}"] = lambda: geru.step(S, v, k, beta, decay=decay, probe=k, query=q, backend=backend)

    for name in backends:
        add(name, None if name == "auto" else name)
    return calls
