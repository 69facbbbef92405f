"""The pictures in the docs, and the digest of conformance runs: `nox -s docs -- --update`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from cutlass import cute
from matplotlib.figure import Figure

from asv_bench import report
from geru.toolkit import Variant
from geru_cute._tile import tiling
from tests.variants import WIDE

DOCS = Path("docs")


def owners(variant: Variant) -> tuple[Any, str]:
    """The `(thread, value)` of each element of a tile, from the kernel's own layout, and that layout's text."""
    found: dict[str, Any] = {}

    def trace() -> None:  # layouts exist only while the DSL traces
        (width, height), layout = tiling(variant)
        found["text"], found["grid"] = str(layout), np.zeros((height, width, 2), int)
        for thread, value in np.ndindex(variant.threads, variant.vector * variant.unroll):
            found["grid"][divmod(int(layout((thread, value))), width)] = thread, value

    @cute.jit
    def run() -> None:
        trace()

    cute.compile(run, options="--gpu-arch sm_90")
    return found["grid"], found["text"]


def draw_layouts(path: Path) -> None:
    small = replace(WIDE["float32"][0], across=4, down=2)
    figure = Figure((8.5, 5), layout="constrained")
    for axes, packed in zip(figure.subplots(2), (True, False), strict=True):
        grid, text = owners(replace(small, packed=packed))
        axes.pcolor(grid[..., 0], cmap="Pastel2", edgecolors="white", linewidth=1.5)
        for row, column in np.ndindex(grid.shape[:2]):
            axes.text(column + 0.5, row + 0.5, "T{}\nV{}".format(*grid[row, column]), ha="center", va="center", size=8)
        axes.invert_yaxis()
        axes.axis("off")
        axes.set_title(f"{'Packed' if packed else 'Interleaved'}:  {text}", loc="left", size=10)
    report.save(figure, path)


def take_in_new_results() -> None:
    """Whatever the sessions left in build/ replaces the figures on record."""
    for source in (Path("build/compare/compare.json"), Path("build/compare-cpu/cpu.json"), Path("build/ladders.json")):
        if source.exists():
            (DOCS / "data" / source.name).write_text(source.read_text())
    digest = DOCS / "data" / "conformance.json"
    runs = json.loads(digest.read_text())
    for run in (json.loads(path.read_text()) for path in Path("build").glob("conformance-*.json")):
        counts = {clause: {k: v for k, v in n.items() if v} for clause, n in run["clauses"].items()}
        runs[run["backend"]] = {"places": run["places"], "clauses": counts}
    digest.write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    take_in_new_results()
    report.plot(json.loads((DOCS / "data" / "compare.json").read_text()), DOCS / "compare.svg")
    draw_layouts(DOCS / "tutorials" / "layouts.svg")
