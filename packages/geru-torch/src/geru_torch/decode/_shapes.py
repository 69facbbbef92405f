"""Checking shapes under the caller's names for the arguments, before views would hide them."""

from typing import Any

from torch import Tensor


def check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}")


def check_axes(name: str, tensor: Any, *counts: int, meaning: str) -> None:
    check_tensor(name, tensor)
    if tensor.ndim not in counts:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {meaning}")


def check_shape(name: str, tensor: Any, meaning: str, *shapes: tuple[int, ...]) -> None:
    """None passes, for an argument that was left out."""
    if tensor is not None:
        check_tensor(name, tensor)
        if not any(tuple(tensor.shape) == shape for shape in shapes):
            sizes = " or ".join(map(str, shapes))
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {meaning}, which is {sizes}")


def count_sequences(cu_seqlens: Any) -> int:
    check_axes("cu_seqlens", cu_seqlens, 1, meaning="a vector of bounds")
    if cu_seqlens.shape[0] == 0:
        raise ValueError("cu_seqlens is empty; it must have one more bound than there are sequences")
    return cu_seqlens.shape[0] - 1
