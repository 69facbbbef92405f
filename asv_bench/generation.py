"""Tokens a second of a transformers model, as it decodes with its own torch code, with fla and with geru.

It is four layers of Qwen3.5 at their real sizes, three of them recurrent, with random bfloat16 weights.
"""

import inspect
import statistics
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch

from geru_torch.decode import patch_transformers

BATCHES = (1, 64)
TOKENS = 32
ROUNDS = 5


def _seconds(model: Any, batch: int) -> tuple[float, torch.Tensor]:
    """For the tokens after a short prompt; and the logits of the first of them."""
    from transformers import DynamicCache

    tokens = torch.arange(batch * 4, device=model.device).reshape(batch, 4)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by version
    cache = {name: DynamicCache(config=model.config)}
    model(tokens, **cache)
    logits = model(tokens[:, -1:], **cache).logits.float().cpu()
    start, latest = time.perf_counter(), tokens[:, -1:]
    for _ in range(TOKENS):
        latest = model(latest, **cache).logits.argmax(-1)
    latest.cpu()
    return time.perf_counter() - start, logits


@torch.no_grad()
def tokens_a_second(device: str = "cuda", **sizes: int) -> dict[str, dict[str, float]]:
    """By batch size, and then by who makes the recurrent step. They take turns, and the median counts."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.models.qwen3_5 import modeling_qwen3_5 as module

    def with_torch_code(name: str) -> AbstractContextManager[Any]:
        """transformers chooses fla if it is installed, and keeps its own function inside the one that chooses."""
        hook = getattr(module, name)
        if isinstance(hook, torch.nn.Module):  # the package `kernels` has wrapped it once more
            hook = inspect.getclosurevars(hook.forward).nonlocals["func"]
        return mock.patch.object(module, name, inspect.unwrap(hook))

    with torch.device(device):
        config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ways: dict[str, Any] = {
        "stock": lambda: with_torch_code("torch_recurrent_gated_delta_rule"),
        "fla": nullcontext,
        "geru": lambda: patch_transformers(config.model_type),
    }
    found = {}
    with with_torch_code("torch_chunk_gated_delta_rule"):  # the prompt is not timed, and fla would tune for it
        for batch in BATCHES:
            rounds: dict[str, list[tuple[float, torch.Tensor]]] = {name: [] for name in ways}
            for name in list(ways) * ROUNDS:
                with ways[name]():
                    rounds[name].append(_seconds(model, batch))
            expected = rounds["stock"][0][1]
            if not all((own[0][1] - expected).norm() < 0.05 * expected.norm() for own in rounds.values()):
                raise ValueError("the logits differ from those of the stock model")
            medians = {name: statistics.median(seconds for seconds, _ in own) for name, own in rounds.items()}
            found[f"Batch {batch}"] = {name: batch * TOKENS / seconds for name, seconds in medians.items()}
    return found
