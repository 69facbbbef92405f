"""The launches of the `torch` backend."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from geru.layout import blocks
from geru.plugin import Compiled, Problem
from geru_torch._formula import arithmetic_type, formula


def by_numbers(a: Tensor, x: Tensor, y: Tensor, alpha: complex, beta: complex, out: Tensor) -> None:
    """With both scalars on the host, branches replace masks, and the usual call is one pass over `a`."""
    dtype = arithmetic_type(a)
    old = a if beta == 1 else a.new_zeros(()).expand_as(a) if beta == 0 else beta * a.to(dtype)
    if alpha == 0:
        out.copy_(old)
    else:
        torch.addcmul(old, (alpha * x.to(dtype))[..., :, None], y.to(dtype)[..., None, :], out=out)


def by_tensors(a: Tensor, x: Tensor, y: Tensor, alpha: Any, beta: Any, out: Tensor) -> None:
    def tensor(scalar: Any) -> Tensor:
        return scalar if isinstance(scalar, Tensor) else a.new_full((), scalar, dtype=arithmetic_type(a))

    unscaled = not isinstance(beta, Tensor) and beta == 1
    out.copy_(formula(a, x, y, tensor(alpha), None if unscaled else tensor(beta)))


def compiled(problem: Problem, limit: int) -> Compiled:
    recorded = "autograd" in problem.features
    update = by_tensors if recorded or "array-scalars" in problem.features else by_numbers
    narrow = np.dtype(problem.arithmetic).type

    def rounded(scalar: Any) -> Any:
        """A number is judged in the arithmetic type, where it may be zero or infinite."""
        with np.errstate(all="ignore"):
            return scalar if isinstance(scalar, Tensor) else narrow(scalar).item()

    def part(operand: Any, index: tuple[slice, ...]) -> Any:
        return operand[index] if index else operand

    def launch(stream: int, a: Tensor, x: Tensor, y: Tensor, alpha: Any, beta: Any, out: Tensor) -> None:
        y, alpha, beta = y.conj() if problem.conjugate else y, rounded(alpha), rounded(beta)
        if recorded or a.numel() <= limit:
            update(a, x, y, alpha, beta, out)
            return
        for at, at_x, at_y, at_alpha, at_beta in blocks(problem, limit):
            update(a[at], x[at_x], y[at_y], part(alpha, at_alpha), part(beta, at_beta), out[at])

    shown = (update, formula) if update is by_tensors else (update,)
    return Compiled(launch, lambda: "\n\n".join(map(inspect.getsource, shown)))
