"""The host's time for updates at sizes that it has never seen, on views that were made beforehand."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import geru

#: `update(A, x, y, alpha)`, in place.
Update = Callable[..., Any]
Views = list[tuple[Any, Any, Any]]

ROUNDS = 7


def lu_views(n: int, device: str) -> Views:
    """Those of an unblocked LU."""
    import torch

    A = torch.randn(n, n, device=device) / n
    return [(A[k:, k:], A[k:, k - 1], A[k - 1, k:]) for k in range(1, n)]


def _widths(rows: int, widths: range, device: str) -> Views:
    import torch

    memory, x, y = (torch.zeros(size, device=device) for size in (rows * widths.stop, rows, widths.stop))
    return [(memory[: rows * n].view(rows, n), x, y[:n]) for n in widths]


#: By name, the views of a round. The card keeps up with these sizes.
JOBS: dict[str, Callable[[int], Views]] = {
    "LU of a new size": lambda number: lu_views(701 + 59 * number, "cuda"),
    "new widths, 64 rows": lambda number: _widths(64, range(100 + 400 * number, 500 + 400 * number), "cuda"),
    "new widths, 512 rows": lambda number: _widths(512, range(600 + 200 * number, 800 + 200 * number), "cuda"),
}
#: The matrices are so small that the call, and not the arithmetic, is most of the time.
CPU_JOBS: dict[str, Callable[[int], Views]] = {
    "LU of a new size": lambda number: lu_views(101 + number, "cpu"),
    "LU of the same size": lambda number: lu_views(104, "cpu"),
}


def updates_of(backends: list[str]) -> dict[str, Update]:
    """A backend may be "auto"."""

    def on(backend: str | None) -> Update:
        return lambda A, x, y, alpha: geru.geru(A, x, y, alpha, backend=backend)

    return {name: on(None if name == "auto" else name) for name in backends}


def seconds_a_call(
    views_of: Callable[[int], Views], updates: dict[str, Update], wait: Callable[[], Any]
) -> dict[str, float]:
    """The median of the rounds after the first, which compiles. The updates take turns, each on views of its own."""
    times: dict[str, list[float]] = {name: [] for name in updates}
    for number in range(1 + ROUNDS):
        for name, update in updates.items():
            views = views_of(number)
            wait()
            start = time.perf_counter()
            for A, x, y in views:
                update(A, x, y, -1.0)
            times[name].append((time.perf_counter() - start) / len(views))
    return {name: median(samples[1:]) for name, samples in times.items()}
