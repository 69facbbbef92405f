"""The update in differentiable torch operations."""

import torch
from torch import Tensor


def arithmetic_type(a: Tensor) -> torch.dtype:
    return torch.float32 if a.dtype in (torch.float16, torch.bfloat16) else a.dtype


def _tamed(factor: Tensor, scalar: Tensor) -> Tensor:
    """The factor, with NaN and Inf zeroed where its scalar is zero, so that the product is zero there.

    Masking the whole term instead would also zero the scalar's gradient.
    """
    return torch.where((scalar == 0) & ~factor.isfinite(), 0, factor)


def formula(a: Tensor, x: Tensor, y: Tensor, alpha: Tensor, beta: Tensor | None) -> Tensor:
    """`beta*a + alpha * x yᵀ` in the arithmetic type, as a new tensor. A `beta` of None stands for 1.

    Autograd saves only tensors made here, so the result may overwrite any of the arguments.
    """
    dtype = arithmetic_type(a)
    old = a.to(dtype)
    if beta is not None:
        beta = beta.to(a.device, dtype, copy=True)[..., None, None]
        scaled = beta * _tamed(old, beta)
        # A complex 1 times Inf would make a NaN.
        old = torch.where((beta == 1) & ~old.isfinite(), old, scaled) if a.is_complex() else scaled
    alpha = alpha.to(a.device, dtype, copy=True)[..., None, None]
    return old + alpha * _tamed(x.to(dtype)[..., :, None], alpha) * _tamed(y.to(dtype)[..., None, :], alpha)
