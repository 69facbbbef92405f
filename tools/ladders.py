"""Check every rung of the tutorials against the reference, and time it: `nox -s ladders`."""

import functools
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import geru
from asv_bench.report import write_json
from asv_bench.suite import webgpu
from asv_bench.suite.cases import ALPHA, Arrays, Case, Update
from asv_bench.suite.timing import device_seconds, roof
from tools.ladder_jobs import JOBS, Call, Rung, check, judge, takes

TUTORIALS = Path(__file__).parent.parent / "docs" / "tutorials"
#: Each is a file of rungs, and its name begins with that of the backend in the same language.
LADDERS = sorted(path.stem.removeprefix("ladder_") for path in TUTORIALS.glob("ladder_*.py"))
#: The share of the roof of each case, or None if it was refused.
Shares = dict[str, float | None]


def rungs_of(ladder: str) -> dict[str, list[Rung]]:
    """For each job."""
    return importlib.import_module(f"ladder_{ladder}").RUNGS


def on_tensors(language: str, rung: Rung) -> Rung:
    """What calls the rung with torch tensors, on torch's stream."""

    def through_cupy(*arguments: Any) -> None:
        import cupy

        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            rung(*(cupy.asarray(a) if isinstance(a, torch.Tensor) else a for a in arguments))

    if language == "cute":
        return functools.partial(importlib.import_module("cute_launch").launch, rung)
    return through_cupy if language == "cupy" else rung


def share(call: Call, case: Case, rate: float) -> float | None:
    if not takes(call, case):
        return None
    arrays = case.arrays()
    return case.traffic(arrays) / rate / device_seconds(call, [arrays])


def on_cuda(language: str, name: str, rungs: list[Rung], rate: float) -> dict[str, Shares]:
    job = JOBS[name]
    calls = job.peers | {rung.__name__: functools.partial(job.call, on_tensors(language, rung)) for rung in rungs}
    for call in calls.values():
        judge(call, job)
    found = {title: {case.name: share(call, case, rate) for case in job.timed} for title, call in calls.items()}
    shipped = {case.name: share(functools.partial(case.run, language), case, rate) for case in job.timed}
    return found | {f"geru-{language}": shipped}


def wgsl_call(rung: Rung, case: Case) -> tuple[Callable[[], None], Arrays]:
    """What runs the rung on new arrays of the case, and those arrays. Its first run is checked."""
    arrays = webgpu.arrays_of(case)
    (A, x, y), rows = arrays.values(), slice(None, None, max(1, case.shape[0] // 128))
    expected = geru.reference.geru(np.asarray(A[rows]), np.asarray(x[rows]), np.asarray(y), ALPHA)
    call = functools.partial(rung, A.device, [array.buffer for array in (A, x, y)], *A.shape, ALPHA)
    call()
    check(case, [np.asarray(A[rows])], [expected])
    return call, arrays


def on_webgpu(rungs: list[Rung], rate: float) -> dict[str, Shares]:
    if webgpu.is_software():
        raise RuntimeError("WebGPU has only a software driver here")
    case, found = Update((16384, 16384)), {}
    for rung in rungs:
        wgsl_call(rung, JOBS["update"].checked[0])
        call, arrays = wgsl_call(rung, case)
        found[rung.__name__] = webgpu.device_seconds(call)
    found["geru-wgpu"] = webgpu.device_seconds(functools.partial(case.run, "wgpu", **arrays))
    return {title: {case.name: webgpu.traffic(case, arrays) / rate / seconds} for title, seconds in found.items()}


def main(out: Path) -> None:
    sys.path.insert(0, str(TUTORIALS))
    rate, failures = roof(), []
    results: dict[str, Any] = {"card": torch.cuda.get_device_name(), "roof": rate, "ladders": {}}
    for ladder in LADDERS:
        language = ladder.partition("_")[0]
        for job, rungs in rungs_of(ladder).items():
            try:
                found = on_webgpu(rungs, rate) if language == "wgsl" else on_cuda(language, job, rungs, rate)
            except Exception as error:  # reported at the end, so that the other figures are not lost
                failures.append(f"{ladder}, {job}: {error!r}")
                continue
            print(ladder, job, json.dumps(found, ensure_ascii=False), flush=True)
            results["ladders"].setdefault(ladder, {})[job] = found
            write_json(results, out)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/ladders.json"))
