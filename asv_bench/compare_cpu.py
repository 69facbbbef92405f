"""geru on a CPU against BLAS, torch and plain NumPy, at equal numbers of threads."""

import argparse
import importlib.metadata
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import llvmlite.binding
from tqdm import tqdm

import geru
from asv_bench import cpu_report, report, sweep, sweep_report
from asv_bench.cpu_peers import peers_of
from asv_bench.suite import cpu
from asv_bench.suite.cases import check_close
from asv_bench.suite.cpu_cases import ALPHA, CPU_CASES, CpuCase
from asv_bench.suite.sweeps import cases_on
from asv_bench.suite.timing import sample

ROUNDS = 7
NAP_SECONDS = 0.02
MOST_NAPS = 100


def contestants(case: CpuCase, arrays: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    return {backend: case.call(arrays, backend) for backend in ("numba", "numpy")} | peers_of(case, arrays)


def check(case: CpuCase, arrays: dict[str, Any], calls: dict[str, Callable[[], Any]]) -> None:
    """Check every 97th row or entry of the matrix, loosely: some peers round intermediates to 16 bits."""
    matrix, *vectors = list(arrays.values())[:3]
    matrix[...] = 0 if case.op in ("geru", "rank_k") else matrix
    start, expected = (
        matrix.copy(),
        getattr(geru.reference, case.op)(matrix, *vectors, ALPHA, **dict(list(arrays.items())[3:])),
    )
    expected = (expected[0] if isinstance(expected, tuple) else expected)[::97]
    for name, call in calls.items():
        matrix[...] = start
        call()
        tolerance = 2e-2 if matrix.itemsize == 2 else 1e-5
        check_close(matrix[::97].astype(expected.dtype), expected, tolerance, f"{case.name}: {name}")


def wait_for_threads_to_sleep() -> None:
    """After a call, a library's threads spin on the cores that the next one needs. How long depends on the clock."""
    for _ in range(MOST_NAPS):
        used = time.process_time()
        time.sleep(NAP_SECONDS)
        if time.process_time() - used < NAP_SECONDS / 10:
            return
    raise RuntimeError("a library's threads never sleep, which would slow the others; unset OMP_WAIT_POLICY")


def measure(threads: int, only: str) -> list[dict[str, Any]]:
    results = []
    for case in tqdm([case for case in CPU_CASES if only in case.name], f"{threads} threads", mininterval=5):
        calls = contestants(case, arrays := case.arrays())
        check(case, arrays, calls)
        samples: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(ROUNDS):
            for name, call in calls.items():
                if threads > 1 and case.group != "small":
                    wait_for_threads_to_sleep()
                samples[name].append(sample(call))
        seconds = {name: median(times) for name, times in samples.items()}
        results.append({"case": case.name, "group": case.group, "seconds": seconds})
    return results


def measure_sweeps(threads: int) -> list[dict[str, Any]]:
    cases = cases_on("cpu")
    return sweep.measure(cases, wait_for_threads_to_sleep) if threads > 1 else sweep.measure(cases)


def in_a_new_process(work: Callable[..., list[dict[str, Any]]], threads: int, *others: str) -> list[dict[str, Any]]:
    """Each library reads its number of threads when it is loaded."""
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = str(threads)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, threads, *others).result()


def compare_cases(machine: dict[str, Any], counts: list[int], options: argparse.Namespace) -> None:
    results = machine | {"threads": {n: in_a_new_process(measure, n, options.only) for n in counts}}
    if not options.only:
        results["startup"] = cpu.first_calls(repeats=3)
        results["memory"] = {backend: cpu.extra_memory(backend) for backend in ("numba", "numpy")}
    report.write_json(results, options.out / "cpu.json")
    print("\n\n".join(cpu_report.tables(results).values()))


def compare_sweeps(machine: dict[str, Any], counts: list[int], options: argparse.Namespace) -> None:
    runs = {f"{machine['processor']}, {n} thread{'s' * (n > 1)}": in_a_new_process(measure_sweeps, n) for n in counts}
    sweep_report.write(machine | {"runs": runs}, options.out / "sweep-cpu.json")


def main() -> None:
    parser = argparse.ArgumentParser(prog="nox -s compare-cpu --", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/compare-cpu"), help="the folder for the results")
    parser.add_argument("--only", default="", metavar="TEXT", help="just the cases whose names contain this, or: sweep")
    parser.add_argument("--threads", type=int, nargs="+", help="default: 1, and one for each processor")
    options = parser.parse_args()
    has_cases, has_sweep = any(options.only in case.name for case in CPU_CASES), options.only in ("", "sweep")
    if not has_cases and not has_sweep:
        parser.error(f"no case's name contains {options.only!r}")
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # either could keep BLAS from its best kernels
        os.environ.pop(name, None)

    machine = {
        "processor": llvmlite.binding.get_host_cpu_name(),
        "versions": {name: importlib.metadata.version(name) for name in ("numba", "numpy", "scipy", "torch")},
    }
    counts = options.threads or sorted({1, os.cpu_count() or 1})
    if has_cases:
        compare_cases(machine, counts, options)
    if has_sweep:
        compare_sweeps(machine, counts, options)


if __name__ == "__main__":
    main()
