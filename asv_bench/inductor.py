"""The forms of torch.compile. Inductor's tuning at times picks the slower of its kernels, so each is also timed alone.

For a flat loop with no sum it has two: one with blocks of 1,024 elements on 4 warps, and one with 512 on 8 warps.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.triton import FixedTritonConfig
from torch._inductor.virtualized import V

Formula = Callable[..., Any]


def tuned(formula: Formula) -> Formula:
    return torch.compile(formula, dynamic=False)


def with_large_blocks(formula: Formula) -> Formula:
    """Without tuning, Inductor takes its first candidate."""
    options: Any = {"triton.autotune_pointwise": False}
    return torch.compile(formula, dynamic=False, options=options)


class _SmallBlocks(InductorChoices):
    def triton_kernel_kwargs(self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: Any) -> Any:
        if features.is_reduction() or "y" in groups[0]:
            return kernel_kwargs
        return kernel_kwargs | {"fixed_config": FixedTritonConfig({"XBLOCK": 512, "num_warps": 8})}


def with_small_blocks(formula: Formula) -> Formula:
    """The cache of graphs is off, since its key leaves out these choices."""
    options: Any = {"fx_graph_cache": False}
    compiled = torch.compile(formula, dynamic=False, options=options)

    def call(*arrays: Any, **named_arrays: Any) -> Any:
        with V.set_choices_handler(_SmallBlocks()):
            return compiled(*arrays, **named_arrays)

    return call
