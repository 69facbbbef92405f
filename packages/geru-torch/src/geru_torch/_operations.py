"""The launches of the `torch` backend."""

import inspect
from typing import Any

import torch
from torch import Tensor

from geru.plugin import Compiled, Problem
from geru.toolkit import blocks, sweep
from geru_torch import _primitives
from geru_torch._primitives import arithmetic_type, rounded, table


def by_numbers(a: Tensor, x: Tensor, y: Tensor, alpha: complex, beta: complex, out: Tensor) -> None:
    """With both scalars on the host, branches replace masks, and the usual call is one pass over `a`."""
    dtype = arithmetic_type(a)
    alpha, beta = rounded(alpha, dtype), rounded(beta, dtype)
    old = a if beta == 1 else a.new_zeros(()).expand_as(a) if beta == 0 else beta * a.to(dtype)
    if alpha == 0:
        out.copy_(old)
    else:
        torch.addcmul(old, alpha * x.to(dtype), y.to(dtype), out=out)


def compiled(problem: Problem, limit: int) -> Compiled:
    recipe, strides, recorded = problem.recipe, problem.out.strides, "autograd" in problem.features

    def plain(stream: int, *operands: Any) -> None:
        for a, x, y, alpha, beta, out in blocks(recipe, operands, strides, limit):
            by_numbers(a, x, y.conj() if problem.conjugate else y, alpha, beta, out)

    def general(stream: int, *operands: Any) -> None:
        sweep(recipe, operands, strides, None if recorded else limit, table(operands[0], recorded))

    if problem.features.isdisjoint({"autograd", "array-scalars", "epilogue", "step"}):
        return Compiled(plain, lambda: inspect.getsource(by_numbers))
    return Compiled(general, lambda: inspect.getsource(_primitives))
