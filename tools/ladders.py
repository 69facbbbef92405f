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
from asv_bench.suite.cases import ALPHA, Update, on_host
from asv_bench.suite.timing import device_seconds, roof

TIMED = [Update((16384, 16384)), Update((16384, 16384), "float16"), Update((8191, 8193), "float16")]
CHECKED = [Update(shape, dtype) for shape in [(37, 2568), (35, 2571)] for dtype in ("float32", "float16")]


def on_cupy(rung: Callable[..., None]) -> Callable[..., None]:
    """Give it views of the torch tensors, on torch's stream."""
    import cupy

    def call(A: Any, x: Any, y: Any, alpha: float) -> None:
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            rung(*map(cupy.asarray, (A, x, y)), alpha)

    return call


def takes(rung: Callable[..., None], case: Update) -> bool:
    """Whether the rung accepts the case. If it does, it must be right."""
    arrays = case.arrays()
    rows = list(range(case.shape[0])) if case in CHECKED else [0, case.shape[0] - 1]
    (expected,) = case.expected(arrays, rows)
    try:
        rung(**arrays, alpha=ALPHA)
    except ValueError as error:
        if "whole vectors" in str(error):
            return False
        raise
    tolerance = 2e-3 if case.dtype == "float16" else 1e-5
    np.testing.assert_allclose(on_host(arrays["A"][rows]), expected, rtol=tolerance, atol=tolerance)
    return True


def share(rung: Callable[..., None], case: Update, rate: float) -> float:
    arrays = case.arrays()
    return case.traffic(arrays) / rate / device_seconds(functools.partial(rung, alpha=ALPHA), [arrays])


def main(out: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent / "docs" / "tutorials"))
    rate, ladders = roof(), {}
    for name in ("triton", "cute", "cupy"):
        rungs = {
            r.__name__: on_cupy(r) if name == "cupy" else r for r in importlib.import_module(f"ladder_{name}").RUNGS
        }
        rungs[f"geru-{name}"] = functools.partial(geru.geru, backend=name)
        for title, rung in rungs.items():
            if not any([takes(rung, case) for case in CHECKED]):  # noqa: C419 (each case must run)
                raise SystemExit(f"{name} {title} accepted no case, and so was not checked")
        ladders[name] = {
            title: {case.name: share(rung, case, rate) if takes(rung, case) else None for case in TIMED}
            for title, rung in rungs.items()
        }
        print(name, json.dumps(ladders[name], ensure_ascii=False), flush=True)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(
        json.dumps({"card": torch.cuda.get_device_name(), "roof": rate, "ladders": ladders}, indent=1) + "\n"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/ladders.json"))
