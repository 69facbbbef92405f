"""The plain definitions: out of place, on NumPy, in float64 or complex128.

They share no code with any backend, so that a wrong formula cannot agree with itself.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

__all__ = [
    "accept",
    "gelu",
    "ger",
    "gerc",
    "geru",
    "her",
    "her2",
    "l2norm",
    "quantize",
    "rank_k",
    "relu",
    "scan",
    "sigmoid",
    "silu",
    "softplus",
    "step",
    "syr",
    "syr2",
]


def _wide(value: ArrayLike) -> NDArray[Any]:
    return np.asarray(value, np.complex128 if np.iscomplexobj(value) else np.float64)


def _scaled(factor: NDArray[Any], A: NDArray[Any]) -> NDArray[Any]:
    return np.where(factor == 0, 0, np.where(factor == 1, A, factor * A))


def geru(A: ArrayLike, x: ArrayLike, y: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0) -> NDArray[Any]:
    """`beta*A + alpha * x yᵀ`, where a zero `alpha` or `beta` drops its term, NaN and Inf included."""
    x, y, alpha = _wide(x)[..., :, None], _wide(y)[..., None, :], _wide(alpha)[..., None, None]
    with np.errstate(all="ignore"):
        old = _scaled(_wide(beta)[..., None, None], _wide(A))
        return np.where(alpha == 0, old, old + alpha * x * y)


def gerc(A: ArrayLike, x: ArrayLike, y: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0) -> NDArray[Any]:
    """`geru` with `y` conjugated."""
    return geru(A, x, _wide(y).conj(), alpha, beta=beta)


def ger(A: ArrayLike, x: ArrayLike, y: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0) -> NDArray[Any]:
    """`geru` for real types."""
    if any(map(np.iscomplexobj, (A, x, y, alpha, beta))):
        raise TypeError("ger is for real types; use geru, or gerc to conjugate y")
    return geru(A, x, y, alpha, beta=beta)


def _queried(matrix: NDArray[Any], query: ArrayLike | None) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return matrix if query is None else (matrix * _wide(query)[..., None, :]).sum(-1)


def syr(
    A: ArrayLike, x: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0, query: ArrayLike | None = None
) -> NDArray[Any]:
    """`beta*A + alpha * x xᵀ`, or that matrix times `query`."""
    return _queried(geru(A, x, x, alpha, beta=beta), query)


def her(
    A: ArrayLike, x: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0, query: ArrayLike | None = None
) -> NDArray[Any]:
    """`beta*A + alpha * x xᴴ` for a real `alpha` and `beta`, or that matrix times `query`."""
    if np.iscomplexobj(alpha) or np.iscomplexobj(beta):
        raise TypeError("alpha and beta must be real for A to stay Hermitian; pass their .real")
    return _queried(gerc(A, x, x, alpha, beta=beta), query)


def syr2(A: ArrayLike, x: ArrayLike, y: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0) -> NDArray[Any]:
    """`beta*A + alpha * (x yᵀ + y xᵀ)`."""
    return geru(geru(A, x, y, alpha, beta=beta), y, x, alpha)


def her2(A: ArrayLike, x: ArrayLike, y: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0) -> NDArray[Any]:
    """`beta*A + alpha * x yᴴ + conj(alpha) * y xᴴ`, for a real `beta`."""
    if np.iscomplexobj(beta):
        raise TypeError("beta must be real for A to stay Hermitian; pass beta.real")
    return gerc(gerc(A, x, y, alpha, beta=beta), y, x, _wide(alpha).conj())


def rank_k(
    A: ArrayLike, X: ArrayLike, Y: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0, conjugate: bool = False
) -> NDArray[Any]:
    """`beta*A + alpha * X Yᵀ`, or with `Y` conjugated. A zero `alpha` or `beta` drops its term, as does a k of 0."""
    X, Y, alpha = _wide(X), _wide(Y).conj() if conjugate else _wide(Y), _wide(alpha)[..., None, None]
    with np.errstate(all="ignore"):
        old = _scaled(_wide(beta)[..., None, None], _wide(A))
        return np.where((alpha == 0) | (X.shape[-1] == 0), old, old + alpha * (X @ Y.mT))


def step(
    S: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    alpha: ArrayLike = 1.0,
    *,
    decay: ArrayLike | None = None,
    probe: ArrayLike | None = None,
    query: ArrayLike | None = None,
    skip: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    index: ArrayLike | None = None,
    store: ArrayLike | None = None,
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """The new state and the output of the recurrent step."""
    S, x = _wide(S), _wide(x)
    T = S
    if index is not None:
        slots = np.asarray(index)
        used = (slots >= 0) & (slots < len(S))
        T = np.zeros((len(slots), *S.shape[1:]), S.dtype)
        T[used] = S[slots[used]]
    with np.errstate(all="ignore"):
        T = T if decay is None else _scaled(_wide(decay), T)
        T = geru(T, x if probe is None else x - (T * _wide(probe)[..., None, :]).sum(-1), y, alpha)
        o = None if query is None else (T * _wide(query)[..., None, :]).sum(-1)
        if o is not None:
            o = o if skip is None else o + _wide(skip)
            o = o if gate is None else o * _wide(gate)
    if o is not None and index is not None:
        o[~used] = 0
    if store is False:
        return S.copy(), o
    if index is None:
        return T, o
    S, targets = S.copy(), slots if store is None else np.asarray(store)
    written = used & (targets >= 0) & (targets < len(S))
    S[targets[written]] = T[written]
    return S, o


def scan(
    S: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    alpha: ArrayLike = 1.0,
    *,
    decay: ArrayLike | None = None,
    probe: ArrayLike | None = None,
    query: ArrayLike | None = None,
    skip: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    index: ArrayLike | None = None,
    store: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """The new state, and the output of each token: a loop of `step` for each entry."""
    S, (N, *_) = _wide(S), np.shape(x)
    pool = S if S.ndim > 2 else S[None]
    slots = np.arange(len(pool)) if index is None else np.asarray(index)
    *heads, m, n = pool.shape[1:]
    batch = (N, *heads) if offsets is not None or S.ndim == 2 else (N, len(slots), *heads)
    given = {"x": x, "y": y, "alpha": alpha, "decay": decay, "probe": probe, "query": query, "skip": skip, "gate": gate}
    own = {"x": (m,), "alpha": (), "decay": (m, n), "skip": (m,), "gate": (m,)}
    spread = {k: np.broadcast_to(_wide(v), batch + own.get(k, (n,))) for k, v in given.items() if v is not None}

    new, o = pool.copy(), np.zeros((*batch, m), S.dtype)
    for b, slot in enumerate(slots):
        if not 0 <= slot < len(pool):
            continue
        T, tokens = pool[slot], range(N) if offsets is None else range(*np.asarray(offsets)[b : b + 2])
        for t in tokens:
            at = (t,) if offsets is not None or S.ndim == 2 else (t, b)
            arguments: dict[str, Any] = {name: value[at] for name, value in spread.items()}
            T, result = step(T, **arguments)
            o[at] = 0 if result is None else result
            target = slot if store is None else -1 if store is False else np.asarray(store)[at]
            if 0 <= target < len(pool):
                new[target] = T
    return new.reshape(S.shape), None if query is None else o


def accept(S: ArrayLike, counts: ArrayLike, x: ArrayLike, y: ArrayLike, **arguments: Any) -> NDArray[Any]:
    """The state after the first `counts[b]` tokens of each entry. The other arguments are those of a `scan`."""
    index, offsets, N = arguments.get("index"), arguments.get("offsets"), np.shape(x)[0]
    slots = index if index is not None else range(np.shape(S)[0] if np.ndim(S) > 2 else 1)
    store = np.full((N,) if offsets is not None or np.ndim(S) == 2 else (N, len(slots)), -1)
    for b, count in enumerate(np.broadcast_to(counts, len(slots))):
        tokens = range(N) if offsets is None else range(*offsets[b : b + 2])
        if accepted := tokens[: max(0, count)]:
            store[(accepted[-1], b)[: store.ndim]] = slots[b]
    return scan(S, x, y, **arguments, store=store)[0]


def relu(v: ArrayLike) -> NDArray[Any]:
    """`max(v, 0)`."""
    return np.maximum(_wide(v), 0)


def _gated(v: NDArray[Any], gate: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.isneginf(v), 0, v) * gate


def gelu(v: ArrayLike, approximate: str = "none") -> NDArray[Any]:
    """`v` times the normal distribution function of `v`, or times its "tanh" form."""
    v = _wide(v)
    with np.errstate(all="ignore"):
        if approximate == "tanh":
            return _gated(v, (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))) / 2)
        return _gated(v, np.vectorize(math.erfc, otypes=[float])(-v / math.sqrt(2)) / 2)


def sigmoid(v: ArrayLike) -> NDArray[Any]:
    """`1 / (1 + exp(-v))`."""
    with np.errstate(all="ignore"):
        return 1 / (1 + np.exp(-_wide(v)))


def silu(v: ArrayLike) -> NDArray[Any]:
    """`v * sigmoid(v)`."""
    with np.errstate(all="ignore"):
        return _gated(_wide(v), sigmoid(v))


def softplus(v: ArrayLike) -> NDArray[Any]:
    """`log(1 + exp(v))`."""
    v = _wide(v)
    return np.maximum(v, 0) + np.log1p(np.exp(-abs(v)))


def l2norm(v: ArrayLike, eps: float = 1e-6) -> NDArray[Any]:
    """`v / sqrt(Σv² + eps)`, with the sum along the last axis."""
    v = _wide(v)
    with np.errstate(all="ignore"):
        return v / np.sqrt((v * v).sum(-1, keepdims=True) + eps)


def quantize(v: ArrayLike, scale: ArrayLike, dtype: DTypeLike) -> NDArray[Any]:
    """The finite value of `dtype` nearest to `v / scale`, ties to even, as a float64.

    0 / 0 gives 0, and in int8 so does NaN.
    """
    import ml_dtypes  # here, as it can take longer to import than all of geru

    with np.errstate(all="ignore"):
        v, scale = _wide(v), _wide(scale)
        v = np.where((v == 0) & (scale == 0), v, v / scale)
        if np.dtype(dtype) == np.int8:
            return np.where(np.isnan(v), 0, np.rint(np.clip(v, -128, 127)))
        # The positive values in rising order. Each one's position in the list is its bit pattern.
        bits = np.dtype(f"uint{ml_dtypes.finfo(dtype).bits}")
        grid = np.arange(np.iinfo(bits).max // 2, dtype=bits).view(dtype).astype(np.float64)
        grid = grid[np.isfinite(grid)]
    above = np.clip(np.searchsorted(grid, np.abs(v)), 1, len(grid) - 1)
    middle = (grid[above - 1] + grid[above]) / 2
    goes_up = (np.abs(v) > middle) | ((np.abs(v) == middle) & (above % 2 == 0))
    return np.where(np.isnan(v), np.nan, np.copysign(grid[above - 1 + goes_up], v))
