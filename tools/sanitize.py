"""The ragged and view cases of the conformance suite, under compute-sanitizer: `nox -s sanitize`."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# A sanitizer that cannot see the kernels would pass anything, so each tool must first catch one of these.
FAULTS = {
    "memcheck": ("a[threadIdx.x] = 1;", "Invalid __global__ write"),
    "racecheck": ("__shared__ volatile int s[64]; s[threadIdx.x] = 1; a[0] = s[63 - threadIdx.x];", "Race reported"),
}
FOUND_ERRORS = 99
PLACES = ("torch-cuda", "cupy")
KERNELS = os.path.abspath("build/kernels")


def python(tool: str | None, *arguments: str) -> subprocess.CompletedProcess[str]:
    # Libraries probe the driver with calls that are meant to fail.
    options = ["--target-processes=application-only", "--report-api-errors=no", f"--error-exitcode={FOUND_ERRORS}"]
    command = [*(["compute-sanitizer", f"--tool={tool}", *options] if tool else []), sys.executable, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def catches_a_fault(tool: str) -> bool:
    statements, report = FAULTS[tool]
    code = f'extern "C" __global__ void faulty(int* a) {{ {statements} }}'
    launch = f"cupy.RawKernel({code!r}, 'faulty')((1,), (64,), (a := cupy.empty(63, 'i'),))"
    done = python(tool, "-c", f"import cupy; cupy.cuda.set_allocator(None); {launch}; a.get()")
    caught = done.returncode != 0 and report in done.stdout
    print(f"{tool} caught a planted fault" if caught else f"{tool} MISSED a planted fault:\n{done.stdout}", flush=True)
    return caught


def passes(tool: str | None, backend: str, *options: str) -> bool:
    done = python(tool, "-m", "geru_conformance", backend, "--tight", f"--cache={KERNELS}", "-m", "ragged", *options)
    summary = [line for line in done.stdout.splitlines() if "SUMMARY" in line or line.startswith("total")]
    shown = summary if done.returncode == 0 else [done.stdout]
    print("\n  ".join([f"{tool or 'no tool'} on {backend} {' '.join(options)}:", *shown]), flush=True)
    return done.returncode == 0


def main(backends: list[str]) -> int:
    """One sanitizer serves several workers so unevenly that some never start, so each run is one process.

    A plain run with many workers goes first, and leaves the compiled kernels for the rest.
    """
    cores = min(16, os.cpu_count() or 1)
    with ThreadPoolExecutor(cores) as pool:
        first = [pool.submit(catches_a_fault, tool) for tool in FAULTS]
        first += [pool.submit(passes, None, name, f"--jobs={max(1, cores // len(backends))}") for name in backends]
        if not all(run.result() for run in first):
            return 1
        checks = itertools.product(FAULTS, backends, PLACES)
        runs = [pool.submit(passes, tool, name, f"--on={place}", "--jobs=1") for tool, name, place in checks]
    return 0 if all(run.result() for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
