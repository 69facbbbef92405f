"""Merging a LoRA into bfloat16 weights. One pass reads them, and writes the merged weights in float8."""

import torch
from torch import Tensor

import geru


def merged_in_float8(weights: Tensor, up: Tensor, down: Tensor, strength: float, scales: Tensor) -> Tensor:
    """`(weights + strength * up @ down) / scales`, rounded once. The weights stay as they are, for the next LoRA.

    `up` is `(outputs, rank)`, `down` is `(rank, inputs)`, and `scales` is `(outputs, 1)`.
    """
    copy = torch.empty_like(weights, dtype=torch.float8_e4m3fn)
    return geru.rank_k(weights, up, down.mT, strength, out=copy, epilogue=geru.Epilogue().quantize(scales))


def merge_(weights: Tensor, up: Tensor, down: Tensor, strength: float) -> Tensor:
    """The same in place, in the type of the weights."""
    return geru.rank_k(weights, up, down.mT, strength)


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        weights, up, down = (0.02 * torch.randn(shape).bfloat16() for shape in [(1024, 4096), (1024, 16), (16, 4096)])
    # Each row leaves room for its largest weight to double. Anything beyond that saturates.
    scales = 2 * weights.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max
    copy = merged_in_float8(weights, up, down, 2.0, scales)
    merged = merge_(weights, up, down, 2.0).float()
    print(f"the float8 copy is within {(copy.float() * scales - merged).norm() / merged.norm():.1%} of the weights")
