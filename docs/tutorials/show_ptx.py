"""Compile one of geru's kernels and print its PTX. That needs no GPU."""

import argparse
import importlib
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np

import geru
from geru._api.plan import Request
from geru._kernels.families import Schedule
from geru.toolkit import KernelSpec


def request(op: str, A: Any) -> Request:
    """The update, or the delta rule of the tutorials for one token or for eight."""
    *batch, m, n = (8, *A.shape) if op == "scan" else A.shape
    x, y = np.empty((*batch, m), A.dtype), np.empty((*batch, n), A.dtype)
    if op == "ger":
        return Request(geru.geru, (A, x, y, 0.5), {})
    others = {"decay": np.empty((*batch, 1, n), np.float32), "probe": y, "query": np.empty_like(y)}
    return Request(getattr(geru, op), (A, x, y, 0.5), others)


def spec_of(language: str, call: Request, architecture: str) -> KernelSpec:
    """That of the first launch that core would make."""
    backend = getattr(importlib.import_module(f"geru_{language}._backend"), f"{language.capitalize()}Backend")()
    device = replace(backend.device_info(architecture, "a card"), processors=132)
    schedule = Schedule(call.problem, device, partial(backend.supports, architecture=architecture))
    return schedule.launches(schedule.configs[0])[0][0].spec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", choices=["cute", "triton"])
    parser.add_argument("op", choices=["ger", "step", "scan"])
    parser.add_argument("--shape", type=int, nargs="+", default=[64, 128, 128], help="the batch, the rows, the columns")
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32", "float64"])
    parser.add_argument("--column-major", action="store_true")
    parser.add_argument("--arch", default="sm_90")
    options = parser.parse_args()

    *batch, m, n = options.shape
    A = np.empty((*batch, n, m), options.dtype).mT if options.column_major else np.empty(options.shape, options.dtype)
    spec = spec_of(options.language, request(options.op, A), options.arch)
    print(spec, file=sys.stderr)
    print(importlib.import_module(f"geru_{options.language}._compile").ptx(spec, options.arch))


if __name__ == "__main__":
    main()
