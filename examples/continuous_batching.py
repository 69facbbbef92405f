"""Continuous batching with speculative decoding, on a `Deferred` pool and in one CUDA graph.

A request joins after its prefill, and leaves when it is done. Each round verifies some drafts for every running request
and accepts those that were right. The pool keeps the drafts, the counts and the folds, so nothing here does.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from decode import PADDING, random_tokens
from graphs import captured
from torch import Tensor

import geru

DRAFTS = 4
#: `q`, `k`, `v`, `g` and `beta`, each of which begins `(tokens, heads)`.
Tokens = Sequence[Tensor]


class Request(NamedTuple):
    """In place of a model, which would sample the answer."""

    prompt: Tokens
    answer: Tokens


class Result(NamedTuple):
    #: One for each token of the answer.
    outputs: Tensor
    state: Tensor


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> dict[str, Any]:
    """The arguments of a step or a scan."""
    return {"x": v, "y": k, "alpha": beta, "decay": geru.lazy(g).exp()[..., None, None], "probe": k, "query": q}


def prefill(prompt: Tokens) -> Tensor:
    (_, heads, K), V = prompt[1].shape, prompt[2].shape[-1]
    state = prompt[0].new_zeros(heads, V, K)
    geru.scan(state, **delta_rule(*prompt))
    return state


def guess(answer: Tokens, done: int) -> tuple[Tokens, Tensor]:
    """In place of a draft model: the next tokens, and which are right. The first always is, as it was sampled."""
    length, device = len(answer[0]), answer[0].device
    positions = torch.arange(done, done + DRAFTS, device=device)
    is_right = ((torch.rand(DRAFTS, device=device) < 0.7) | (positions == done)) & (positions < length)
    picks = torch.where(is_right, positions, torch.randint_like(positions, length))
    return [tensor[picks] for tensor in answer], is_right


def serve(requests: Sequence[Request], places: int) -> list[Result]:
    """At most `places` requests run at a time. Each place is an entry of the batch, and has a slot of the pool."""
    example = requests[0].answer
    (_, heads, K), V, device = example[1].shape, example[2].shape[-1], example[0].device
    pool = geru.Deferred(torch.zeros(places, heads, V, K, device=device))

    # A graph reads and writes the same tensors at each replay.
    slots = torch.full((places,), PADDING, device=device)
    drafts = [tensor.new_zeros(DRAFTS, places, *tensor.shape[1:]) for tensor in example]
    is_right = torch.zeros(DRAFTS, places, dtype=torch.bool, device=device)
    outputs, counts = torch.empty_like(drafts[2]), torch.empty_like(slots)

    def one_round() -> None:
        geru.scan(pool, **delta_rule(*drafts), index=slots, store=False, out=outputs)
        # A model would now compare the drafts with what it samples from these outputs. The first wrong one ends a run.
        torch.sum(is_right.cumprod(0), 0, out=counts)
        pool.accept(counts, slots)

    replay = captured(one_round, outputs)  # all entries are padding yet, so the warm-up leaves the pool alone
    waiting = deque(range(len(requests)))
    running: dict[int, int] = {}  # the number of the request at each place
    accepted: list[list[Tensor]] = [[] for _ in requests]
    results: dict[int, Result] = {}
    while waiting or running:
        for place in range(places):
            if place not in running and waiting:
                running[place] = waiting.popleft()
                pool[place], slots[place] = prefill(requests[running[place]].prompt), place
        for place, number in running.items():
            tokens, is_right[:, place] = guess(requests[number].answer, len(accepted[number]))
            for tensor, own in zip(drafts, tokens, strict=True):
                tensor[:, place] = own
        replay()
        taken = counts.tolist()
        for place, number in list(running.items()):
            accepted[number] += outputs[: taken[place], place].clone()
            if len(accepted[number]) == len(requests[number].answer[0]):
                # To leave, a request need only give up its entry. A flush is for keeping its state, as for a next turn.
                results[number] = Result(torch.stack(accepted[number]), pool.flush(place)[place].clone())
                slots[place] = PADDING
                del running[place]
    return [results[number] for number in range(len(requests))]


def by_plain_steps(request: Request) -> Result:
    """One request alone, with no drafts and no buffer."""
    state = prefill(request.prompt)
    outputs: list[Any] = [geru.step(state, **delta_rule(*token)) for token in zip(*request.answer, strict=True)]
    return Result(torch.stack(outputs), state)


def random_request(prompt: int, answer: int, heads: int, size: int, device: str) -> Request:
    """With that many tokens in each part."""
    parts = (random_tokens(length, 1, heads, size, device) for length in (prompt, answer))
    return Request(*([tensor[:, 0] for tensor in part] for part in parts))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    requests = [random_request(8, answer, 8, 128, device) for answer in (40, 5, 23, 12, 31, 9)]
    for request, served in zip(requests, serve(requests, places=4), strict=True):
        error = max((got - wanted).abs().max() for got, wanted in zip(served, by_plain_steps(request), strict=True))
        print(f"{len(served.outputs):2} tokens; the largest difference from plain steps is {error:.1e}")
