"""The primitives, in differentiable torch operations that never wait for the device."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def arithmetic_type(a: Tensor) -> torch.dtype:
    return torch.float32 if a.dtype in (torch.float16, torch.bfloat16) else a.dtype


def rounded(number: complex, dtype: torch.dtype) -> complex:
    """A number as the arithmetic sees it: it may be zero or infinite there, where torch would raise."""
    with np.errstate(all="ignore"):
        return np.dtype(str(dtype).removeprefix("torch.")).type(number).item()


def _tamed(factor: Tensor, scalar: Tensor) -> Tensor:
    """The factor, with NaN and Inf zeroed where its scalar is zero, so that the product is zero there.

    Masking the whole term instead would also zero the scalar's gradient.
    """
    return torch.where((scalar == 0) & ~factor.isfinite(), 0, factor)


def scaled(beta: Tensor, a: Tensor) -> Tensor:
    product = beta * _tamed(a, beta)
    # A complex 1 times Inf would make a NaN.
    return torch.where((beta == 1) & ~a.isfinite(), a, product) if a.is_complex() else product


def add_outer(old: Tensor, alpha: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.addcmul(old, alpha * _tamed(x, alpha), _tamed(y, alpha))


def rint(v: Tensor) -> Tensor:
    """This rounds for storage, which gradients pass through, as they do through any cast."""
    return torch.where(v.isfinite(), v + (v.round() - v).detach(), v) if v.requires_grad else v.round()


def binade(v: Tensor) -> Tensor:
    """Only float64 arithmetic asks for it."""
    return (v.detach().view(torch.int64) & 0x7FF << 52).view(torch.float64)


def gather(pool: Tensor, slots: Tensor, valid: Tensor) -> Tensor:
    if len(pool) == 0:
        return pool.new_zeros((len(slots), *pool.shape[1:]))
    return torch.where(valid, pool[slots.clamp(0, len(pool) - 1)], 0)


def scatter(pool: Tensor, slots: Tensor, valid: Tensor, value: Tensor) -> None:
    """Dropping the padding would need its count on the host, so each padding entry repeats a harmless write.

    That is the write of the first valid entry, or if there is none, slot 0 taking its own values.
    """
    if len(pool) == 0:
        return
    if value.requires_grad:  # repeated writes would confuse autograd, so padding gets a slot of its own
        roomy = torch.cat([pool, pool[:1]])
        roomy[torch.where(valid.reshape(-1), slots, len(pool))] = value.to(pool.dtype)
        pool.copy_(roomy[:-1])
        return
    first, some = valid.reshape(-1).int().argmax(0, keepdim=True), valid.any()
    spare_slot, spare_value = torch.where(some, slots[first], 0), torch.where(some, value[first], pool[:1])
    pool[torch.where(valid.reshape(-1), slots, spare_slot)] = torch.where(valid, value, spare_value).to(pool.dtype)


def table(a: Tensor, recorded: bool) -> dict[str, Callable[..., Any]]:
    """For a call on the matrix `a`. If autograd records it, it saves copies, as the arguments get overwritten."""
    dtype, device = arithmetic_type(a), a.device

    def load(value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(device, dtype, copy=recorded)
        return torch.full((), rounded(value, dtype), dtype=dtype, device=device)

    return {
        "const": load,
        "load": load,
        "store": Tensor.copy_,
        "add": torch.add,
        "sub": torch.sub,
        "mul": torch.mul,
        "div": torch.div,
        "quotient": torch.div,
        "fma": lambda p, q, r: torch.addcmul(r, p, q),
        "rcp": torch.reciprocal,
        "neg": torch.neg,
        "abs": torch.abs,
        "conj": torch.conj,
        "min": torch.clamp_max,
        "max": torch.clamp_min,
        "le": torch.le,
        "eq": torch.eq,
        "and": torch.logical_and,
        "where": torch.where,
        "exp2": torch.exp2,
        "erf": torch.erf,
        "gate": lambda w: torch.sigmoid(w * -math.log(2)),
        "tanh": torch.tanh,
        **{function.__name__: function for function in (scaled, add_outer, rint, binade, gather, scatter)},
        "row_sum": functools.partial(torch.sum, dim=-1, keepdim=True),
        "row_max": functools.partial(torch.amax, dim=-1, keepdim=True),
        "row_min": functools.partial(torch.amin, dim=-1, keepdim=True),
    }
