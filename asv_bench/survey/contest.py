"""One feature, at one size, on one kind of array and through one interface: each backend against the plain code."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor.exc import InductorError
from torch.utils.dlpack import from_dlpack

import geru
from asv_bench.survey.features import FEATURES
from asv_bench.survey.sizes import draw

Row = dict[str, Any]

#: For each kind of array, its device and the backends that take it.
ARRAYS = {
    "numpy": ("cpu", ("auto", "numba", "numpy")),
    "torch-cpu": ("cpu", ("auto", "numba", "torch")),
    "torch-cuda": ("cuda", ("auto", "cute", "triton", "cupy", "torch")),
    "cupy": ("cuda", ("auto", "cute", "triton", "cupy")),
}
PLAIN = "the plain code"
#: A sample is as many calls as fill this time, and at least one.
SAMPLE_SECONDS = 0.003
#: A call that recurs gets an entry for its exact shape, but only after about so many times.
WARM_CALLS = 130
#: The error that is allowed, relative to the norm of a result. The plain code rounds after each pass.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float64: 1e-12}


@dataclass
class Contest:
    feature: str
    scale: str
    arrays: str
    interface: str
    backends: Sequence[str]
    seed: int
    #: By contestant, the function of the arrays, once it is compiled and has given the right result.
    runs: dict[str, Callable[..., Any]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.device = ARRAYS[self.arrays][0]
        self.operands = FEATURES[self.feature].operands(draw(self.seed, self.feature, self.scale, self.device))
        #: What all its rows have in common.
        self.row: Row = {name: getattr(self, name) for name in ("feature", "scale", "arrays", "interface")}
        self.row["shapes"] = [operand.shape for operand in self.operands]

    def prepare(self) -> None:
        """Compile and check each contestant. A named backend that does not offer the call is left out."""
        wanted = None
        for name in (PLAIN, *self.backends):
            try:
                with _using(name), suppress(*[geru.Unsupported] * (name not in ("auto", PLAIN))):
                    run = self._function(name, arrays := self._new_arrays())
                    results = _tensors(run(*arrays), *arrays)
                    wanted = wanted or [result.clone() for result in results]
                    check(results, wanted)
                    for _ in range(WARM_CALLS if self.scale == "small" else 0):
                        run(*arrays)
                    self.runs[name] = run
            except Exception as error:
                self.failures[name] = f"{type(error).__name__}: {error}"
                if name == PLAIN:
                    break

    def _function(self, name: str, arrays: Sequence[Any]) -> Callable[..., Any]:
        feature = FEATURES[self.feature]
        plain = feature.in_torch if self.arrays.startswith("torch") else feature.in_numpy
        run: Any = plain if name == PLAIN else feature.call
        if self.interface == "compiled":
            compiled = torch.compile(run, fullgraph=True, dynamic=False)
            run = compiled if name != PLAIN or self._compiles(compiled) else run
        if name != PLAIN:
            is_planned = self.interface == "plan"
            run = partial(run, run(partial(geru.plan, op=feature.op), *arrays) if is_planned else feature.op)
        return _forward_and_backward(run) if self.interface == "autograd" else run

    def _compiles(self, plain: Callable[..., Any]) -> bool:
        """Inductor fails on some of the plain code, which then runs eagerly."""
        try:
            plain(*self._new_arrays())
        except InductorError:
            self.row["note"] = "the plain code is not compiled"
        return "note" not in self.row

    def measure(self, rounds: int) -> list[Row]:
        """The contestants take turns on the same arrays, and each one's best sample counts."""
        seconds: dict[str, float] = {}
        arrays = self._new_arrays()
        counts = {name: int(SAMPLE_SECONDS / self._sample(name, arrays, 1)) + 1 for name in self.runs}
        for _ in range(rounds):
            for name, count in counts.items():
                sample = self._sample(name, arrays, count)
                seconds[name] = min(sample, seconds.get(name, sample))
                counts[name] = int(SAMPLE_SECONDS / seconds[name]) + 1
        plain = seconds.pop(PLAIN, 0.0)
        rows = [self.row | {"backend": name, "seconds": own, "plain seconds": plain} for name, own in seconds.items()]
        return rows + [self.row | {"backend": name, "failure": failure} for name, failure in self.failures.items()]

    def _sample(self, name: str, arrays: Sequence[Any], count: int) -> float:
        """The time of a call by the clock on the wall. One call comes first, to wake the threads and the caches."""
        run, wait = self.runs[name], torch.cuda.synchronize if self.device == "cuda" else tuple
        with _using(name):
            if count > 1:
                run(*arrays)
            wait()
            start = time.perf_counter()
            for _ in range(count):
                run(*arrays)
            wait()
            return (time.perf_counter() - start) / count

    def _new_arrays(self) -> list[Any]:
        """They have the same values each time."""
        torch.manual_seed(self.seed)
        tensors = [operand.random(self.device) for operand in self.operands]
        if self.arrays == "cupy":
            import cupy

            return [cupy.from_dlpack(tensor) for tensor in tensors]
        if self.interface == "autograd":
            return [tensor.requires_grad_(tensor.dtype != torch.int64) for tensor in tensors]
        return [tensor.numpy() for tensor in tensors] if self.arrays == "numpy" else tensors


def _using(name: str) -> Any:
    return geru.use(None if name in ("auto", PLAIN) else name)


def _forward_and_backward(run: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    """It returns the result and the gradients, of half the result's squared norm."""

    def train(matrix: Tensor, *others: Tensor) -> list[Tensor]:
        result = run(matrix.clone(), *others)
        leaves = [tensor for tensor in (matrix, *others) if tensor.requires_grad]
        return [result, *torch.autograd.grad(result, leaves, result.detach())]

    return train


def _tensors(result: Any, *arrays: Any) -> list[Tensor]:
    found = [*result, *arrays] if isinstance(result, list) else [result, *arrays]
    return [array.detach() if isinstance(array, Tensor) else from_dlpack(array) for array in found]


def check(results: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    for k, (got, right) in enumerate(zip(results, wanted, strict=True)):
        if got.shape != right.shape:
            raise ValueError(f"array {k} has shape {tuple(got.shape)}, and should have {tuple(right.shape)}")
        if not torch.equal(got, right):
            error = float(torch.linalg.vector_norm(got - right) / torch.linalg.vector_norm(right))
            if not error < TOLERANCES.get(right.dtype, 1e-4):
                raise ValueError(f"array {k} differs from the plain code's, with a relative error of {error:.3g}")
