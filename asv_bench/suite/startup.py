"""The first call of a process, after imports: with empty caches, and with the kernels on disk.

Run as a script, it prints those two times for one backend.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

REPEATS = 2
KINDS = ("cold", "from disk")
_TOOLCHAINS = {"cute": ("cutlass.cute", "tvm_ffi"), "triton": ("triton",), "cupy": ("cupy",)}
_CACHES = ("GERU_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")


def first_calls(backend: str) -> dict[str, float]:
    done = subprocess.run([sys.executable, "-P", __file__, backend], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def _first_call(backend: str) -> float:
    import torch

    import geru

    for module in _TOOLCHAINS.get(backend, ()):  # not before the fork: importing the CuTe DSL starts CUDA
        importlib.import_module(module)
    A, x = torch.zeros(2048, 2048, device="cuda"), torch.ones(2048, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    geru.geru(A, x, x, backend=backend)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _main(backend: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        caches = [os.path.join(folder, name) for name in _CACHES]
        os.environ.update(zip(_CACHES, caches, strict=True))
        importlib.import_module("torch")
        best = dict.fromkeys(KINDS, float("inf"))
        for _ in range(REPEATS):
            for cache in caches:
                shutil.rmtree(cache, ignore_errors=True)
                os.mkdir(cache)
            for kind in KINDS:
                # Each fork is a process that has imported torch and done nothing else.
                with ProcessPoolExecutor(1, get_context("fork")) as process:
                    best[kind] = min(best[kind], process.submit(_first_call, backend).result())
    print(json.dumps(best))


if __name__ == "__main__":
    _main(sys.argv[1])
