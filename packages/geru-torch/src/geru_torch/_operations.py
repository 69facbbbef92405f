"""The launches of the `torch` backend."""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from geru.plugin import Compiled, Problem, perform
from geru.toolkit import blocks, check_memory, sweeper
from geru_torch import _primitives
from geru_torch._adapter import torch_device
from geru_torch._primitives import arithmetic_type, rounded, store, table


def by_numbers(a: Tensor, x: Tensor, y: Tensor, alpha: complex, beta: complex, out: Tensor) -> None:
    """With both scalars on the host, branches replace masks, and the usual call is one pass over `a`."""
    dtype = arithmetic_type(a)
    alpha, beta = rounded(alpha, dtype), rounded(beta, dtype)
    old = a if beta == 1 else a.new_zeros(()).expand_as(a) if beta == 0 else beta * a.to(dtype)
    if alpha == 0:
        store(out, old)
    else:
        torch.addcmul(old, alpha * x.to(dtype), y.to(dtype), out=out)


def check_autograd_allows_writing(target: Tensor) -> None:
    """Raise now what torch would raise only at the write, when another output may already have changed.

    An in-place operation makes autograd's checks first. This one then stops at its impossible axis.
    """
    with contextlib.suppress(IndexError):
        target.index_fill_(target.ndim, target.new_zeros(1, dtype=torch.int64), torch.zeros((), requires_grad=True))


def compiled(problem: Problem, limit: int) -> Compiled:
    recipe, recorded = problem.recipe, "autograd" in problem.features

    outputs = [k for k, role in enumerate(problem.roles) if role.written]
    has_equal_strides = problem.a.strides == problem.out.strides

    def plain(stream: int, matrix: Tensor, *others: Any) -> None:
        if has_equal_strides and matrix is not others[-1]:
            # `out` may be the matrix itself. torch sees that only if even their axes of length 1 have equal strides.
            matrix = matrix.as_strided(matrix.shape, others[-1].stride())
        if matrix.numel() > limit:
            check_memory(problem, (matrix, *others), limit)
        for a, x, y, alpha, beta, out in blocks(recipe, (matrix, *others), others[-1].stride(), limit):
            by_numbers(a, x, y.conj() if problem.conjugate else y, alpha, beta, out)

    def general(stream: int, *operands: Any) -> None:
        for k in outputs if recorded else ():
            check_autograd_allows_writing(operands[k])
        sweep(*operands)

    is_plain = recipe in ("geru", "gerc") and problem.features.isdisjoint({"autograd", "array-scalars"})
    if not is_plain:
        primitives = table(getattr(torch, problem.arithmetic), torch_device(problem.device), recorded)
        sweep = sweeper(problem, None if recorded else limit, primitives)
    source = functools.partial(inspect.getsource, by_numbers if is_plain else _primitives)
    return Compiled(functools.partial(perform, plain if is_plain else general), source)  # they read their own sizes
