"""Drawings of which thread holds which element of a tile, made from the layouts that the CuTe kernels use."""

import functools
import importlib
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from cutlass import Float16, Float32, cute
from matplotlib.figure import Figure
from numpy.typing import NDArray

from asv_bench import report
from geru.toolkit import Tile
from geru_cute._partition import Partition

#: The `(thread, value)` of each element of a tile.
Owners = NDArray[np.int_]


def while_tracing(work: Callable[[], None]) -> None:
    """Layouts exist only while the DSL traces."""

    @cute.jit
    def run() -> None:
        work()

    cute.compile(run, options="--gpu-arch sm_90")


def owners(shape: tuple[int, int], threads: int, share_of: Callable[[int, cute.Tensor], cute.Tensor]) -> Owners:
    """`share_of(thread, tile)` gives a thread's elements of a tile."""
    found = np.zeros((*shape, 2), int)
    for thread in range(threads):
        share = share_of(thread, cute.make_identity_tensor(shape))
        for value in range(cute.size(share)):
            found[share[value]] = thread, value
    return found


def draw(path: Path, panels: dict[str, Owners], shows_values: bool) -> None:
    """Without values, a thread's neighbouring elements get one label."""
    rows = [len(panel) for panel in panels.values()]
    figure = Figure((8.5, sum(rows) * (0.55 if shows_values else 0.25) + 0.4 * len(rows)), layout="constrained")
    all_axes = figure.subplots(len(rows), squeeze=False, height_ratios=rows)[:, 0]
    for axes, (title, panel) in zip(all_axes, panels.items(), strict=True):
        axes.pcolor(panel[..., 0] % 8, cmap="Pastel2", vmin=0, vmax=8, edgecolors="white", linewidth=1.5)
        for row, cells in enumerate(panel):
            labels, start = [f"T{thread}" + f"\nV{value}" * shows_values for thread, value in cells], 0
            for label, run in itertools.groupby(labels):
                length = len(list(run))
                axes.text(start + length / 2, row + 0.5, label, ha="center", va="center", size=8)
                start += length
        axes.invert_yaxis()
        axes.axis("off")
        axes.set_title(title, loc="left", size=10)
    report.save(figure, path)


def _share_of(tile: Tile, thread: int, coordinates: cute.Tensor) -> cute.Tensor:
    partition = Partition(tile, thread)
    return partition.by_vector(partition(coordinates))


def draw_gerus_tiles(path: Path) -> None:
    panels = {}
    for name, vectorized in [("Vectorized", True), ("Scalar", False)]:
        tile = Tile(threads_n=4, threads_m=2, rows_per_thread=2, vector=4, vectorized=vectorized)
        panels[name] = owners((tile.m, tile.n), tile.threads, functools.partial(_share_of, tile))
    draw(path, panels, shows_values=True)


def draw_copy(path: Path, rungs: Any) -> None:
    copy = rungs.tiled_copy(Float32, 2, 4)
    panel = owners((4, 16), 8, lambda thread, tile: copy.get_slice(thread).partition_S(tile))
    draw(path, {"tiled_copy(Float32, 2, 4) on a tile of 4×16": panel}, shows_values=True)


def draw_product(path: Path, rungs: Any) -> None:
    shape, mma, copy = (rungs.HEIGHT, rungs.WIDTH), rungs.tiled_mma(), rungs.tiled_copy(Float16, 8, 16)
    of_mma = owners(shape, 128, lambda thread, tile: mma.get_slice(thread).partition_C(tile))
    of_copy = owners(shape, 128, lambda thread, tile: copy.get_slice(thread).partition_S(tile))
    panels = {"partition_C of the TiledMma": of_mma[:10, :32], "partition_S of the TiledCopy": of_copy[:3, :32]}
    draw(path, panels, shows_values=False)


def draw_layouts(folder: Path) -> None:
    """The folder has the tutorials' kernels, and gets the drawings."""
    sys.path.insert(0, str(folder))

    def draw_all() -> None:
        draw_gerus_tiles(folder / "layouts.svg")
        draw_copy(folder / "copy.svg", importlib.import_module("ladder_cute_copies"))
        draw_product(folder / "mma.svg", importlib.import_module("ladder_cute_rank_k"))

    while_tracing(draw_all)
