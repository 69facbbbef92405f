"""Time every feature through every interface against the obvious NumPy or torch code, and list the worst first."""

import argparse
import itertools
import os
import re
import sys
import time
from pathlib import Path

import torch

import geru
from asv_bench.report import Results, versions, write_json
from asv_bench.survey import report, workers
from asv_bench.survey.contest import ARRAYS, Contest, Row
from asv_bench.survey.features import FEATURES, INTERFACES
from asv_bench.survey.sizes import SCALES

BACKENDS = list(dict.fromkeys(name for _, names in ARRAYS.values() for name in names))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def parse_options(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="nox -s survey --", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="it decides the sizes")
    parser.add_argument("--only", default="", metavar="REGEX", help=f"a filter of the features: {'; '.join(FEATURES)}")
    here = [kind for kind, (device, _) in ARRAYS.items() if device == DEVICE]
    parser.add_argument(
        "--arrays", nargs="+", choices=ARRAYS, default=here, help="by default, a card's if there is one"
    )
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--scales", nargs="+", choices=SCALES, default=SCALES)
    parser.add_argument("--rounds", type=int, default=3, help="how many samples each contestant gets")
    parser.add_argument("--worst", type=int, default=60, metavar="N", help="how many rows to list")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that compile")
    parser.add_argument("--out", type=Path, default=Path("build/survey/survey.json"), help="the file for all rows")
    return parser.parse_args(words)


def contests_of(options: argparse.Namespace) -> list[Contest]:
    working = {"auto", *(name for name, info in geru.backends().items() if not info.reason)}
    features, found = [name for name in FEATURES if re.search(options.only, name)], []
    for scale, name, kind, way in itertools.product(options.scales, features, options.arrays, options.interfaces):
        backends = [backend for backend in ARRAYS[kind][1] if backend in options.backends and backend in working]
        takes_arrays = kind.startswith("torch") or (FEATURES[name].in_numpy and way in ("direct", "plan"))
        if backends and takes_arrays and way in FEATURES[name].interfaces:
            found.append(Contest(name, scale, kind, way, backends, options.seed))
    return found


def main() -> None:
    options, start = parse_options(), time.monotonic()
    if not (contests := contests_of(options)):
        sys.exit("nothing was measured: no call passes these filters")
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else None
    results: Results = {"seed": options.seed, "card": card, "threads": torch.get_num_threads(), "versions": versions()}
    rows: list[Row] = []
    for more in workers.run(contests, options.jobs, options.rounds):
        rows += more
        results |= {"rows": report.ranked(rows), "failures": [row for row in rows if "failure" in row]}
        write_json(results, options.out)
        print(f"{time.monotonic() - start:.0f} s: {f'{len(rows)} rows' if rows else 'compiled'}", flush=True)
    print(report.text(results["rows"], options.worst), flush=True)
    if failures := [f"{report.name_of(row)}\n    {row['failure'][:300]}" for row in results["failures"]]:
        sys.exit("\n".join([*failures[:20], f"Runs that failed: {len(failures)}. See {options.out}."]))


if __name__ == "__main__":
    main()
