"""Checking and timing one call. What goes wrong is recorded, so that the other figures are not lost."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import geru
from asv_bench.atlas import eager, peer
from asv_bench.atlas.check import check
from asv_bench.atlas.traffic import traffic
from asv_bench.suite.cases import Arrays
from asv_bench.suite.ordinary import Call

Record = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    device: str
    #: In bytes per second.
    roof: float
    #: It gives the seconds of one call, and takes turns with the sets of arrays.
    timer: Callable[[Callable[..., Any], Sequence[Arrays]], float]

    def measure(self, call: Call, contestants: list[str]) -> Record:
        """Each contestant is "auto", a backend, eager torch or the peer."""
        runs: dict[str, Record] = {name: {} for name in contestants}
        for name, run in runs.items():
            try:
                if name == peer.NAME:
                    run |= max((self._time(call, form) for form in peer.forms(call)), key=lambda timed: timed["share"])
                elif name == eager.NAME:
                    run |= self._time(call, functools.partial(eager.run, call), is_checked=False)
                else:
                    backend = None if name == "auto" else name
                    plan = call.plan(backend, call.empty_arrays(self.device))
                    run["kernel"] = _kernel_of(plan)  # kept if the result is wrong
                    run |= self._time(call, functools.partial(call.run, backend))
            except Exception as error:
                run["failure"] = f"{type(error).__name__}: {error}"
        return {"case": call.name, "bytes": traffic(call), "runs": runs}

    def _time(self, call: Call, run: Callable[..., Any], is_checked: bool = True) -> Record:
        torch.manual_seed(0)
        sets = [call.arrays(self.device) for _ in range(2)]  # so that L2 holds nothing of one when its turn comes
        if is_checked:
            check(call, run, sets[0])
        seconds = self.timer(run, sets)
        return {"seconds": seconds, "share": traffic(call) / self.roof / seconds}


def _kernel_of(plan: geru.Plan) -> str:
    """The backend, and the summary with which a printed plan ends. A line that repeats is kept once."""
    _, _, summary = str(plan).partition("\n  kernel ")
    return "; ".join(dict.fromkeys([plan.backend, *map(str.strip, summary.splitlines())]))
