"""The generated parts of the pages. cog calls these, and writes what they print between its markers."""

import importlib
import inspect
import json
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import geru
import geru_wgpu
from asv_bench import compare_wgpu, cpu_report, engines_report, report, sweep_report
from asv_bench.atlas import report as atlas_report
from asv_bench.suite.gpu import KERNEL_BACKENDS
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
#: Type aliases and a number, whose docstrings would be those of their types.
NO_DOCSTRING = {"Config", "Guard", "Launch", "DRAFT"}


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
    cases = report.by_name(results["cases"])
    print(report.device_table(results, [cases[name] for name in names], ours=KERNEL_BACKENDS))


@_paragraph()
def headline() -> None:
    print(headline_table.table(_data))


@_paragraph()
def rank_k_against_addmm(*matrices: str) -> None:
    results, ranks = _data("compare"), (16, 32, 64, 128, 256)
    cases = report.by_name(results["cases"])

    def cell(matrix: str, k: int) -> str:
        case = cases.get(f"rank {k}: {matrix}")
        return f"{case['seconds']['addmm_'] / case['seconds']['cute']:.2f}×" if case else ""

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
    """The table "deferred" or "plain", with the cases of those names."""
    results = _data("engines")
    found = report.by_name(results["cases"])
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


def _call(name: str, function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")])
    return name + re.sub(r"<function (\w+) at \w+>", r"geru.\1", str(bare))


def _docstring(value: Any) -> str:
    """As Markdown, in which the indented lines under a colon become a list."""

    def as_list(block: re.Match[str]) -> str:
        named = re.sub(r"^ {4}([\w., ]+): ", r"    `\1`: ", block[0], flags=re.MULTILINE)
        return "\n" + named.replace("\n    ", "\n- ")

    text = re.sub(r"\n {8}(?=\S)", " ", inspect.getdoc(value) or "")
    return re.sub(r"(?<=:)(\n {4}.*)+", as_list, text)


def _members(value: Any) -> dict[str, Any]:
    """The public functions of a module, or the methods and properties of a class, whose docstring has its fields."""
    if inspect.ismodule(value):
        return {name: getattr(value, name) for name in value.__all__}
    own = {name: getattr(m, "__func__", m) for name, m in vars(value).items()} if inspect.isclass(value) else {}
    return {name: m for name, m in own.items() if name[0] != "_" and (inspect.isfunction(m) or isinstance(m, property))}


def _entry(name: str, value: Any, only: Sequence[str] = (), level: str = "##") -> None:
    """Its members, or `only` those, follow. Each takes a line, unless it has a list of its own."""
    signature = [f"`{_call(name, value)}`"] if inspect.isfunction(value) else []
    print(f"{level} `{name}`", *signature, _docstring(value), sep="\n\n", end="\n\n")
    members = _members(value)
    texts = {member: _docstring(members[member]) for member in only or members}
    short = {member: " ".join(text.split()) for member, text in texts.items() if "\n- " not in text}
    if short:
        print("Members:\n")
        for member, text in short.items():
            print(f"- `{_call(member, members[member]) if callable(members[member]) else member}`: {text}")
        print()
    for member in texts:
        if member not in short:
            _entry(f"{name}.{member}", members[member], level="###")


@_paragraph()
def public_names(module_name: str, *in_full: str, **only: Sequence[str]) -> None:
    """An entry for each of those names, with `only` some members of some classes, and a line for each other name."""
    module = importlib.import_module(module_name)
    for name in in_full:
        _entry(f"{module_name}.{name}", getattr(module, name), only.get(name, ()))
    if others := [name for name in module.__all__ if name not in {*in_full, *NO_DOCSTRING}]:
        print(f"## The rest of `{module_name}`\n\n`help` shows the whole of each docstring.\n")
        for name in others:
            print(f"- `{name}`: {_docstring(getattr(module, name)).splitlines()[0]}")


@_paragraph()
def api() -> None:
    calls = ["geru", "gerc", "ger", "syr", "her", "syr2", "her2", "rank_k", "step", "scan"]
    first = [*calls, "Deferred", "lazy", "Lazy", "Epilogue", "plan", "Plan", "tune", "use", "backends"]
    for name in dict.fromkeys([*first, *geru.__all__]):
        _entry(f"geru.{name}", getattr(geru, name))
    for module in (decode, geru_wgpu):
        for name in module.__all__:
            _entry(f"{module.__name__}.{name}", getattr(module, name))
