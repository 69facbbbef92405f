"""What a call costs the host: repeated, at new sizes, in whole jobs, and as a process's first."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from asv_bench import jobs, peers, report
from asv_bench.report import Results
from asv_bench.suite import host, new_sizes, startup
from asv_bench.suite.cases import Update
from asv_bench.suite.gpu import available, kernel_backends
from asv_bench.suite.timing import host_seconds


def repeated_calls() -> dict[str, float]:
    calls = peers.host_calls(*Update((64, 64)).arrays().values()) | host.geru_calls(["auto", *available()])
    samples = [host_seconds(calls, torch.cuda.synchronize) for _ in range(5)]
    return {name: median(own[name] for own in samples) for name in calls}


def calls_at_new_sizes(kinds: dict[str, Any], backends: list[str]) -> dict[str, dict[str, float]]:
    updates = {"addr_": jobs.UPDATES["addr_"]} | new_sizes.updates_of(backends)
    return {job: new_sizes.seconds_a_call(views, updates, torch.cuda.synchronize) for job, views in kinds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="nox -s host-time --", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/host-time"), help="the folder for the results")
    folder = parser.parse_args().out
    if not kernel_backends():
        sys.exit("nothing was measured: no kernel backend is available; `geru info` says why")

    parts: dict[str, Callable[[], Any]] = {
        "repeated": repeated_calls,
        "new sizes": lambda: calls_at_new_sizes(new_sizes.JOBS, ["auto", *kernel_backends()]),
        "new sizes on the CPU": lambda: calls_at_new_sizes(new_sizes.CPU_JOBS, ["numba"]),
        "jobs": jobs.all_jobs,
        "startup": lambda: startup.first_calls(available(), repeats=3),
    }
    results: Results = {"card": torch.cuda.get_device_name(), "versions": report.versions()}
    for name, measure in parts.items():
        results[name] = measure()
        report.write_json(results, folder / "host-time.json")  # after each part, in case a later one fails
    print("\n\n".join(report.host_tables(results).values()))


if __name__ == "__main__":
    main()
