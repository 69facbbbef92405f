"""The calls whose host time is measured. Their arrays are so small that the card keeps up."""

from collections.abc import Callable, Iterable
from typing import Any

import geru

from .cases import ALPHA, Step, Update
from .layers import RAW, DeltaRule

KINDS = ("geru", "plan", "step", "decode")
LAYER = DeltaRule((1, 4, 64, 64))


def decode_call(function: Callable[..., Any]) -> Callable[[], Any]:
    """For geru's function or fla's, which take the same arguments."""
    arguments = LAYER.arrays()
    arguments |= {"initial_state": arguments.pop("S"), "output_final_state": True, "state_v_first": True, **RAW}
    return lambda: function(**arguments)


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
    if LAYER.exists:  # it takes no backend, and entering `geru.use` would be timed too
        from geru_torch.decode import gated_delta_rule_

        calls["decode auto"] = decode_call(gated_delta_rule_)
    return calls
