"""The results against the serving engines as Markdown tables.

Each case has, by contestant, its `seconds`, the `errors` of its check, and any `failures`.
"""

from pathlib import Path

from asv_bench.report import Results, markdown, toolchains, write_json
from asv_bench.suite.pools import Work
from asv_bench.suite.serving import DEFERRING_BACKENDS, deferred_name

#: How the names of geru's contestants begin.
OURS = ("geru", *DEFERRING_BACKENDS)
BUFFERS = (None, "bfloat16")


def new_case(work: Work) -> Results:
    about = {"case": work.name, "job": work.job, "dtype": work.dtype, "batch": work.batch}
    return about | {"seconds": {}, "errors": {}, "failures": {}}


def best_engine(case: Results, defers: bool) -> str:
    """The name of the fastest that defers its writes, or of the fastest that does not. It is empty if there is none."""
    names = [name for name in case["seconds"] if not name.startswith(OURS) and ("deferred" in name) == defers]
    return min(names, key=case["seconds"].get, default="")


def _time(case: Results, name: str) -> str:
    return f"{case['seconds'][name] * 1e6:.1f}" if name in case["seconds"] else "failed" * (name in case["failures"])


def _engine(case: Results, name: str) -> str:
    return name and f"{_time(case, name)} ({name.replace(', deferred', '').replace(':', ',')})"


def _speed(case: Results, name: str, over: str) -> str:
    seconds = case["seconds"]
    return f"{seconds[over] / seconds[name]:.2f}×" if name in seconds and over in seconds else ""


def _plain(results: Results) -> str:
    def row(case: Results) -> list[str]:
        engine = best_engine(case, defers=False)
        times = (_time(case, name) for name in ("geru", "geru, no index"))
        return [case["case"], *times, _engine(case, engine), _speed(case, "geru", engine)]

    header = ["µs a call, not deferred", "geru", "With no index", "Best engine", "Speed over the engine"]
    return markdown(header, map(row, results["cases"]))


def _deferred(results: Results) -> str:
    """The speeds are those of cute, which automatic choice takes first."""
    names = [deferred_name(backend, buffer) for buffer in BUFFERS for backend in DEFERRING_BACKENDS]
    exact, rounded = (deferred_name("cute", buffer) for buffer in BUFFERS)

    def row(case: Results) -> list[str]:
        engine = best_engine(case, defers=True)
        speeds = _speed(case, exact, "geru"), _speed(case, exact, engine), _speed(case, rounded, engine)
        title = case["case"].replace(" tokens", " drafts, accepted")
        return [title, *(_time(case, name) for name in ("geru", *names)), _engine(case, engine), *speeds]

    titles = (name.replace(", deferred in", ",").replace(", deferred", "") for name in names)
    speeds = "cute's speed over plain", "Over the engine", "Over the engine, in bfloat16"
    cases = (case for case in results["cases"] if any(_time(case, name) for name in names))
    return markdown(["µs a call, deferred", "Plain", *titles, "Best engine", *speeds], map(row, cases))


def tables(results: Results) -> dict[str, str]:
    absent = f" Not installed: {', '.join(results['absent'])}." if results["absent"] else ""
    machine = f"{results['card']}; {toolchains(results)}.{absent}"
    return {"machine": machine, "deferred": _deferred(results), "plain": _plain(results)}


def failures(results: Results) -> list[str]:
    """A line for each, which begins with the contestant's name."""
    each = ((name, case["case"], why) for case in results["cases"] for name, why in case["failures"].items())
    return [f"{name} on {case}: {' '.join(why.split())[:200]}" for name, case, why in each]


def write(results: Results, path: Path) -> None:
    """The JSON at that path, and beside it the failures and the tables."""
    write_json(results, path)
    parts = ["\n".join(f"- {line}" for line in failures(results)), *tables(results).values()]
    path.with_suffix(".md").write_text("\n\n".join(parts).lstrip() + "\n")
