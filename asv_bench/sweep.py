"""The sweep with `geru.Deferred`, against peers that write the matrix at each update, on a GPU or a CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import geru
from asv_bench.report import Results
from asv_bench.suite.cases import check_close, on_host
from asv_bench.suite.gpu import KERNEL_BACKENDS, kernel_backends
from asv_bench.suite.sweeps import ALPHA, UPDATES, Sweep, SweepCase, deferred, seconds_an_update
from asv_bench.sweep_report import DEFERRED, IN_A_GRAPH

ROUNDS = 9
#: A sweep that has run for this long in all sits out the remaining rounds.
ENOUGH_SECONDS = {"cuda": 0.4, "cpu": 2.0}


def on_copies(bind: Callable[[Tensor, Tensor, Tensor], Callable[[], object]], A: Tensor, sites: Sequence[int]) -> Sweep:
    """An update overwrites the column and the row that it reads, so it needs copies. `bind(A, x, y)` gives it."""
    columns, x, y = A.T, A.new_empty(len(A)), A.new_empty(len(A))

    def sweep() -> None:
        update = bind(A, x, y)
        for i in sites:
            x.copy_(columns[i])
            y.copy_(A[i])
            update()

    return sweep


def bound_addr(A: Tensor, x: Tensor, y: Tensor) -> Callable[[], object]:
    return functools.partial(A.addr_, x, y, alpha=ALPHA)


def bound_geru(A: Tensor, x: Tensor, y: Tensor) -> Callable[[], object]:
    return functools.partial(geru.geru, A, x, y, ALPHA)


def geru_on_numpy(A: Any, sites: Sequence[int]) -> Sweep:
    """geru would make the copies itself, but a little more slowly."""

    def sweep() -> None:
        for i in sites:
            geru.geru(A, A[:, i].copy(), A[i].copy(), ALPHA)

    return sweep


def blas(A: Any, sites: Sequence[int]) -> Sweep:
    """On the transpose, which is column-major. SciPy itself copies the column, because that has gaps."""
    from asv_bench.cpu_peers import blas_ger

    ger, columns = blas_ger(A.dtype.name), A.T

    def sweep() -> None:
        for i in sites:
            # Keywords would be slower. The numbers are two strides, and then leave to overwrite each array.
            ger(ALPHA, A[i].copy(), columns[i], 1, 1, columns, 1, 1, 1)

    return sweep


def replayed(sweep: Sweep) -> Sweep:
    """The whole sweep as one CUDA graph."""
    sweep()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sweep()

    def replay(_kept_alive: Sweep = sweep) -> None:
        """A graph holds only addresses, so the sweep must keep its tensors from being freed."""
        graph.replay()

    return replay


def contestants(A: Any, sites: Sequence[int]) -> dict[str, Sweep]:
    tensor = torch.as_tensor(A)  # on the same memory
    found = {DEFERRED: deferred(A, sites), "addr_": on_copies(bound_addr, tensor, sites)}
    if not tensor.is_cuda:
        return found | {"BLAS": blas(A, sites), "geru": geru_on_numpy(A, sites)}
    from asv_bench.peers import bound_cublas

    return found | {
        "cuBLAS": on_copies(functools.partial(bound_cublas, alpha=ALPHA), A, sites),
        "geru": on_copies(bound_geru, A, sites),
        # A Deferred that was captured no longer knows when a fold is due, so the eager sweep must not share it.
        DEFERRED + IN_A_GRAPH: replayed(deferred(A, sites)),
        "addr_" + IN_A_GRAPH: replayed(found["addr_"]),
        **{name: geru.use(name)(deferred(A, sites)) for name in kernel_backends()},
    }


def warm_up(case: SweepCase) -> None:
    """Compile what each contestant needs, in a sweep that is just long enough to fold and then to flush."""
    for sweep in contestants(case.matrix(), case.sites[: UPDATES // 4 + 1]).values():
        sweep()


class Contest:
    """The contestants of one case. They take turns on one matrix, and each starts from the same values."""

    def __init__(self, case: SweepCase) -> None:
        warm_up(case)
        self.case, self.A, self.start = case, case.matrix(), case.matrix()
        self.sweeps = contestants(self.A, case.sites)
        self.samples: dict[str, list[float]] = {name: [] for name in self.sweeps}
        #: Every 97th row of each contestant's last result.
        self.rows: dict[str, Tensor] = {}

    def run_a_round(self, pause: Callable[[], object]) -> None:
        for name, sweep in self.sweeps.items():
            if sum(self.samples[name]) * UPDATES < ENOUGH_SECONDS[self.case.device]:
                self.A[...] = self.start
                pause()
                self.samples[name].append(seconds_an_update(self.case, sweep))
                self.rows[name] = torch.as_tensor(self.A)[::97].clone()

    def results(self) -> Results:
        """The seconds for an update in each one's best round. Each contestant's rows must agree with `addr_`'s."""
        case = self.case
        tolerance = 1e-4 if case.dtype == "float32" else 1e-12  # one update is about 1e-2
        for name, own in self.rows.items():
            check_close(on_host(own), on_host(self.rows["addr_"]), tolerance, f"the sweep of {case.name} by {name}")
        best = {name: min(own) for name, own in self.samples.items()}
        backends = {name: best.pop(name) for name in KERNEL_BACKENDS if name in best}
        about = {"case": case.name, "size": case.size, "dtype": case.dtype, "capacity": geru.Deferred(self.A).capacity}
        return about | {"seconds": best, "backends": backends}


def measure(cases: Sequence[SweepCase], pause: Callable[[], object] = lambda: None) -> list[Results]:
    """Each round goes through all the cases, as a shared host can slow down for longer than one case lasts.

    `pause` comes before each sweep that is timed.
    """
    contests = list(map(Contest, cases))
    for _ in tqdm(range(ROUNDS), "sweeps", mininterval=5):
        for contest in contests:
            contest.run_a_round(pause)
    return [contest.results() for contest in contests]
