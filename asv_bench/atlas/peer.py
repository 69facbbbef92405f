"""The same calls by torch.compile."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch
import torch._inductor.config

from asv_bench.atlas.formulas import results
from asv_bench.suite.ordinary import Call

NAME = "torch.compile"

# The warm-up shares the card among processes. torch.compile must not keep what it would tune under that load.
torch._inductor.config.autotune_local_cache = False


def sample(calls: list[Call], count: int, seed: int) -> list[Call]:
    """Some of the calls, of real types alone, since Inductor generates no complex code."""
    real = [call for call in calls if not call.dtype.startswith("complex")]
    return Random(seed).sample(real, min(count, len(real)))


def forms(call: Call) -> list[Callable[..., Any]]:
    """The call compiled with and without Inductor's tuning, which at times picks the slower kernel."""
    real = getattr(torch, call.real)

    def in_place(**arrays: Any) -> None:
        for name, value in results(call, arrays, real).items():
            if name == "S" and "index" in arrays:
                arrays[name][arrays["index"]] = value.to(arrays[name].dtype)
            else:
                arrays[name].copy_(value)

    torch.compiler.reset()  # or it would stop compiling this function after a few calls
    tunings: list[Any] = [{"triton.autotune_pointwise": is_tuned} for is_tuned in (True, False)]
    return [torch.compile(in_place, fullgraph=True, dynamic=False, options=options) for options in tunings]
