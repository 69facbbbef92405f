"""GPTQ on a linear layer of a real model, with deferred updates in place of its lazy batches.

GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, 2022) rounds the weights one column at a time, and makes up for each
column's error with a rank-1 update of the columns that remain. To spare memory traffic, it is usually written as two
loops, which gather the updates of a block of columns. Here it is one loop, and `geru.Deferred` does the gathering.

The model is all-MiniLM-L6-v2 by Sentence Transformers, under the Apache 2.0 licence. The first run downloads its 90 MB
from the Hugging Face Hub, which needs `transformers`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import geru

MODEL, LAYER = "sentence-transformers/all-MiniLM-L6-v2", "encoder.layer.2.intermediate.dense"
BITS, DAMPING = 4, 0.01


def rounding_for(weights: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that rounds a column. Each output has its own grid, from its least weight to its greatest."""
    low, high = weights.aminmax(dim=1)
    spacing = (high - low) / (2**BITS - 1)
    return lambda column: low + spacing * ((column - low) / spacing).round().clamp(0, 2**BITS - 1)


def round_to_nearest(weights: Tensor) -> Tensor:
    return rounding_for(weights)(weights.T).T


def gptq(weights: Tensor, inputs: Tensor, holder: Callable[[Tensor], Any] = geru.Deferred) -> Tensor:
    """Round `weights` `(out, in)` for `inputs` `(tokens, in)`. With `holder=nullcontext`, each update is immediate."""
    hessian = inputs.T @ inputs
    hessian.diagonal().add_(DAMPING * hessian.diagonal().mean())
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    rounded, result = rounding_for(weights), torch.empty_like(weights)
    with holder(weights.clone()) as W:
        for j, row in enumerate(factor):
            column = W[:, j]
            result[:, j] = rounded(column)
            geru.geru(W, result[:, j] - column, row, 1 / row[j])  # the row is zero at the columns that are done
    return result


def output_error(rounded: Tensor, weights: Tensor, inputs: Tensor) -> float:
    return float((inputs @ (rounded - weights).T).norm() / (inputs @ weights.T).norm())


@torch.no_grad()
def real_layer(device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Its weights, its inputs for the calibration text, and its inputs for a last paragraph that is held out."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).to(device)
    layer, inputs = model.get_submodule(LAYER), []
    layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0].double()))
    for paragraph in Path(__file__).with_name("gptq.txt").read_text().split("\n\n"):
        model(**tokenizer(paragraph, return_tensors="pt").to(device))
    return layer.weight.double(), torch.cat(inputs[:-1]), inputs[-1]


if __name__ == "__main__":
    original, calibration, held_out = real_layer("cuda" if torch.cuda.is_available() else "cpu")
    deferred, immediate = gptq(original, calibration), gptq(original, calibration, nullcontext)
    print(f"{LAYER}, {tuple(original.shape)}, in {BITS} bits, with {len(calibration)} tokens for calibration")
    for name, own in {"round to nearest": round_to_nearest(original), "GPTQ": deferred}.items():
        seen, unseen = (output_error(own, original, inputs) for inputs in (calibration, held_out))
        print(f"{name}: the output's error is {seen:.2%} on those tokens, and {unseen:.2%} on held-out text")
    print(f"weights that differ from those of immediate updates: {int((deferred != immediate).sum())}")
