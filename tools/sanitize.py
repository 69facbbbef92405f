"""The ragged and view cases of the conformance suite, under compute-sanitizer: `nox -s sanitize`."""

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
#: Compiling takes longer than checking, so the tools share their kernels.
KERNELS = os.path.abspath("build/kernels")


def sanitized(tool: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    # Libraries probe the driver with calls that are meant to fail.
    options = [f"--tool={tool}", "--target-processes=all", "--report-api-errors=no", f"--error-exitcode={FOUND_ERRORS}"]
    command = ["compute-sanitizer", *options, sys.executable, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def catches_a_fault(tool: str) -> bool:
    statements, report = FAULTS[tool]
    code = f'extern "C" __global__ void faulty(int* a) {{ {statements} }}'
    launch = f"cupy.RawKernel({code!r}, 'faulty')((1,), (64,), (a := cupy.empty(63, 'i'),))"
    done = sanitized(tool, "-c", f"import cupy; cupy.cuda.set_allocator(None); {launch}; a.get()")
    caught = done.returncode != 0 and report in done.stdout
    print(f"{tool} caught a planted fault" if caught else f"{tool} MISSED a planted fault:\n{done.stdout}", flush=True)
    return caught


def is_clean(tool: str, backend: str, jobs: int) -> bool:
    options = ["--tight", f"--jobs={jobs}", f"--cache={KERNELS}", "-m", "ragged"]
    done = sanitized(tool, "-m", "geru_conformance", backend, *options)
    summary = [line for line in done.stdout.splitlines() if "SUMMARY" in line or line.startswith("total")]
    print(f"{tool} on {backend}:", *(summary if done.returncode == 0 else [done.stdout]), sep="\n  ", flush=True)
    return done.returncode == 0


def main(backends: list[str]) -> int:
    jobs = max(1, min(16, os.cpu_count() or 1) // len(backends))
    with ThreadPoolExecutor() as pool:
        passed = all(list(pool.map(catches_a_fault, FAULTS)))
        for tool in FAULTS if passed else ():
            runs = [pool.submit(is_clean, tool, name, jobs) for name in backends]
            passed &= False not in [run.result() for run in runs]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
