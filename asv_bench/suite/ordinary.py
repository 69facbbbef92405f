"""Ordinary calls, with any layout of each operand. The atlas draws them, and asv tracks a few."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

import geru

from .cases import ALPHA, FP8_SCALE, Arrays
from .operands import DENSE, Layout, Operand, Shape

QUERY_SCALE = 0.25


@dataclass(frozen=True)
class Call(ABC):
    """A description of one call of geru, which can make its arrays on any device."""

    #: The name of geru's function.
    op: str
    shape: Shape
    dtype: str = "float32"
    layout: Layout = DENSE
    #: The layout of `x`, and of every other vector with an element for each row, results included.
    x: Layout = DENSE
    #: The layout of `y`, and of every other vector with an element for each column.
    y: Layout = DENSE
    #: The type of the vectors, if it is not that of the matrix.
    vectors: str = ""
    #: Whether one `y` serves the whole batch.
    shares_y: bool = False
    #: What the call is an example of.
    title: str = ""

    @property
    def name(self) -> str:
        words = [f"{self.op} {'×'.join(map(str, self.shape))} {self.dtype} {self.layout}", *self.options()]
        unusual = {name: layout for name, layout in (("x", self.x), ("y", self.y)) if layout != DENSE}
        words += [f"{name} {str(layout).removeprefix('row-major ')}" for name, layout in unusual.items()]
        words += [f"{self.vectors} vectors"] * bool(self.vectors) + ["one y"] * self.shares_y
        return f"{self.title}: " * bool(self.title) + ", ".join(words)

    @property
    def size(self) -> int:
        """The bytes of the matrix."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def exists(self) -> bool:
        """Whether the geru that is installed has this call. asv also measures old commits."""
        return hasattr(geru, self.op)

    @property
    def real(self) -> str:
        """The type of the arithmetic, or of each part if that is complex."""
        return "float64" if self.dtype in ("float64", "complex128") else "float32"

    def shrunk(self, longest: int) -> Self:
        """With no axis longer than `longest`, which is at least 8. Each keeps its remainder by 8."""
        return replace(self, shape=tuple(min(size, longest - (longest - size) % 8) for size in self.shape))

    def arrays(self, device: str = "cuda") -> Arrays:
        return {name: operand.random(device) for name, operand in self.operands().items()}

    def empty_arrays(self, device: str) -> Arrays:
        return {name: operand.empty(device) for name, operand in self.operands().items()}

    def run(self, backend: str | None, **arrays: Any) -> None:
        getattr(geru, self.op)(**self.arguments(arrays), backend=backend)

    def plan(self, backend: str | None, arrays: Arrays) -> "geru.Plan":
        """It compiles the call's kernels, and touches no array."""
        return geru.plan(**self.arguments(arrays), op=getattr(geru, self.op), backend=backend)

    @abstractmethod
    def options(self) -> list[str]:
        """What its name says beside the matrix and the vectors."""

    @abstractmethod
    def operands(self) -> dict[str, Operand]:
        """Every array that it reads or writes."""

    @abstractmethod
    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        """The arguments of geru's function, by name."""


