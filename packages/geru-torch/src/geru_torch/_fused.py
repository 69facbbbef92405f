"""Primitives in torch's fused and in-place operations, for plain tensors.

Numbers stay on the host, so a branch drops a zero's term. So it does for the arrays of a CPU, which cost no wait to
read. Elsewhere masks do.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from geru_torch import _primitives
from geru_torch._primitives import is_matmul_exact, may_narrow, product, rounded


def _has_no_zero(scalars: Tensor) -> bool:
    """False if the host cannot tell."""
    return scalars.is_cpu and bool(scalars.all())


def scaled(beta: Any, a: Tensor, in_place: bool = False) -> Tensor:
    multiply = a.mul_ if in_place else a.mul
    if not isinstance(beta, Tensor):
        return a if beta == 1 else multiply(beta) if beta else a.zero_() if in_place else torch.zeros_like(a)
    if a.is_complex():
        return _primitives.scaled(beta, a)
    return multiply(beta) if _has_no_zero(beta) else multiply(beta).masked_fill_(beta == 0, 0)


def add_outer(old: Tensor, alpha: Any, x: Tensor, y: Tensor, in_place: bool = False) -> Tensor:
    add = old.addcmul_ if in_place else old.addcmul
    if not isinstance(alpha, Tensor):
        return add(x, y, value=alpha) if alpha else old if in_place else old.clone()
    if _has_no_zero(alpha):
        return add(alpha * x, y)
    is_dropped = alpha == 0  # adding -0 changes nothing, not even -0
    return add((alpha * x).masked_fill_(is_dropped, -0.0), y.masked_fill(is_dropped, 0))


def add_product(old: Tensor, alpha: Any, x: Tensor, y: Tensor, in_place: bool = False) -> Tensor:
    suits_matmul = old.ndim <= 3 and 1 not in old.shape[-2:] and not (old.is_conj() or old.is_neg() or may_narrow(old))
    if isinstance(alpha, Tensor) or not alpha or not suits_matmul:
        # It is laid out like the matrix. Otherwise adding the two would stride through the memory of one.
        term = product(y, x).mT if old.stride(-2) < old.stride(-1) else product(x, y)
        return add_outer(old, alpha, old.new_ones(()), term, in_place)
    new = old if in_place else old.clone()
    return matmul_into(new, x, y, alpha, 1, new)


def matmul_into(a: Tensor, x: Tensor, y: Tensor, alpha: complex, beta: complex, out: Tensor) -> Tensor:
    """`out = beta*a + alpha * x @ y.mT`, with at most one batch axis. Autocast leaves these calls alone.

    `a` must have several rows and columns. On CUDA, `addmm` takes a single row for a bias, and can mistake its layout.
    """
    if a.ndim == 2:
        return torch.addmm(a, x, y.mT, alpha=alpha, beta=beta, out=out)
    return torch.baddbmm(a, x.expand(len(a), -1, -1), y.mT.expand(len(a), -1, -1), alpha=alpha, beta=beta, out=out)


def row_dot(p: Tensor, q: Tensor) -> Tensor:
    """A matrix times a vector is a matmul, which makes no temporary of the matrix's size."""
    if p is q or p.ndim < 2 or q.shape[-2:] != (1, p.shape[-1]) or not is_matmul_exact(p):
        return (p * q).sum(-1, keepdim=True)
    # torch's batched matmul is slow unless the matrices go in as memory holds them.
    return p @ q.mT if p.stride(-1) == 1 else (q @ p.mT).mT


def gelu(v: Tensor) -> Tensor:
    """On a CPU, torch's gives NaN at +Inf."""
    result = functional.gelu(v)
    return torch.where(v.isposinf(), v, result) if v.is_cpu and result.sum().isnan() else result


def gather(pool: Tensor, slots: Tensor, valid: Tensor) -> Tensor:
    return pool.index_select(0, slots) if _has_no_zero(valid) else _primitives.gather(pool, slots, valid)


def scatter(pool: Tensor, slots: Tensor, valid: Tensor, value: Tensor) -> None:
    if _has_no_zero(valid):
        pool[slots] = value.to(pool.dtype)
    else:
        _primitives.scatter(pool, slots, valid, value)


def _add_outer_recorded(old: Tensor, alpha: Any, x: Tensor, y: Tensor) -> Tensor:
    """The gradients of `addr` take no temporaries of the matrix's size, as those of `addcmul` do."""
    are_vectors = old.ndim == 2 and (x.shape, y.shape) == ((old.shape[0], 1), (1, old.shape[1]))
    if are_vectors and not old.is_complex() and is_matmul_exact(old):
        return torch.addr(old, (alpha * x)[:, 0], y[0])
    return add_outer(old, alpha, x, y)


def _recorded(fused: Callable[..., Tensor], plain: Callable[..., Tensor], place: int) -> Callable[..., Tensor]:
    """A dropped term still has gradients, so `fused` serves only if the scalar at that place cannot be zero."""

    def either(*arguments: Any) -> Tensor:
        scalar = arguments[place]
        if _has_no_zero(scalar) if isinstance(scalar, Tensor) else scalar:
            return fused(*arguments)
        like = arguments[1 - place]
        return plain(*(own if isinstance(own, Tensor) else like.new_full((), own) for own in arguments))

    return either


def table(dtype: torch.dtype, device: torch.device, recorded: bool) -> dict[str, Callable[..., Any]]:
    common: dict[str, Any] = _primitives.table(dtype, device, recorded) | {
        "number": lambda number: rounded(number, dtype),
        "row_dot": row_dot,
        "rectified": torch.relu,
        "sigmoid": torch.sigmoid,
        "times_sigmoid": functional.silu,
        "times_normal_cdf": gelu,
        "times_tanh_cdf": functools.partial(functional.gelu, approximate="tanh"),
    }
    if recorded:
        return common | {
            "scaled": _recorded(scaled, _primitives.scaled, 0),
            "add_outer": _recorded(_add_outer_recorded, _primitives.add_outer, 1),
        }
    if device.type == "cuda":  # where all elements run the same code
        common["uniform_mul"] = torch.mul
    overwriting = scaled, add_outer, add_product
    return common | {
        **{function.__name__: function for function in (*overwriting, gather, scatter)},
        **{f"{function.__name__}_in_place": functools.partial(function, in_place=True) for function in overwriting},
        "may_be_same": lambda p, q: p.data_ptr() == q.data_ptr(),
        "add_in_place": Tensor.add_,
        "mul_in_place": Tensor.mul_,
        "min_in_place": Tensor.clamp_max_,
        "max_in_place": Tensor.clamp_min_,
        "tanh_in_place": Tensor.tanh_,
        "rectified_in_place": torch.relu_,
        "times_sigmoid_in_place": functools.partial(functional.silu, inplace=True),
    }
