"""Leaving a model its own step where geru has no kernel. That step may be a kernel, as fla's is."""

import functools
from collections.abc import Callable, Collection
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor

import geru
from geru_torch._adapter import device_of
from geru_torch._backend import TorchBackend


def devices_with_kernels() -> frozenset[str]:
    """The kinds of device on which some backend goes before `torch`, and can make a model's step on tensors."""
    points = entry_points(group="geru.backends")
    backends = [points[name].load()() for name, info in geru.backends().items() if info.available]
    return frozenset(
        kind
        for backend in backends
        if backend.priority > TorchBackend.priority and "lazy-operands" in backend.features
        if backend.libraries is None or "torch" in backend.libraries
        for kind in backend.devices or ()
    )


def with_fallback(ours: Callable[..., Any], theirs: Callable[..., Any], devices: Collection[str]) -> Callable[..., Any]:
    """No kernel runs a step that autograd records."""

    @functools.wraps(ours)
    def hook(*args: Any, **kwargs: Any) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        has_kernel = device_of(tensors[0]).kind in devices and not is_recorded
        return (ours if has_kernel else theirs)(*args, **kwargs)

    return hook
