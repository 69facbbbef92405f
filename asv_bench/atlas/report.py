"""The results of the atlas as text and as a plot."""

from pathlib import Path
from statistics import median

from asv_bench.atlas import eager, peer
from asv_bench.atlas.measure import Record
from asv_bench.report import Results, markdown, save
from asv_bench.suite.table import EXAMPLES


def _timed(results: Results, name: str) -> list[Record]:
    """One contestant's runs that have a time, each with the name of its case, slowest first."""
    runs = [case["runs"].get(name, {}) | {"case": case["case"]} for case in results["cases"]]
    return sorted((run for run in runs if "share" in run), key=lambda run: run["share"])


def _spreads(results: Results) -> dict[str, list[Record]]:
    """The runs of each contestant. The peer has only a sample, so automatic choice is given on that sample too."""
    found = {name: _timed(results, name) for name in (*results["backends"], eager.NAME)}
    of_peer = _timed(results, peer.NAME)
    sample = {run["case"] for run in of_peer}
    found["auto, on the sample"] = [run for run in _timed(results, "auto") if run["case"] in sample]
    found[f"{peer.NAME}, on the sample"] = of_peer
    return {name: runs for name, runs in found.items() if runs}


def failures(results: Results) -> list[str]:
    runs = [(case["case"], name, run) for case in results["cases"] for name, run in case["runs"].items()]
    return [f"{name} failed on {case}\n    {run['failure']}" for case, name, run in runs if "failure" in run]


def text(results: Results, worst: int) -> str:
    """The slowest cases, and then the spread of each contestant."""
    lines = []
    for name in results["backends"]:
        lines.append(f"The worst of {name}, by share of the roof:")
        for run in _timed(results, name)[:worst]:
            lines += [f"{run['share']:.2f}  {run['case']}", f"{'':6}{run['kernel']}"]
        lines.append("")
    found = tables(results)
    return "\n".join([*lines, found["spread"], "", found["eager"], found["machine"]])


def tables(results: Results) -> dict[str, str]:
    def spread(name: str, runs: list[Record]) -> list[str]:
        shares = [run["share"] for run in runs]
        return [name, str(len(runs)), f"{median(shares):.2f}", f"{min(shares):.2f}"]

    def of_cases(names: list[str]) -> str:
        runs, backends = {case["case"]: case["runs"] for case in results["cases"]}, [*results["backends"], eager.NAME]
        shares = (
            [f"{run['share']:.2f}" if "share" in (run := runs[n].get(b, {})) else "failed" for b in backends]
            for n in names
        )
        return markdown(["Case", *backends], ([name, *row] for name, row in zip(names, shares, strict=True)))

    def against_eager() -> str:
        of_eager = {run["case"]: run["share"] for run in _timed(results, eager.NAME)}
        ours = _timed(results, results["backends"][0])
        leads = sorted(run["share"] / of_eager[run["case"]] for run in ours if run["case"] in of_eager)
        if not leads:
            return ""
        speeds = f"geru is {median(leads):.1f} times as fast as {eager.NAME} at the median, and {leads[0]:.2f} at worst"
        return f"{speeds}. It is slower in {sum(lead < 1 for lead in leads)} of {len(leads)} cases."

    header = ["Share of the roof", "Cases", "Median", "Minimum"]
    examples = {call.name for call in EXAMPLES}
    return {
        "machine": f"{results['card']}, with a roof of {results['roof'] / 1e12:.2f} TB/s. "
        f"Seed {results['seed']}: {len(results['cases'])} of {results['count']} cases were run.",
        "spread": markdown(header, (spread(name, runs) for name, runs in _spreads(results).items())),
        "eager": against_eager(),
        "examples": of_cases([case["case"] for case in results["cases"] if case["case"] in examples]),
        "slowest": of_cases([run["case"] for run in _timed(results, results["backends"][0])[:8]]),
    }


def plot(results: Results, path: Path) -> None:
    """For each contestant, how many of its cases are at or under each share."""
    from matplotlib.figure import Figure

    figure = Figure((8.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, runs in _spreads(results).items():
        axes.ecdf([run["share"] for run in runs], label=f"{name} ({len(runs)})", linestyle="--" if "," in name else "-")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.1), xlabel=f"Share of the memory roof, {results['card']}")
    axes.set(ylabel="Fraction of cases at or under that share")
    axes.grid(color="#e6e6e6")
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False, fontsize=9)
    save(figure, path)