@dataclass(frozen=True, kw_only=True)
class UpdateCall(Call):
    """A call of geru, gerc, syr, her or rank_k. The factors of rank_k are named `x` and `y` too."""

    k: int = 1
    beta: float = 1.0
    #: Whether each matrix has an alpha of its own.
    has_alphas: bool = False
    out: Layout | None = None
    #: Methods of `geru.Epilogue`, with "sum", "mean" or "max" for `reduce`. "quantize" needs an `out`.
    epilogue: tuple[str, ...] = ()
    residual: Layout = DENSE

    @property
    def is_symmetric(self) -> bool:
        return self.op in ("syr", "her")

    @property
    def reduces(self) -> bool:
        return any(step in self.epilogue for step in ("sum", "mean", "max"))

    def options(self) -> list[str]:
        words = [f"k={self.k}"] * (self.op == "rank_k") + [f"beta={self.beta}"] * (self.beta != 1)
        words += ["an alpha each"] * self.has_alphas + [f"out {self.out}"] * bool(self.out)
        return words + [f"residual {self.residual}" if step == "residual" else step for step in self.epilogue]

    def operands(self) -> dict[str, Operand]:
        *batch, m, n = self.shape
        dtype, depth = self.vectors or self.dtype, [self.k] * (self.op == "rank_k")
        found = {
            "A": Operand(self.shape, self.dtype, self.layout, 2, is_written=not self.out),
            "x": Operand((*batch, m, *depth), dtype, self.x, 1 + len(depth)),
        }
        if not self.is_symmetric:
            found["y"] = Operand((*([] if self.shares_y else batch), n, *depth), dtype, self.y, 1 + len(depth))
        if self.has_alphas:
            found["alpha"] = Operand(tuple(batch), self.real, values="fractions")
        if self.out:
            stored = "float8_e4m3fn" if "quantize" in self.epilogue else self.dtype
            found["out"] = Operand(self.shape, stored, self.out, 2, is_read=False, is_written=True)
        if self.reduces:
            found["totals"] = Operand((*batch, m), self.real, self.x, is_read=False, is_written=True)
        of_steps = {
            "scale": Operand((*batch, m, 1), dtype, own_axes=2, values="fractions"),
            "bias": Operand((n,), dtype, self.y),
            "residual": Operand(self.shape, self.dtype, self.residual, 2),
        }
        return found | {step: operand for step, operand in of_steps.items() if step in self.epilogue}

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        found = {"alpha": ALPHA, "beta": self.beta}
        found |= {name: arrays[name] for name in ("A", "x", "y", "alpha", "out") if name in arrays}
        if self.op == "rank_k":
            found["X"], found["Y"] = found.pop("x"), found.pop("y")
        return found | ({"epilogue": self._chain(arrays)} if self.epilogue else {})

    def _chain(self, arrays: Arrays) -> geru.Epilogue:
        chain: Any = geru.Epilogue()
        for step in self.epilogue:
            if step in ("sum", "mean", "max"):
                chain = chain.reduce(step, arrays["totals"])
            elif step == "quantize":
                chain = chain.quantize(FP8_SCALE)
            elif step in arrays:
                chain = getattr(chain, step)(arrays[step])
            else:
                chain = getattr(chain, step)()
        return chain


@dataclass(frozen=True, kw_only=True)
class StepCall(Call):
    """A call of step or scan."""

    tokens: int = 1
    #: What each value of the decay is for. The batch shares those for elements, as in Mamba-1.
    decay: Literal["", "matrix", "row", "column", "element"] = ""
    #: "y" is the delta rule, and "own" is a vector of its own.
    probe: Literal["", "y", "own"] = ""
    has_query: bool = False
    has_skip_and_gate: bool = False
    has_index: bool = False
    #: Whether the kernel works out the norms and the gates, as for a layer of a model.
    is_lazy: bool = False

    def options(self) -> list[str]:
        words = [f"{self.tokens} tokens"] * (self.op == "scan") + [f"decay by {self.decay}"] * bool(self.decay)
        words += ["probe is y" if self.probe == "y" else "probe"] * bool(self.probe) + ["query"] * self.has_query
        return words + ["skip and gate"] * self.has_skip_and_gate + ["index"] * self.has_index + ["lazy"] * self.is_lazy

    def operands(self) -> dict[str, Operand]:
        *batch, m, n = self.shape
        batch = [self.tokens, *batch] if self.op == "scan" else batch
        by_row = Operand((*batch, m), self.vectors or self.dtype, self.x)
        by_column = Operand((*batch, n), by_row.dtype, self.y, values="normal" if self.is_lazy else "unit")
        found = {"S": Operand(self.shape, self.dtype, self.layout, 2, is_written=True), "x": by_row}
        found["y"] = replace(by_column, shape=(n,)) if self.shares_y else by_column
        if batch:
            found["alpha"] = Operand(tuple(batch), self.real, values="fractions")
        if self.decay:
            shapes = {"matrix": (*batch, 1, 1), "row": (*batch, m, 1), "column": (*batch, 1, n), "element": (m, n)}
            found["decay"] = Operand(shapes[self.decay], self.real, own_axes=2, values="fractions")
        if self.probe == "own":
            found["probe"] = by_column
        if self.has_query:
            found |= {"query": by_column, "out": replace(by_row, is_read=False, is_written=True)}
        if self.has_skip_and_gate:
            found |= {"skip": by_row, "gate": by_row}
        if self.has_index:
            found["index"] = Operand(self.shape[:1], "int32", values="slots")
        return found

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        found = {"alpha": ALPHA} | arrays
        if self.is_lazy:
            found |= {name: record(geru.lazy(arrays[name])) for name, record in _LAZY.items() if name in arrays}
        return found | ({"probe": found["y"]} if self.probe == "y" else {})


_LAZY: dict[str, Any] = {
    "y": lambda value: value.l2norm(),
    "probe": lambda value: value.l2norm(),
    "query": lambda value: value.l2norm() * QUERY_SCALE,
    "alpha": lambda value: value.sigmoid(),
    "decay": lambda value: (-value.softplus()).exp(),
    "gate": lambda value: value.silu(),
}
