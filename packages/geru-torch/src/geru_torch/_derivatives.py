"""The derivatives of `beta*A + alpha * x yᵀ`, where `x` and `y` are vectors or factors.

They are torch operations, so they can be differentiated again.
"""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from geru.plugin import Recipe
from geru_torch import _private
from geru_torch._call import ALPHA, BETA, Call, X
from geru_torch._primitives import arithmetic_type, product, rounded
from geru_torch._state import is_plain_and_eager, is_tracked


def inputs_to_record(call: Call) -> list[tuple[Any, ...]]:
    """Taken before the call is made, for `record`. `syr2` and `her2` have the history of two updates in turn."""
    recipe, target = Recipe(call.recipe), call.operands[call.written[0]]
    updates = [call.operands[: BETA + 1]]
    if recipe.update_count == 2:
        alpha = call.operands[ALPHA]
        updates.append((target, *call.operands[-2:], _conj(alpha) if recipe.conjugates else alpha, 1.0))
    return [_inputs_of_update(recipe, target, *operands) for operands in updates]


def _inputs_of_update(
    recipe: Recipe, target: Tensor, matrix: Tensor, x: Tensor, y: Tensor, alpha: Any, beta: Any
) -> tuple[Any, ...]:
    dtype = arithmetic_type(matrix)
    y = y.conj() if recipe.conjugates else y
    # What the backward pass reads is copied: it may lie inside the target, or be overwritten before then.
    small = [v.clone() if isinstance(v, Tensor) else rounded(v, dtype) for v in (x, y, alpha, beta)]
    keeps_matrix = isinstance(beta, Tensor) and is_tracked(beta)
    matrix = matrix.clone() if keeps_matrix else matrix
    own_axes = 1 if recipe.roles[X].spans == "rows" else 2
    return target, None if matrix is target else matrix, *small, (keeps_matrix, own_axes)


def record(updates: list[tuple[Any, ...]]) -> None:
    """Give the target the history of the updates. This changes no value."""
    for inputs in updates:
        _private.apply_at_this_level(_Update, *inputs)


def _is(scalar: Any, number: float) -> bool:
    return not isinstance(scalar, Tensor) and scalar == number


def _spread(scalar: Any, axes: int) -> Any:
    """With new last axes, so that it broadcasts over a vector or a matrix."""
    return scalar[(..., *[None] * axes)] if isinstance(scalar, Tensor) else scalar


def _conj(value: Any) -> Any:
    return value.conj() if isinstance(value, Tensor) else value.conjugate()


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Even an operation that has nothing to do takes microseconds, and a backward pass is often limited by the host."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _times(scalar: Any, value: Tensor, axes: int) -> Tensor:
    return value if _is(scalar, 1) else value * _spread(scalar, axes)


def _tamed(value: Tensor, scalar: Any, axes: int) -> Tensor:
    """A zero scalar drops its term's NaN and Inf. The finite values still make a derivative."""
    if not isinstance(scalar, Tensor) and scalar != 0:
        return value
    return torch.where((_spread(scalar, axes) == 0) & ~value.isfinite(), 0, value)


def _product(matrix: Tensor, other: Tensor, own_axes: int) -> Tensor:
    """`matrix` times a vector or a factor. float16 is widened, as its sums could overflow before alpha scales them."""
    if own_axes == 1 and (other.ndim > 1 or other.dtype == torch.float16):
        return _product(matrix, other[..., None], 2)[..., 0]
    dtype = torch.promote_types(matrix.dtype, other.dtype)
    is_half_matrix = dtype == torch.float16 and matrix.is_cuda and matrix.ndim == 2
    if is_half_matrix and not torch.is_grad_enabled() and is_plain_and_eager((matrix, other)):
        return torch.mm(matrix, other, out_dtype=torch.float32)  # this widens with no copy, but it has no derivative
    dtype = torch.float32 if dtype == torch.float16 else dtype
    return _as(matrix, dtype) @ _as(other, dtype)


