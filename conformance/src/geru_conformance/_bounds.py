"""The error bounds of the spec, around the values of `geru.reference`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from geru import reference

#: A chain as `(method, *arguments)` for each step.
Steps = Sequence[tuple[Any, ...]]
TENSOR_CORE_EPS = 2.0**-15


@dataclass(frozen=True)
class Bounded:
    """Exact values, and how far each component may be from them before it is stored."""

    value: NDArray[Any]
    error: NDArray[Any]
    #: Whether Inf and NaN may stand for each other.
    is_vague: bool = False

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
                special |= self.is_vague & ~np.isfinite(wide)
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


def size_of(value: Any) -> Any:
    return abs(np.real(value)) + abs(np.imag(value))


class Formulas(NamedTuple):
    """What the bound of a scan is made of, for a state, an output, or the arguments that lead to them.

    Attributes:
        value: The exact one.
        least, most: The formula on absolute values, without and with the errors of lazy operands.
        tokens: How many went into it. This is a state with one element to a matrix, to which each token adds 1.
    """

    value: Any
    least: Any
    most: Any
    tokens: Any

    @classmethod
    def of(cls, S: Any) -> "Formulas":
        size = size_of(S)
        return cls(S, size, size, np.zeros((*S.shape[:-2], 1, 1)))

    def copy(self) -> "Formulas":
        return Formulas(*map(np.copy, self))

    def after(self, op: str, arguments: "Formulas") -> tuple["Formulas", "Formulas"]:
        """The state and the output of a "step" or a "scan"."""
        function, is_exact = getattr(reference, op), self.most is self.least and arguments.most is arguments.least
        value, least, tokens = (function(self[k], **arguments[k]) for k in (0, 1, 3))
        most = least if is_exact else function(self.most, **arguments.most)
        state, o = zip(value, least, most, tokens, strict=True)
        return Formulas(*state), Formulas(*o)


def terms_of_output(n: int, arguments: dict[str, Any]) -> int:
    """What an output adds to the factor of eps."""
    return n + 2 * ("skip" in arguments) + 2 * ("gate" in arguments)


class Arithmetic:
    """The bounds for a matrix of one type."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.real: Any = np.float64 if dtype in (np.float64, np.complex128) else np.float32
        self.eps, self.tiny = float(np.finfo(self.real).eps), float(np.finfo(self.real).smallest_normal)

    def judged(self, scalar: Any) -> Any:
        """Whether a scalar is zero is judged in the arithmetic type."""
        narrow = abs(np.real(scalar).astype(self.real)) + abs(np.imag(scalar).astype(self.real))
        return np.where(narrow == 0, 0, scalar)

    def update(self, op: str, A: Any, x: Any, y: Any, alpha: Any, beta: Any) -> Bounded:
        alpha, beta = self.judged(np.asarray(alpha)), self.judged(np.asarray(beta))
        on_sizes = reference.syr2 if op in ("syr2", "her2") else reference.geru
        size = on_sizes(*map(size_of, (A, x, y, alpha)), beta=size_of(beta))
        vectors = (x,) if op in ("syr", "her") else (x, y)
        return Bounded(getattr(reference, op)(A, *vectors, alpha, beta=beta), 8 * self.eps * size + self.tiny)

    def query(self, op: str, A: Any, x: Any, alpha: Any, beta: Any, query: Any) -> Bounded:
        """The result of "syr" or "her" with a query."""
        alpha, beta = self.judged(np.asarray(alpha)), self.judged(np.asarray(beta))
        size = reference.syr(*map(size_of, (A, x, alpha)), beta=size_of(beta), query=size_of(query))
        value = getattr(reference, op)(A, x, alpha, beta=beta, query=query)
        return Bounded(value, (8 + A.shape[-1]) * self.eps * size + self.tiny)

    def rank_k(self, A: Any, X: Any, Y: Any, alpha: Any, beta: Any, conjugate: bool) -> Bounded:
        alpha, beta = self.judged(np.asarray(alpha)), self.judged(np.asarray(beta))
        size = reference.rank_k(*map(size_of, (A, X, Y, alpha)), beta=size_of(beta))
        value = reference.rank_k(A, X, Y, alpha, beta=beta, conjugate=conjugate)
        return Bounded(value, (16 + 2 * X.shape[-1]) * self.eps * size + self.tiny)

    def for_each_formula(self, arguments: dict[str, Any]) -> Formulas:
        """The arguments of a step or a scan that give each formula. A lazy one is a `Bounded`, and others are exact."""
        errors = {name: value.error for name, value in arguments.items() if isinstance(value, Bounded)}
        values = {name: value.value if name in errors else value for name, value in arguments.items()}
        values["alpha"] = self.judged(np.asarray(values["alpha"]))
        indices: dict[str, Any] = {name: values[name] for name in ("index", "store", "offsets") if name in values}

        def on_absolute_values(added: dict[str, Any]) -> dict[str, Any]:
            sizes = {k: v if k in indices else size_of(v) + added.get(k, 0) for k, v in values.items()}
            if "probe" in sizes:  # a negative probe turns its subtraction into a sum
                sizes["probe"] = -sizes["probe"]
            return sizes

        least = on_absolute_values({})
        counting = indices | {"x": np.ones((*np.shape(values["x"])[:-1], 1)), "y": [1], "query": [1]}
        return Formulas(values, least, on_absolute_values(errors) if errors else least, counting)

    def step(
        self, op: str, S: Any, on_tensor_cores: bool = False, **arguments: Any
    ) -> tuple[Bounded, Bounded | None, Any]:
        """The state and the output of a "step" or a "scan", and how many tokens went into each matrix of that state."""
        state, o = Formulas.of(S).after(op, self.for_each_formula(arguments))
        eps, n = TENSOR_CORE_EPS if on_tensor_cores else self.eps, S.shape[-1]
        of_token = (8 + n * ("probe" in arguments)) * eps
        stored = self.within(state, of_token * state.tokens, on_tensor_cores)
        if o.value is None:
            return stored, None, state.tokens[..., 0, 0]
        factor = of_token * o.tokens + terms_of_output(n, arguments) * eps
        return stored, self.within(o, factor, on_tensor_cores), state.tokens[..., 0, 0]

    def within(self, formulas: Formulas, factor: Any, is_vague: bool) -> Bounded:
        """That factor of the formula on absolute values, and what the errors of lazy operands add."""
        with np.errstate(all="ignore"):
            error = factor * formulas.most + (formulas.most - formulas.least) + self.tiny
        return Bounded(np.asarray(formulas.value), np.asarray(error), is_vague)

    def leaf(self, value: Any) -> Bounded:
        """An array or a number in a lazy value. It may be wider than the arithmetic type."""
        value = np.asarray(value, np.float64)
        with np.errstate(all="ignore"):
            return Bounded(value, np.nan_to_num(abs(value - value.astype(self.real))))

    def lazy(self, method: str, v: Bounded, *others: Any) -> Bounded:
        if method in ("lazy", "getitem"):
            return Bounded(v.value[others[0]], v.error[others[0]]) if others else v
        with np.errstate(all="ignore"):
            value, carried, fresh = self._lazily(method, v.value, v.error, others)
            error = carried + self.eps * fresh + self.tiny
        return Bounded(np.asarray(value), np.where(np.isnan(error), self.tiny, error))

    def _lazily(self, method: str, v: Any, e: Any, others: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        """The value, what becomes of the errors so far, and the error that the method adds, in units of eps."""
        call: list[Any] = [method, *others]
        match call:
            case ["neg"]:
                return -v, e, 0
            case "add" | "sub", w:
                value = v + w.value if method == "add" else v - w.value
                return value, e + w.error, abs(value)
            case "mul", w:
                return v * w.value, e * abs(w.value) + w.error * abs(v) + e * w.error, abs(v * w.value)
            case ["exp" | "sigmoid" | "softplus"]:
                value = np.exp(v) if method == "exp" else getattr(reference, method)(v)
                exponent = abs(v) if method == "exp" else np.maximum(-v, 0)
                return value, value * np.expm1(e) if method == "exp" else e, (8 + 2 * exponent) * value
            case "l2norm", *eps:
                length = np.sqrt((v * v).sum(-1, keepdims=True) + (eps or [1e-6])[0])
                value, moved = reference.l2norm(v, *eps), np.sqrt((e * e).sum(-1, keepdims=True))
                return value, 2 * (e + abs(value) * moved) / length, (8 + v.shape[-1]) * abs(value)
        value, slope, fresh = self._stepped(v, method, list(others), np.dtype(self.real))
        return value, slope * e, fresh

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
