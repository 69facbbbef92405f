"""The launches of the `torch` backend."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from geru.plugin import Compiled, Launch, Problem
from geru.toolkit import blocks, check_memory, sweeper
from geru_torch import _primitives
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
    recipe, strides, recorded = problem.recipe, problem.out.strides, "autograd" in problem.features

    outputs = [k for k, role in enumerate(problem.roles) if role.written]

    def plain(stream: int, matrix: Tensor, *others: Any) -> None:
        if matrix is not others[-1] and problem.a.strides == strides:
            # `out` may be the matrix itself. torch sees that only if even their axes of length 1 have equal strides.
            matrix = matrix.as_strided(matrix.shape, others[-1].stride())
        if matrix.numel() > limit:
            check_memory(problem, (matrix, *others), limit)
        for a, x, y, alpha, beta, out in blocks(recipe, (matrix, *others), strides, limit):
            by_numbers(a, x, y.conj() if problem.conjugate else y, alpha, beta, out)

    @functools.cache
    def sweep_on(device: torch.device) -> Callable[..., None]:
        primitives = table(getattr(torch, problem.arithmetic), device, recorded)
        return sweeper(problem, None if recorded else limit, primitives)

    def general(stream: int, *operands: Any) -> None:
        for k in outputs if recorded else ():
            check_autograd_allows_writing(operands[k])
        sweep_on(operands[0].device)(*operands)

    is_plain = recipe in ("geru", "gerc") and problem.features.isdisjoint({"autograd", "array-scalars"})
    launch: Launch = plain if is_plain else general
    source = functools.partial(inspect.getsource, by_numbers if is_plain else _primitives)
    return Compiled(launch, source, resize=lambda *sizes: (launch, 0))  # it reads the sizes off its tensors
