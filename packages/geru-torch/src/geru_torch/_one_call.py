"""The updates that are one call of torch's, which needs no temporary and so no blocks."""

import functools

import torch
from torch import Tensor

from geru.plugin import Launch, Operand, Problem, maximum
from geru.toolkit import split_alpha
from geru_torch._fused import matmul_into
from geru_torch._primitives import may_narrow, rounded


def one_call(problem: Problem, otherwise: Launch) -> Launch | None:
    """The launch, if the problem has one. It leaves to `otherwise` the numbers and the settings that it cannot take."""
    if not problem.features <= {"batches", "out", "rank-k", "symmetric"}:
        return None
    if problem.recipe == "syr":
        return _symmetric(problem, otherwise) if _rounds_alike(problem.a.dtype, problem.device.kind) else None
    if problem.recipe == "her" and problem.a.dtype == "complex64" and problem.device.kind == "cuda":
        # Products of float32 numbers are exact in float64, fused or not. A GPU widens the matrix with no temporary.
        return _symmetric(problem, otherwise, torch.complex128)
    if problem.recipe in ("geru", "gerc"):
        return _rank_1(problem, otherwise)
    return _rank_k(problem, otherwise) if is_one_matmul(problem) else None


def is_one_matmul(problem: Problem) -> bool:
    """Never in a 16-bit type, where cuBLAS may round the product before it adds the matrix."""
    return (
        problem.recipe in ("rank_k", "rank_kc")
        and problem.features <= {"batches", "out", "rank-k"}
        and problem.a.dtype == problem.arithmetic
        and len(problem.a.shape) <= 3
        and all(size > 1 for size in problem.a.shape[-2:])
        and problem.x.shape[-1] > 0
        and all(map(_suits_blas, (problem.out, problem.x, problem.y)))
    )


def _suits_blas(operand: Operand) -> bool:
    """torch would copy any other matrix whole. BLAS counts in 32 bits."""
    (rows, columns), (down, across) = operand.shape[-2:], operand.strides[-2:]
    is_dense = (across == 1 and down >= columns) or (down == 1 and (columns == 1 or across >= rows))
    return is_dense and maximum(maximum(rows, columns), maximum(down, across)) < 1 << 31


def _rank_1(problem: Problem, otherwise: Launch) -> Launch:
    """`addcmul` works in float32 on 16-bit types. `addr` does not, and is slower, but it takes a `beta`."""
    dtype, conjugates = getattr(torch, problem.arithmetic), problem.conjugate
    has_batch = len(problem.a.shape) > 2
    takes_beta = not has_batch and problem.a.dtype in ("float32", "float64")

    def launch(stream: int, a: Tensor, x: Tensor, y: Tensor, alpha: complex, beta: complex, out: Tensor) -> None:
        alpha = rounded(alpha, dtype)
        old = a if a is out or a.data_ptr() != out.data_ptr() else out  # torch may not see that they are the same
        if alpha and beta == 1:
            y = y.conj() if conjugates else y
            torch.addcmul(old, x.unsqueeze(-1), y.unsqueeze(-2) if has_batch else y, value=alpha, out=out)
        elif alpha and takes_beta:
            torch.addr(old, x, y, alpha=alpha, beta=rounded(beta, dtype), out=out)
        else:
            otherwise(stream, old, x, y, alpha, beta, out)

    return launch


@functools.cache
def _rounds_alike(dtype: str, kind: str) -> bool:
    """Whether `addcmul` keeps a matrix of that type exactly symmetric.

    On a CPU, some compilers fuse its product with its sum in the scalar loop but not in the vector loop. These rows
    are long enough to go through both. On a GPU all elements run the same code.
    """
    if dtype not in ("float32", "float64") or kind != "cpu":
        return dtype in ("float32", "float64") and kind == "cuda"
    x = torch.arange(95, dtype=getattr(torch, dtype), device="cpu").sqrt()
    results = [torch.addcmul(x[:, None] + x, x[:, None], x, value=rest) for rest in (1, -2)]
    return all(result.equal(result.T) for result in results)


def _symmetric(problem: Problem, otherwise: Launch, wide: torch.dtype | None = None) -> Launch:
    dtype, update = getattr(torch, problem.arithmetic), _rank_1(problem, otherwise)

    def launch(stream: int, a: Tensor, x: Tensor, y: Tensor, alpha: complex, beta: complex, out: Tensor) -> None:
        if (alpha := rounded(alpha, dtype)) and beta == 1:
            root, rest = split_alpha(alpha)
            x = x if root == 1 else x * root
            x = x.to(wide) if wide else x
            update(stream, a, x, x, rest, beta, out)
        else:
            otherwise(stream, a, x, y, alpha, beta, out)

    return launch


def _rank_k(problem: Problem, otherwise: Launch) -> Launch:
    dtype, conjugates = getattr(torch, problem.arithmetic), problem.conjugate

    def launch(stream: int, a: Tensor, x: Tensor, y: Tensor, alpha: complex, beta: complex, out: Tensor) -> None:
        alpha = rounded(alpha, dtype)
        old = a if a is out or a.data_ptr() != out.data_ptr() else out
        if alpha and not may_narrow(a):
            matmul_into(old, x, y.conj() if conjugates else y, alpha, rounded(beta, dtype), out)
        else:
            otherwise(stream, old, x, y, alpha, beta, out)

    return launch
