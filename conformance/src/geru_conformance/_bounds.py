"""The error bounds of the spec, around the values of `geru.reference`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from geru import reference

#: A chain as `(method, *arguments)` for each step.
Steps = Sequence[tuple[Any, ...]]


@dataclass(frozen=True)
class Bounded:
    """Exact values, and how far each component may be from them before it is stored."""

    value: NDArray[Any]
    error: NDArray[Any]

    def check(self, got: NDArray[Any], name: str) -> None:
        assert got.shape == self.value.shape, f"{name} has shape {got.shape}, not {self.value.shape}"
        wide = got.astype(self.value.dtype)
        with np.errstate(all="ignore"):
            if got.dtype.kind == "c":  # which part of a non-finite product is non-finite is unspecified
                parts = [(wide.real, self.value.real), (wide.imag, self.value.imag)]
                special = ~np.isfinite(wide)
            else:
                parts = [(wide, self.value)]
                special = (wide == self.value) | (np.isnan(wide) & np.isnan(self.value))
            error = np.where(np.isfinite(self.error), self.error, np.inf)
            near = np.all([abs(p - q) <= error + _half_ulp(q, error, got.dtype) for p, q in parts], axis=0)
        wrong = ~np.where(np.isfinite(self.value), near, special)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"{name} is wrong in {wrong.sum()} of {wrong.size} places, first at {at}: "
                f"{wide[at]!r}, not {self.value[at]!r} ± {np.broadcast_to(error, wrong.shape)[at]:.3g}"
            )


def _half_ulp(value: NDArray[Any], error: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    if dtype == np.int8:
        return 0.5
    limits = ml_dtypes.finfo(dtype)
    size = np.maximum(abs(value) + error, float(limits.smallest_normal))
    return np.ldexp(float(limits.eps), np.frexp(size)[1] - 2)


def _size(value: Any) -> Any:
    return abs(np.real(value)) + abs(np.imag(value))


class Arithmetic:
    """The bounds for a matrix of one type."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._real: Any = np.float64 if dtype in (np.float64, np.complex128) else np.float32
        self.eps, self.tiny = float(np.finfo(self._real).eps), float(np.finfo(self._real).smallest_normal)

    def judged(self, scalar: Any) -> Any:
        """Whether a scalar is zero is judged in the arithmetic type."""
        narrow = abs(np.real(scalar).astype(self._real)) + abs(np.imag(scalar).astype(self._real))
        return np.where(narrow == 0, 0, scalar)

    def update(self, op: str, A: Any, x: Any, y: Any, alpha: Any, beta: Any) -> Bounded:
        alpha, beta = self.judged(np.asarray(alpha)), self.judged(np.asarray(beta))
        size = reference.geru(*map(_size, (A, x, y, alpha)), beta=_size(beta))
        return Bounded(getattr(reference, op)(A, x, y, alpha, beta=beta), 8 * self.eps * size + self.tiny)

    def step(self, S: Any, x: Any, y: Any, alpha: Any, **others: Any) -> tuple[Bounded, Bounded | None]:
        alpha = self.judged(np.asarray(alpha))
        state, o = reference.step(S, x, y, alpha, **others)
        # The same formula on absolute values. A negative probe turns its subtraction into a sum.
        sizes = {name: value if name == "index" else _size(value) for name, value in others.items()}
        if "probe" in sizes:
            sizes["probe"] = -sizes["probe"]
        state_size, o_size = reference.step(*map(_size, (S, x, y, alpha)), **sizes)
        terms = 8 + S.shape[-1] * ("probe" in others)
        stored = Bounded(state, terms * self.eps * state_size + self.tiny)
        if o is None or o_size is None:
            return stored, None
        return stored, Bounded(o, (terms + S.shape[-1]) * self.eps * o_size + self.tiny)

    def epilogue(self, start: Bounded, steps: Steps, dtype: np.dtype[Any]) -> tuple[Bounded, list[Bounded]]:
        """The matrix after the chain, and each reduction."""
        v, reductions = start, []
        with np.errstate(all="ignore"):
            for method, *arguments in steps:
                if method == "reduce":
                    reductions.append(self._reduced(v, arguments[0]))
                else:
                    value, slope, fresh = self._stepped(v.value, method, arguments, dtype)
                    error = slope * v.error + self.eps * fresh + self.tiny
                    # What a non-finite value turns into, such as the 0 of relu(-Inf), is known exactly.
                    v = Bounded(
                        value, np.where(np.isfinite(v.value) & np.isfinite(error), error, 2 * self.eps * abs(value))
                    )
        return v, reductions

    def _stepped(self, v: Any, method: str, arguments: list[Any], dtype: np.dtype[Any]) -> tuple[Any, Any, Any]:
        """The value, the most that the step magnifies an error, and the error that it adds, in units of eps."""
        step: list[Any] = [method, *arguments]
        match step:
            case "scale", s:
                return v * s, abs(s), 2 * abs(v * s)
            case "bias" | "residual", b:
                return v + b, 1, 2 * (abs(v) + abs(b))
            case ["relu"]:
                return reference.relu(v), 1, 0
            case "gelu", approximate:
                return reference.gelu(v, approximate), 1.13, 8 * abs(v)
            case ["silu"]:
                return reference.silu(v), 1.1, 8 * abs(v)
            case ["tanh"]:
                return np.tanh(v), 1, 8 * np.minimum(abs(v), 1)
            case "clamp", low, high:
                held = np.clip(v, -np.inf if low is None else low, np.inf if high is None else high)
                return held, 1, abs(held)
            case "quantize", scale:
                limits: Any = np.iinfo(dtype) if dtype == np.int8 else ml_dtypes.finfo(dtype)
                held = np.clip(np.where((v == 0) & (scale == 0), 0, v / scale), float(limits.min), float(limits.max))
                held = np.where(np.isnan(held), 0, held) if dtype == np.int8 else held
                return held, 1 / abs(np.asarray(scale)), 2 * abs(held)
        raise ValueError(f"no bound is known for {method}")

    def _reduced(self, v: Bounded, op: str) -> Bounded:
        n = v.value.shape[-1]
        if op in ("max", "min"):
            errors = np.where(np.isfinite(v.value), v.error, 0)
            return Bounded(getattr(v.value, op)(-1), errors.max(-1))
        divisor = np.float64(n if op == "mean" else 1)
        error = (v.error + n * self.eps * abs(v.value)).sum(-1)
        return Bounded(v.value.sum(-1) / divisor, error / divisor + self.tiny)
