"""The edge and view cases of the conformance suite, under compute-sanitizer: `nox -s sanitize`."""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# A sanitizer that cannot see the kernels would pass anything, so each tool must first catch one of these.
FAULTS = {
    "memcheck": ("a[threadIdx.x] = 1;", "Invalid __global__ write"),
    "racecheck": ("__shared__ volatile int s[64]; s[threadIdx.x] = 1; a[0] = s[63 - threadIdx.x];", "Race reported"),
}
FOUND_ERRORS = 99
PLACES = ("torch-cuda", "cupy")
KERNELS = Path("build/kernels").absolute()
LOGS = Path("build/sanitize")


def python(name: str, tool: str | None, *arguments: str) -> tuple[int, str]:
    """The exit status and the output, which also grows in a log so that a long run can be watched."""
    # Libraries probe the driver with calls that are meant to fail.
    options = ["--target-processes=application-only", "--report-api-errors=no", f"--error-exitcode={FOUND_ERRORS}"]
    options.append("--launch-timeout=600")  # by default it gives up after 10 s, and the process then hangs
    command = [*(["compute-sanitizer", f"--tool={tool}", *options] if tool else []), sys.executable, "-u", *arguments]
    path = LOGS / f"{name.replace(' ', '-')}.log"
    with path.open("w") as log:
        done = subprocess.run(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return done.returncode, path.read_text()


def catches_a_fault(tool: str) -> bool:
    statements, report = FAULTS[tool]
    code = f'extern "C" __global__ void faulty(int* a) {{ {statements} }}'
    launch = f"cupy.RawKernel({code!r}, 'faulty')((1,), (64,), (a := cupy.empty(63, 'i'),))"
    status, output = python(tool, tool, "-c", f"import cupy; cupy.cuda.set_allocator(None); {launch}; a.get()")
    caught = status != 0 and report in output
    print(f"{tool} caught a planted fault" if caught else f"{tool} MISSED a planted fault:\n{output}", flush=True)
    return caught


def passes(tool: str | None, backend: str, places: Sequence[str], jobs: int = 1) -> bool:
    name, start = " ".join([tool or "plain", backend, *places]), time.perf_counter()
    options = ["--tight", f"--cache={KERNELS}", f"--jobs={jobs}", *(f"--on={place}" for place in places)]
    for_pytest = ["-m", "edges", "-o", "faulthandler_timeout=60"]  # a test that stalls logs where
    status, output = python(name, tool, "-m", "geru_conformance", backend, *options, *for_pytest)
    summary = [line for line in output.splitlines() if "SUMMARY" in line or line.startswith("total")]
    print(
        "\n  ".join([f"{name}, {time.perf_counter() - start:.0f} s:", *([output] if status else summary)]), flush=True
    )
    return status == 0


def main(backends: list[str]) -> int:
    """One sanitizer serves several workers so unevenly that some never start, so each run is one process.

    A plain run with many workers goes first, and leaves the compiled kernels for the rest.
    """
    cores = min(16, os.cpu_count() or 1)
    LOGS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(cores) as pool:
        first = [pool.submit(catches_a_fault, tool) for tool in FAULTS]
        first += [pool.submit(passes, None, name, PLACES, max(1, cores // len(backends))) for name in backends]
        if not all(run.result() for run in first):
            return 1
        checks = itertools.product(FAULTS, backends, PLACES)
        runs = [pool.submit(passes, tool, name, [place]) for tool, name, place in checks]
    return 0 if all(run.result() for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