class _Update(_private.SingleLevelFunction):
    """The history of an update, for the inputs that `_inputs_of_update` gives.

    Those are the target, the matrix if that is another, x, y, alpha, beta, and a pair: whether beta is tracked, and
    how many axes follow the batch axes of x and y.
    """

    @staticmethod
    def forward(target: Tensor, *others: Any) -> Tensor:
        return target

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        target, matrix, x, y, alpha, beta, (keeps_matrix, context.own_axes) = inputs
        context.mark_dirty(target)
        context.set_materialize_grads(False)
        context.in_place, context.arithmetic = matrix is None, arithmetic_type(target)
        context.kinds = [(v.shape, v.dtype) if isinstance(v, Tensor) else None for v in inputs]
        kept = [matrix if keeps_matrix else None, x, y, alpha, beta]
        context.numbers = [None if isinstance(value, Tensor) else value for value in kept]
        tensors = [value if isinstance(value, Tensor) else None for value in kept]
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)

    @staticmethod
    def backward(context: Any, G: Tensor | None) -> tuple[Tensor | None, ...]:
        if G is None:
            return (None,) * 7
        with (
            torch.autocast(G.device.type, enabled=False) if torch.is_autocast_enabled(G.device.type) else nullcontext()
        ):
            return _gradients(context, G)

    @staticmethod
    def jvp(context: Any, of_target: Any, of_matrix: Any, dx: Any, dy: Any, dalpha: Any, dbeta: Any, _: None) -> Tensor:
        matrix, x, y, alpha, beta = _saved(context)
        (shape, dtype), wide = context.kinds[0], context.arithmetic
        dA = of_target if context.in_place else of_matrix

        def term(scalar: Any, left: Tensor, right: Tensor) -> Tensor:
            if context.own_axes == 1:
                return _times(scalar, left.to(wide)[..., :, None], 2) * right.to(wide)[..., None, :]
            return _times(scalar, product(left.to(wide), right.to(wide)), 2)

        terms = [
            None if dA is None else _times(beta, dA.to(wide), 2),
            None if dbeta is None else _times(dbeta, _tamed(matrix, beta, 2).to(wide), 2),
            None if dx is None else term(alpha, dx, y),
            None if dy is None else term(alpha, x, dy),
            None if dalpha is None else term(dalpha, x, y),
        ]
        tangent = functools.reduce(torch.add, (t for t in terms if t is not None), x.new_zeros((), dtype=wide))
        tangent = tangent.expand(shape).to(dtype)
        return tangent.contiguous() if of_target is None else of_target.copy_(tangent)


def _saved(context: Any) -> list[Any]:
    """The old matrix if beta needs it, x, y, alpha and beta."""
    matrix, x, y, alpha, beta = (
        n if t is None else t for t, n in zip(context.saved_tensors, context.numbers, strict=True)
    )
    return [matrix, _tamed(x, alpha, context.own_axes), _tamed(y, alpha, context.own_axes), alpha, beta]


def _gradients(context: Any, G: Tensor) -> tuple[Tensor | None, ...]:
    matrix, x, y, alpha, beta = _saved(context)
    of_target, of_matrix, of_x, of_y, of_alpha, of_beta, _ = context.needs_input_grad
    # The gradient of alpha sums these products again, so for that they are not rounded to 16 bits.
    y, axes = y.to(torch.promote_types(y.dtype, torch.float32)) if of_alpha else y, context.own_axes
    Gy = _product(G, y.conj(), axes) if of_x or of_alpha else G
    gradients: list[Any] = [
        of_target and (_times(_conj(beta), G, 2) if context.in_place else torch.zeros_like(G)),
        of_matrix and _times(_conj(beta), G, 2),
        of_x and _times(_conj(alpha), Gy, axes),
        of_y and _times(_conj(alpha), _product(G.mT, x.conj(), axes), axes),
        of_alpha and (Gy * x.conj()).sum(tuple(range(-axes, 0))),
        of_beta and (G.to(context.arithmetic) * _tamed(matrix, beta, 2).conj()).sum((-2, -1)),
        False,
    ]
    return tuple(None if g is False else _fitted(g, *kind) for g, kind in zip(gradients, context.kinds, strict=True))


def _fitted(gradient: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Summed over the axes along which its input was broadcast, and real if that is."""
    if gradient.dtype is dtype and gradient.shape == shape:
        return gradient
    return (gradient if dtype.is_complex else gradient.real).sum_to_size(shape).to(dtype)
