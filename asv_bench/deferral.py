"""`examples/deferred.py`, with its bookkeeping, against a step for each token."""

import importlib
import sys
from pathlib import Path

import torch

import geru
from asv_bench.jobs import medians

BATCH, HEADS, SIZE, WINDOW = 256, 32, 128, 8


def seconds_a_token() -> dict[str, float]:
    """By the clock on the wall. Each replays CUDA graphs, but only the example must copy its tokens first."""
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    decode, deferred, graphs = map(importlib.import_module, ("decode", "deferred", "graphs"))
    q, k, v, g, beta = token = [own[0] for own in decode.drafts(1, BATCH, HEADS, SIZE, "cuda")]
    plain, lagging = torch.randn(BATCH, HEADS, SIZE, SIZE, device="cuda").repeat(2, 1, 1, 1, 1)
    decay, out = geru.lazy(g).exp()[..., None, None], torch.empty_like(v)
    step = graphs.captured(lambda: geru.step(plain, v, k, beta, decay=decay, probe=k, query=q, out=out), plain)
    decoder = deferred.Deferred(lagging, WINDOW)
    times = medians({"`step`": step, "Deferred writes": lambda: decoder.step(*token)}, 4 * WINDOW)
    if not (plain - lagging).norm() < 1e-3 * plain.norm():
        raise ValueError("deferred writes gave another state than a loop of step")
    return times
