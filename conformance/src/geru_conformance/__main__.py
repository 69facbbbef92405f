"""python -m geru_conformance NAME"""

import argparse
import json
import os
import random
import re
import sys
import tempfile
from pathlib import Path

import pytest

import geru
from geru_conformance._places import declared, known_places, places_of
from geru_conformance._report import Report
from geru_conformance._rig import SETTINGS

#: These may refuse nothing in the spec, but for some calls that autograd records.
OWN_BACKENDS = ("cupy", "cute", "numba", "numpy", "torch", "triton")
#: These may refuse only for reasons that match: what they never do, and the limits of a device.
OWN_REFUSALS = {"wgpu": "does not support .*deferred|a row to be summed|this device allows"}
#: The exit status when the backend cannot run on this machine, so that nothing was tested.
UNAVAILABLE = 77


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m geru_conformance",
        description="Judge an installed geru backend against the spec. Unknown options go to pytest.",
        epilog=f"Exit status: 0 if it conforms, {UNAVAILABLE} if it is unavailable here, and otherwise 1 to 5.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("backend", metavar="NAME")
    add("--on", action="append", choices=known_places(), help="arrays to test on (default: all that it serves here)")
    add("--clause", action="append", default=[], help="test only this clause; may be repeated")
    add("--quick", action="store_true", help="skip cases that need gigabytes, new processes or torch.compile")
    add(
        "--fuzz",
        type=int,
        default=0,
        metavar="N",
        help="instead of the suite, check N random calls, N sequences of them, and N programs on a deferred matrix",
    )
    add("--seed", type=int, help="that of the first such call; each later one adds 1 (default: a random one)")
    add("--strict", action=argparse.BooleanOptionalAction, help="count a refusal as a failure (default: own backends)")
    add("--expected-failures", type=Path, metavar="FILE", help="tests that must fail, one name to a line")
    add("--tight", action="store_true", help="no guard bands and no memory pools, for use under a sanitizer")
    add("--cache", metavar="DIR", help="keep compiled kernels here between runs (default: start from none)")
    add("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    add("--jobs", type=int, metavar="N", help="worker processes (default: one per core on a GPU, else none)")
    return parser


def main() -> int:
    parser = _parser()
    options, for_pytest = parser.parse_known_args()
    name = options.backend
    try:
        with geru.use(name):
            places = options.on or places_of(name)
        listed = options.expected_failures.read_text().splitlines() if options.expected_failures else []
    except geru.BackendUnavailable as reason:
        print(f"nothing was tested: {reason}", file=sys.stderr)
        return UNAVAILABLE
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if not places:
        print(f"nothing was tested: no installed array library has a device that {name!r} serves", file=sys.stderr)
        print("a backend with arrays of its own registers a Place in the group geru.places", file=sys.stderr)
        return UNAVAILABLE

    seed = random.randrange(10**9) if options.seed is None else options.seed
    os.environ[SETTINGS] = json.dumps(
        {
            "backend": name,
            "places": places,
            "seeds": [seed, seed + options.fuzz],
            "clauses": options.clause,
            "tight": options.tight,
            "quick": options.quick,
            "strict": name in OWN_BACKENDS if options.strict is None else options.strict,
            "reasons": OWN_REFUSALS.get(name, "") if options.strict is None else "",
            "expected_failures": [test for line in listed if (test := line.partition("#")[0].strip())],
        }
    )
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # spares torch.compile its slow probes of the CPU
    jobs = options.jobs
    if jobs is None:  # on a GPU the time goes into compiling
        jobs = min(16, os.cpu_count() or 1) if any(known_places()[place].kind != "cpu" for place in places) else 1
    if jobs > 1:
        for_pytest += [f"--numprocesses={jobs}", "--dist=loadgroup"]
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

    suite, report = Path(__file__).with_name("suite"), Report(name, places, options.json)
    with tempfile.TemporaryDirectory() as cache:
        # The verdict must not depend on the user's tuning or settings, nor change them.
        os.environ["GERU_CACHE_DIR"] = options.cache or cache
        os.environ.pop("GERU_BACKEND", None)
        isolated = [
            "-c",
            os.devnull,
            f"--rootdir={suite}",
            f"--confcutdir={suite}",
            "-p",
            "no:cacheprovider",
            "-p",
            "no:benchmark",
        ]
        style = ["-q", "--tb=short", "--import-mode=importlib", "-p", "geru_conformance._hooks"]
        status = int(pytest.main([str(suite), *isolated, *style, *for_pytest], plugins=[report]))
    print(report.table())
    for device in declared(name).hardware():
        print(f"this machine has {device}")
    if options.fuzz:
        print(f"the seeds were {seed} to {seed + options.fuzz - 1}")
    for place, failing in re.findall(r"test_fuzz\w*\[([\w-]+)-(\d+)\]", " ".join(report.failures())):
        print(f"to replay a failure: python -m geru_conformance {name} --on {place} --fuzz 1 --seed {failing}")
    report.save(is_complete=status != pytest.ExitCode.INTERRUPTED)
    if status == 0 and not report.total["passed"]:
        print("nothing was exercised, so the run fails", file=sys.stderr)
        return 1
    return status


if __name__ == "__main__":
    sys.exit(main())
