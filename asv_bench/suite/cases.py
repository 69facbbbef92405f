"""The kinds of benchmark case. torch is imported only when a case makes its arrays."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

import geru

ALPHA = 0.5
FP8_SCALE = 0.25
Arrays = dict[str, Any]


def random(*shape: int, dtype: str = "float32") -> Any:
    import torch

    return torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")


def on_host(tensor: Any) -> Any:
    return (tensor.cdouble() if tensor.is_complex() else tensor.double()).cpu().numpy()


def check_close(got: Any, wanted: Any, tolerance: float, what: str = "the result") -> None:
    """The tolerance is relative to the norm of all that is wanted."""
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    if not error < tolerance:
        raise ValueError(f"{what} is wrong, with a relative error of {error:.3g}")


@dataclass(frozen=True)
class Case(ABC):
    shape: tuple[int, ...]
    dtype: str = "float32"
    #: "view" is `A[1:, 1:]` of a row-major matrix.
    layout: Literal["row", "column", "view"] = "row"

    @property
    def name(self) -> str:
        words = {"row": "", "column": ", column-major", "view": ", view"}
        return f"{'×'.join(map(str, self.shape))} {self.dtype}{words[self.layout]}"

    @property
    def size(self) -> int:
        """The bytes of the matrix."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def exists(self) -> bool:
        """Whether the geru that is installed has this call. asv also measures old commits."""
        return True

    @property
    def picks(self) -> list[int]:
        """The first, middle and last rows or entries, which are those that a check compares."""
        return sorted({0, self.shape[0] // 2, self.shape[0] - 1})

    def matrix(self) -> Any:
        *batch, m, n = self.shape
        if self.layout == "view":
            return random(*batch, m + 1, n + 1, dtype=self.dtype)[..., 1:, 1:]
        return (
            random(*batch, n, m, dtype=self.dtype).mT
            if self.layout == "column"
            else random(*self.shape, dtype=self.dtype)
        )

    def traffic(self, arrays: Arrays) -> int:
        """The bytes that must cross the memory bus: every array once, and a matrix that is updated twice."""
        return sum(array.numel() * array.element_size() for array in arrays.values()) + self.size * (
            "out" not in arrays
        )

    @abstractmethod
    def arrays(self) -> Arrays: ...

    @abstractmethod
    def run(self, backend: str | None, **arrays: Any) -> tuple[Any, ...]:
        """geru's call. Returns the outputs, whose first axis is that of the matrix."""

    @abstractmethod
    def expected(self, arrays: Arrays, picks: list[int]) -> tuple[Any, ...]:
        """What those entries of each output's first axis should be, in float64."""


class Update(Case):
    def arrays(self) -> Arrays:
        *batch, m, n = self.shape
        return {"A": self.matrix(), "x": random(*batch, m, dtype=self.dtype), "y": random(*batch, n, dtype=self.dtype)}

    def run(self, backend: str | None, **arrays: Any) -> tuple[Any, ...]:
        return (geru.geru(**arrays, alpha=ALPHA, backend=backend),)

    def expected(self, arrays: Arrays, picks: list[int]) -> tuple[Any, ...]:
        y = arrays["y"][picks] if len(self.shape) > 2 else arrays["y"]
        return (geru.reference.geru(on_host(arrays["A"][picks]), on_host(arrays["x"][picks]), on_host(y), ALPHA),)


@dataclass(frozen=True)
class Fused(Update):
    chain: Literal["bias, relu", "bias, gelu, max, fp8", "sum"] = "bias, relu"

    @property
    def name(self) -> str:
        return f"{self.chain}: {super().name}"

    def arrays(self) -> Arrays:
        import torch

        arrays = super().arrays()
        if self.chain != "sum":
            arrays["bias"] = random(self.shape[1], dtype=self.dtype)
        if self.chain != "bias, relu":
            arrays["totals"] = random(self.shape[0])
        if self.chain.endswith("fp8"):
            arrays["out"] = torch.empty(self.shape, dtype=torch.float8_e4m3fn, device="cuda")
        return arrays

    def run(self, backend: str | None, bias: Any = None, totals: Any = None, **arrays: Any) -> tuple[Any, ...]:
        e = geru.Epilogue()
        if self.chain == "sum":
            e = e.reduce("sum", totals)
        else:
            e = (
                e.bias(bias).relu()
                if totals is None
                else e.bias(bias).gelu("tanh").reduce("max", totals).quantize(FP8_SCALE)
            )
        result = geru.geru(**arrays, alpha=ALPHA, epilogue=e, backend=backend)
        return (result,) if totals is None else (result, totals)

    def expected(self, arrays: Arrays, picks: list[int]) -> tuple[Any, ...]:
        (v,) = super().expected(arrays, picks)
        if self.chain == "sum":
            return v, v.sum(-1)
        v = v + on_host(arrays["bias"])
        if self.chain == "bias, relu":
            return (geru.reference.relu(v),)
        v = geru.reference.gelu(v, "tanh")
        return geru.reference.quantize(v, FP8_SCALE, ml_dtypes.float8_e4m3fn), v.max(-1)


@dataclass(frozen=True)
class Step(Case):
    """Vectors are bfloat16. The delta rule has a probe; Mamba-2 has none, and picks its slots by an index."""

    model: Literal["delta rule", "Mamba-2"] = "delta rule"

    @property
    def name(self) -> str:
        return f"{self.model}: {super().name}"

    def arrays(self) -> Arrays:
        import torch

        *batch, m, n = self.shape
        x, y, query = (torch.nn.functional.normalize(random(*batch, k), dim=-1).bfloat16() for k in (m, n, n))
        arrays = {"S": self.matrix(), "x": x, "y": y, "query": query}
        arrays |= {"alpha": random(*batch).sigmoid(), "decay": random(*batch, 1, 1).sigmoid()}
        if self.model == "Mamba-2":
            arrays["index"] = torch.randperm(batch[0], dtype=torch.int32, device="cuda")
        return arrays

    def run(self, backend: str | None, **arrays: Any) -> tuple[Any, ...]:
        return arrays["S"], geru.step(**arrays, probe=None if "index" in arrays else arrays["y"], backend=backend)

    def expected(self, arrays: Arrays, picks: list[int]) -> tuple[Any, ...]:
        def step(slots: Any, entries: Any) -> Any:
            own = {name: on_host(arrays[name][entries]) for name in arrays.keys() - {"S", "index"}}
            return geru.reference.step(
                on_host(arrays["S"][slots]), **own, probe=None if "index" in arrays else own["y"]
            )

        if "index" not in arrays:
            return step(picks, picks)
        return step(picks, arrays["index"].argsort()[picks])[0], step(arrays["index"][picks], picks)[1]
