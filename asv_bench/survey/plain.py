"""The obvious code for those features that take more than a line. It works in place, unless autograd records it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def _times(S: Any, vector: Any) -> Any:
    return (S @ vector[..., None])[..., 0]


def _decayed(S: Any, decay: Any) -> Any:
    if isinstance(S, Tensor) and S.requires_grad:
        return S * decay
    S *= decay
    return S


def plus_outer(S: Any, x: Any, y: Any) -> Any:
    if isinstance(S, Tensor):
        return (S.addcmul if S.requires_grad else S.addcmul_)(x[..., :, None], y[..., None, :])
    S += x[..., :, None] * y[..., None, :]
    return S


def plus_product(A: Any, X: Any, Y: Any) -> Any:
    A += X @ Y.T
    return A


def scaled_plus_outer(A: Any, beta: float, x: Any, y: Any) -> Any:
    return plus_outer(_decayed(A, beta), x, y)


def bias_and_relu(A: Any, bias: Any) -> Any:
    A += bias
    return np.maximum(A, 0, out=A)


def residual_and_silu(A: Any, residual: Any) -> Any:
    A += residual
    A /= 1 + np.exp(-A)
    return A


def linear_attention(S: Any, v: Any, k: Any, decay: Any, q: Any) -> tuple[Any, Any]:
    S = plus_outer(_decayed(S, decay), v, k)
    return S, _times(S, q)


def delta_rule(S: Any, v: Any, k: Any, beta: Any, decay: Any, q: Any) -> tuple[Any, Any]:
    S = _decayed(S, decay)
    S = plus_outer(S, beta[..., None] * (v - _times(S, k)), k)
    return S, _times(S, q)


def in_slots(pool: Any, index: Any, *operands: Any) -> Any:
    pool[index], output = delta_rule(pool[index], *operands)
    return output


def scan(S: Any, *operands: Any) -> Any:
    outputs = []
    for token in range(len(operands[0])):
        S, output = delta_rule(S, *(operand[token] for operand in operands))
        outputs.append(output)
    return torch.stack(outputs) if isinstance(S, Tensor) else np.stack(outputs)


def gated_delta_rule(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """With fla's arguments for one token. `g` has a value for each head or, as in KDA, for each element of the key."""
    q, k = (functional.normalize(vector[:, 0], dim=-1) for vector in (q, k))
    S = _decayed(S, g[:, 0].exp().reshape(*S.shape[:2], -1, 1))
    S = plus_outer(S, k, beta[:, 0, :, None] * (v[:, 0] - (k[..., None, :] @ S)[..., 0, :]))
    return ((q * q.shape[-1] ** -0.5)[..., None, :] @ S).transpose(1, 2)


def mamba(S: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    dt = functional.softplus(dt)
    S = plus_outer(_decayed(S, (dt[..., None] * A).exp()), dt * x, B)
    return (_times(S, C) + D * x) * functional.silu(z)
