"""The generated parts of the pages. cog calls these, and writes what they print between its markers."""

import importlib
import inspect
import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import geru
import geru_wgpu
from asv_bench import compare_wgpu, cpu_report, engines_report, report, sweep_report
from asv_bench.atlas import report as atlas_report
from geru_torch import decode
from tools import headline as headline_table

__all__ = [
    "api",
    "atlas_figures",
    "code",
    "cpu_figures",
    "cpu_table",
    "device_table",
    "engine_figures",
    "features",
    "figures",
    "headline",
    "host_figures",
    "ladder",
    "public_names",
    "rank_k_against_addmm",
    "rung",
    "sweep_figures",
    "wgpu_figures",
]

DATA = Path("docs/data")
LANGUAGES = {".py": "py", ".cu": "cpp", ".wgsl": "wgsl"}
#: A comment that begins a part of a tutorial's file.
MARKER = "(#|//) (rung|part):"
FEATURES = {
    "Six types, mixed too": ["types", "precision"],
    "Any strides, batches, `out=`": ["layouts", "batches", "out"],
    "Device `alpha` and `beta`": ["scalars", "zeros"],
    "Over 2³¹ elements": ["large"],
    "`syr`, `her`, `syr2`, `her2`": ["symmetric"],
    "Deferred updates": ["deferred", "deferred-steps", "drafts"],
    "Rank k": ["rank-k"],
    "Epilogues": ["epilogue", "reduce", "quantize"],
    "Recurrent step": ["step", "index", "skip-and-gate", "store"],
    "Several tokens": ["scan"],
    "Lazy operands": ["lazy"],
    "Same bits in any batch": ["batch-invariance"],
    "Streams and CUDA graphs": ["streams"],
    "`torch.compile`": ["compile"],
    "Autograd (in part: updates with no epilogue)": ["autograd"],
}
#: The suite tests these only on some arrays, or if a backend promises them. It tests every other clause on all.
OPTIONAL_CLAUSES = {"batch-invariance", "streams", "compile", "autograd"}


@contextmanager
def _paragraph() -> Iterator[None]:
    """Markdown needs blank lines between a table and the comments that mark it."""
    print()
    yield
    print()


def _data(name: str) -> Any:
    return json.loads((DATA / f"{name}.json").read_text())


@_paragraph()
def figures(name: str) -> None:
    print(report.tables(_data("compare"))[name])


@_paragraph()
def host_figures(*names: str) -> None:
    tables = report.host_tables(_data("host-time"))
    print("\n\n".join(tables[name] for name in names))


@_paragraph()
def device_table(*names: str) -> None:
    """The cases of those names, on the CUDA backends and their peers."""
    results = _data("compare")
    cases = {case["case"]: case for case in results["cases"]}
    print(report.device_table(results, [cases[name] for name in names], ours=("cute", "triton", "cupy")))


@_paragraph()
def headline() -> None:
    print(headline_table.table(_data))


@_paragraph()
def rank_k_against_addmm(*matrices: str) -> None:
    results, ranks = _data("compare"), (16, 32, 64, 128, 256)
    seconds = {case["case"]: case["seconds"] for case in results["cases"]}

    def cell(matrix: str, k: int) -> str:
        found = seconds.get(f"rank {k}: {matrix}")
        return f"{found['addmm_'] / found['auto']:.2f}×" if found else ""

    rows = ([matrix, *(cell(matrix, k) for k in ranks)] for matrix in matrices)
    print(report.markdown([f"Speed over `addmm_`, {results['card']}", *(f"k = {k}" for k in ranks)], rows))


@_paragraph()
def wgpu_figures() -> None:
    results = _data("wgpu")
    print(f"Driver {results['driver']} and wgpu {results['wgpu']}, with a roof of {results['roof'] / 1e12:.2f} TB/s.\n")
    print(compare_wgpu.table(results))


@_paragraph()
def atlas_figures(*names: str) -> None:
    tables = atlas_report.tables(_data("atlas"))
    print("\n\n".join(tables[name] for name in names))


@_paragraph()
def cpu_figures(name: str) -> None:
    print(cpu_report.tables(_data("cpu"))[name])


@_paragraph()
def cpu_table(*names: str) -> None:
    print(cpu_report.table(_data("cpu"), names))


@_paragraph()
def sweep_figures(device: str, *names: str) -> None:
    """For "gpu" or "cpu", the cases of those names, or else all."""
    print(sweep_report.tables(_data(f"sweep-{device}"), names))


@_paragraph()
def engine_figures(name: str, *cases: str) -> None:
    """The table "machine", "deferred" or "plain", with the cases of those names."""
    results = _data("engines")
    found = {case["case"]: case for case in results["cases"]}
    print(engines_report.tables(results | {"cases": [found[case] for case in cases]})[name])


