"""A process's first work, after imports: a call with empty caches or with its kernel on disk, and an LU with neither.

Run as a script, it prints those times for one backend.
"""

import gc
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from statistics import median

KINDS = ("cold", "from disk", "a cold LU")
_TOOLCHAINS = {"cute": ("cutlass.cute", "tvm_ffi"), "triton": ("triton",), "cupy": ("cupy",)}
_CACHES = ("GERU_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")


def first_calls(backends: list[str], repeats: int) -> dict[str, dict[str, float]]:
    """Medians by backend and kind. Most of the wait is for imports, so the backends go at the same time."""

    def measure(backend: str) -> dict[str, float]:
        return json.loads(subprocess.check_output([sys.executable, "-P", __file__, backend, str(repeats)]))

    with ThreadPoolExecutor() as pool:
        return dict(zip(backends, pool.map(measure, backends), strict=True))


def _first_call(backend: str, kind: str) -> float:
    import torch

    import geru

    for module in _TOOLCHAINS.get(backend, ()):  # not before the fork: importing the CuTe DSL starts CUDA
        importlib.import_module(module)
    A, x = torch.zeros(2048, 2048, device="cuda"), torch.ones(2048, device="cuda")
    views = [(A[k:, k:], A[k:, k - 1], A[k - 1, k:]) for k in range(1, len(A))] if "LU" in kind else [(A, x, x)]
    torch.cuda.synchronize()
    gc.collect()  # the imports have made a full collection due, which would fall on whatever runs next
    start = time.perf_counter()
    for operands in views:
        geru.geru(*operands, backend=backend)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _main(backend: str, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        caches = [os.path.join(folder, name) for name in _CACHES]
        os.environ.update(zip(_CACHES, caches, strict=True))
        importlib.import_module("torch")
        samples: dict[str, list[float]] = {kind: [] for kind in KINDS}
        for _ in range(repeats):
            for kind in KINDS:
                for cache in caches if "cold" in kind else ():
                    shutil.rmtree(cache, ignore_errors=True)
                    os.mkdir(cache)
                # Each fork is a process that has imported torch and done nothing else.
                with ProcessPoolExecutor(1, get_context("fork")) as process:
                    samples[kind].append(process.submit(_first_call, backend, kind).result())
    print(json.dumps({kind: median(own) for kind, own in samples.items()}))


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
