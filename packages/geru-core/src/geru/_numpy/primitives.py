"""The primitives, in NumPy."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np


def scaled(beta: Any, a: Any, in_place: bool = False) -> Any:
    out = a if in_place else None
    if beta.ndim == 0:
        return a if beta == 1 else np.zeros_like(a) if beta == 0 else np.multiply(beta, a, out=out)
    if a.dtype.kind == "c" and (beta == 1).any():  # a complex 1 times Inf would make a NaN
        product = np.where(beta == 1, a, beta * a)
    else:
        product = np.multiply(beta, a, out=out)
    if np.count_nonzero(beta) < beta.size:  # which is much quicker than `all` for a few elements
        np.copyto(product, 0, where=beta == 0)
    return product


def outer(x: Any, y: Any, like: Any) -> Any:
    """The product, laid out like the matrix. Otherwise adding the two would stride through the memory of one."""
    return np.multiply(x, y, out=np.empty_like(like, y.dtype))


def add_outer(old: Any, alpha: Any, x: Any, y: Any, in_place: bool = False) -> Any:
    return _added(old, alpha, outer(alpha * x, y, like=old), in_place)


def matmul(alpha: Any, x: Any, y: Any, like: Any) -> Any:
    """`alpha * x @ y.mT`, laid out as `outer` is. It may lack batch axes that the matrix has."""
    if abs(like.strides[-2]) < abs(like.strides[-1]):
        return matmul(alpha, y, x, like.mT).mT
    if alpha.ndim == 0 and alpha == 1:
        return x @ y.mT
    return alpha * x @ y.mT if x.shape[-1] < y.shape[-2] else alpha * (x @ y.mT)


def add_product(old: Any, alpha: Any, x: Any, y: Any, in_place: bool = False) -> Any:
    return _added(old, alpha, matmul(alpha, x, y, like=old), in_place)


def _added(old: Any, alpha: Any, term: Any, in_place: bool) -> Any:
    if np.count_nonzero(alpha) < alpha.size if alpha.ndim else alpha == 0:
        # Adding a negative zero changes nothing, not even the sign of a zero.
        np.copyto(term, -np.zeros((), term.dtype), where=alpha == 0)
    return np.add(old, term, out=old if in_place else term if term.shape == old.shape else None)


def times_sigmoid(v: Any, in_place: bool = False) -> Any:
    below = np.exp(-v)
    below += 1
    return np.divide(v, below, out=v if in_place else None)


def store(target: Any, value: Any) -> None:
    if value is not target:
        target[...] = value


def erf(v: Any) -> Any:
    return np.fromiter(map(math.erf, v.ravel().tolist()), v.dtype, v.size).reshape(v.shape)


def gather(pool: Any, slots: Any, valid: Any) -> Any:
    if np.count_nonzero(valid) == valid.size:
        return pool[slots]
    block = np.zeros((len(slots), *pool.shape[1:]), pool.dtype)
    block[valid.ravel()] = pool[slots[valid.ravel()]]
    return block


def scatter(pool: Any, slots: Any, valid: Any, value: Any) -> None:
    used = slice(None) if np.count_nonzero(valid) == valid.size else valid.ravel()
    pool[slots[used]] = value[used]


def row_dot(p: Any, q: Any) -> Any:
    if p.ndim > 1 and q.ndim > 1 and q.shape[-2:] == (1, p.shape[-1]):
        return p @ q.swapaxes(-1, -2)
    return np.einsum("...j,...j->...", p, q)[..., None]


def owners(offsets: Any, count: int) -> tuple[Any, Any]:
    tokens = np.arange(count)
    return tokens, np.searchsorted(offsets, tokens, side="right") - 1


def products_from(values: Any) -> Any:
    products = np.ones((*values.shape[:-1], values.shape[-1] + 1), values.dtype)
    np.multiply.accumulate(values[..., ::-1], axis=-1, out=products[..., -2::-1])
    return products


def put(buffer: Any, positions: Any, vectors: Any) -> None:
    buffer[(*np.indices(buffer.shape[:-2], sparse=True), positions[..., 0])] = vectors


@functools.cache
def table(arithmetic: str) -> dict[str, Callable[..., Any]]:
    dtype, overwriting = np.dtype(arithmetic), (scaled, add_outer, add_product, times_sigmoid)

    def load(value: Any) -> Any:
        return value.astype(dtype, copy=False) if isinstance(value, np.ndarray) else dtype.type(value)

    return {
        "const": load,
        "load": load,
        "store": store,
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "div": np.divide,
        "quotient": np.divide,
        "fma": lambda p, q, r: p * q + r,
        "rcp": np.reciprocal,
        "neg": np.negative,
        "abs": np.abs,
        "conj": np.conjugate,
        "min": np.minimum,
        "max": np.maximum,
        "le": np.less_equal,
        "eq": np.equal,
        "and": np.logical_and,
        "where": np.where,
        "rint": np.rint,
        "binade": lambda v: np.ldexp(np.asarray(0.5, v.dtype), np.frexp(v)[1]),
        "exp2": np.exp2,
        "rsqrt": lambda v: 1 / np.sqrt(v),
        "exp": np.exp,
        "softplus": lambda v: np.logaddexp(v, load(0)),
        "tanh": np.tanh,
        **{function.__name__: function for function in (erf, gather, scatter, row_dot, owners)},
        "positions": lambda values: np.arange(values.shape[-1]),
        "products_from": products_from,
        "put": put,
        "store_where": lambda target, value, is_wanted: np.copyto(target, value, casting="unsafe", where=is_wanted),
        "largest": lambda integers, bound: int(integers.max()),
        **{function.__name__: function for function in overwriting},
        **{f"{function.__name__}_in_place": functools.partial(function, in_place=True) for function in overwriting},
        "may_be_same": np.may_share_memory,
        "add_in_place": operator.iadd,
        "mul_in_place": operator.imul,
        "min_in_place": lambda v, high: np.minimum(v, high, out=v),
        "max_in_place": lambda v, low: np.maximum(v, low, out=v),
        "rectified": lambda v: np.maximum(v, 0),
        "rectified_in_place": lambda v: np.maximum(v, 0, out=v),
        "tanh_in_place": lambda v: np.tanh(v, out=v),
        "product": lambda x, y: x @ y.swapaxes(-1, -2),
        "row_sum": functools.partial(np.sum, axis=-1, keepdims=True),
        "row_max": functools.partial(np.max, axis=-1, keepdims=True),
        "row_min": functools.partial(np.min, axis=-1, keepdims=True),
    }