@_paragraph()
def features() -> None:
    found = _data("conformance")
    runs = {
        name: found[name] for name in ("cute", "cupy", "triton", "wgpu", "numba", "torch", "numpy") if name in found
    }

    def cell(run: Any, clauses: list[str]) -> str:
        n = sum((Counter(run["clauses"].get(clause, {})) for clause in clauses), Counter[str]())
        if n["failed"]:
            return "fails"
        if "deferred" in clauses and run["places"] == ["wgpu"]:  # the spec leaves those arrays out of `Deferred`
            return "n/a"
        if n["skipped"] > n["passed"]:
            return "untested"
        if not n["passed"]:
            return "no" if n["unsupported"] else "n/a" if OPTIONAL_CLAUSES.issuperset(clauses) else "no record"
        is_promise = clauses == ["batch-invariance"]  # which a backend keeps even if it refuses some calls
        return "in part" if n["unsupported"] and not is_promise else "yes"

    rows = [["Tested on", *(", ".join(run["places"]) for run in runs.values())]]
    rows += [[title, *(cell(run, clauses) for run in runs.values())] for title, clauses in FEATURES.items()]
    print(report.markdown(["Backend", *runs], rows))


@_paragraph()
def ladder(name: str, job: str = "update") -> None:
    results = _data("ladders")
    rungs = results["ladders"][name][job]
    rows = (
        [f"`{rung}`", *("refused" if v is None else f"{v:.2f}" for v in row.values())] for rung, row in rungs.items()
    )
    print(report.markdown([f"Share of the roof, {results['card']}", *next(iter(rungs.values()))], rows))


@_paragraph()
def code(path: str, start: str = "", end: str = "") -> None:
    """The lines from the first that matches `start`, up to the next that matches `end`. Markers are left out."""
    lines = Path(path).read_text().splitlines()
    first = next(k for k, line in enumerate(lines) if re.search(start, line))
    last = next((k for k in range(first + 1, len(lines)) if end and re.search(end, lines[k])), len(lines))
    while first and lines[first - 1].lstrip().startswith("@"):  # a function's decorators belong to it
        first -= 1
    shown = "\n".join(line for line in lines[first:last] if not re.search(MARKER, line))
    shown = re.sub(r"\n+@[\w.]+$", "", textwrap.dedent(shown).strip())
    print(f"```{LANGUAGES[Path(path).suffix]}\n{shown}\n```")


def rung(file: str, name: str) -> None:
    """A marked part of a tutorial's file."""
    code(f"docs/tutorials/{file}", f"{MARKER} {name}$", MARKER)


def _entry(name: str, value: Any, level: str) -> None:
    print(f"{level} `{name}`\n")
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
        shown = re.sub(r"<function (\w+) at \w+>", r"geru.\1", str(bare))
        print(f"`{name}{shown}`\n")
    if text := inspect.getdoc(value):
        text = re.sub(r"\n {8}(?=\S)", " ", text)  # a section's entries become a list
        text = re.sub(r"^ {4}([\w, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
        print(re.sub(r"^(Args|Attributes|Raises):$", r"\1:\n", text, flags=re.MULTILINE) + "\n")


def _entry_with_members(module: ModuleType, name: str) -> None:
    """A class's fields are in its own docstring, and its methods and properties get entries."""
    value = getattr(module, name)
    _entry(f"{module.__name__}.{name}", value, "##")
    for member, attribute in vars(value).items() if inspect.isclass(value) else ():
        attribute = getattr(attribute, "__func__", attribute)  # a static method's function
        if not member.startswith("_") and (inspect.isfunction(attribute) or isinstance(attribute, property)):
            _entry(f"{name}.{member}", attribute, "###")


@_paragraph()
def public_names(*modules: str) -> None:
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            if name not in ("Config", "Guard", "Launch"):  # type aliases, whose docstrings would be those of the types
                _entry_with_members(module, name)


@_paragraph()
def api() -> None:
    calls = ["geru", "gerc", "ger", "syr", "her", "syr2", "her2", "rank_k", "step", "scan"]
    first = [*calls, "Deferred", "lazy", "Lazy", "Epilogue", "plan", "Plan", "tune", "use", "backends"]
    for name in dict.fromkeys(first + [name for name in geru.__all__ if name != "reference"]):
        _entry_with_members(geru, name)
    for module in (decode, geru_wgpu):
        for name in module.__all__:
            _entry_with_members(module, name)
    _entry("geru.reference", geru.reference, "##")
    for name in geru.reference.__all__:
        _entry(f"reference.{name}", getattr(geru.reference, name), "###")
