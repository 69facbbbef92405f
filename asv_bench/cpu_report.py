"""The results of `compare-cpu` as Markdown tables."""

from collections.abc import Iterable

from asv_bench.report import Results, markdown


def best_peer(case: Results) -> str:
    seconds = case["seconds"]
    return min(seconds.keys() - {"numba", "numpy"}, key=seconds.get)


def table(results: Results, names: Iterable[str]) -> str:
    """The time and the peer are those of the most threads. Core alone has one thread, and so is shown at the fewest."""
    runs = {count: {case["case"]: case for case in cases} for count, cases in results["threads"].items()}

    def row(name: str) -> list[str]:
        cases = [run[name] for run in runs.values()]
        first, ratios = cases[0]["seconds"], (c["seconds"]["numba"] / c["seconds"][best_peer(c)] for c in cases)
        cells = [f"{ratio:.2f} of {best_peer(case)}" for ratio, case in zip(ratios, cases, strict=True)]
        return [name, f"{cases[-1]['seconds']['numba'] * 1e6:.5g}", *cells, f"{first['numpy'] / first['NumPy']:.2f}"]

    titles = [f"`numba`, {count} thread{'s' * (int(count) > 1)}" for count in runs]
    return markdown(["Case", "µs", *titles, "`numpy` ÷ plain NumPy"], map(row, names))


def tables(results: Results) -> dict[str, str]:
    libraries = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    found = {"machine": f"A {results['processor']} processor; {libraries}."}
    cases = next(iter(results["threads"].values()))
    for group in dict.fromkeys(case["group"] for case in cases):
        found[group] = table(results, [case["case"] for case in cases if case["group"] == group])
    if "startup" in results:
        first, memory = results["startup"], results["memory"]
        found["startup"] = (
            f"A first call on `numba` takes {first['cold']:.1f} s cold and {first['from disk']:.2f} s from disk.\n"
            f"Beside a matrix of 1 GiB, `numba` needs {memory['numba'] / 2**20:.1f} MiB more, "
            f"and `numpy` {memory['numpy'] / 2**20:.1f} MiB."
        )
    return found
