"""geru inside torch.compile: custom ops that make the eager call when the graph runs.

Eager calls never pass through these ops, which cost more than a whole warm call.
"""

from typing import Any

import torch
from torch import Tensor

import geru
from geru_torch._formula import arithmetic_type, formula


@torch.library.custom_op("geru::update_", mutates_args=["target"])
def update_(
    target: Tensor,
    source: Tensor | None,
    x: Tensor,
    y: Tensor,
    alpha: Tensor,
    beta: Tensor | None,
    op: str,
    backend: str | None,
) -> None:
    """Write the update of `source` into `target`, or update `target` itself."""
    a, out = (target, None) if source is None else (source, target)
    getattr(geru, op)(a, x, y, alpha, beta=1.0 if beta is None else beta, out=out, backend=backend)


@torch.library.custom_op("geru::updated", mutates_args=[])
def updated(
    a: Tensor, like: Tensor, x: Tensor, y: Tensor, alpha: Tensor, beta: Tensor | None, op: str, backend: str | None
) -> Tensor:
    """The update as a new tensor. Inductor cannot compile a mutating op on complex tensors."""
    out = torch.empty_like(like)
    return getattr(geru, op)(a, x, y, alpha, beta=1.0 if beta is None else beta, out=out, backend=backend)


@torch.library.custom_op("geru::checked_one", mutates_args=[])
def checked_one(
    a: Tensor, like: Tensor, x: Tensor, y: Tensor, alpha: Tensor, beta: Tensor | None, op: str, backend: str | None
) -> Tensor:
    """The number 1, once the call has passed the checks of one that autograd records.

    Such a call compiles to the plain formula. Using this result in it keeps the checks in the graph.
    """
    with torch.enable_grad():
        tracked, scalar = a.detach().requires_grad_(), 1.0 if beta is None else beta
        out = torch.empty_like(like)
        geru.plan(tracked, x, y, alpha, beta=scalar, out=out, backend=backend, op=getattr(geru, op))
    return a.new_ones((), dtype=torch.float32)


update_.register_fake(lambda *arguments: None)
updated.register_fake(lambda a, like, *rest: torch.empty_like(like))
checked_one.register_fake(lambda a, *rest: a.new_ones((), dtype=torch.float32))


def _tensor(scalar: Any, a: Tensor) -> Tensor:
    """A number passed to an op would be compiled in; multiplied into a tensor, it stays an input."""
    if isinstance(scalar, int | float | complex):
        wide = a.dtype in (torch.float64, torch.complex128)
        return a.new_ones((), dtype=torch.float64 if wide else torch.float32) * scalar
    return torch.as_tensor(scalar)


def trace(op: str, a: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any, backend: str | None) -> None:
    target = a if out is None else out
    alpha = _tensor(alpha, a)
    beta = None if isinstance(beta, int | float) and beta == 1 else _tensor(beta, a)
    tensors = (a, target, x, y, alpha, beta)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        one = checked_one(*[None if t is None else t.detach() for t in tensors], op, backend)
        alpha = alpha.to(a.device, arithmetic_type(a)) * one
        target.copy_(formula(a, x, y.conj() if op == "gerc" else y, alpha, beta))
    elif a.is_complex():
        target.copy_(updated(*tensors, op, backend))
    else:
        update_(target, None if out is None else a, x, y, alpha, beta, op, backend)
