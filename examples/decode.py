"""Decoding with the gated delta rule. Requests come and go, so their states live in slots of a pool."""

import torch
from graphs import captured
from torch import Tensor

import geru

PADDING = -1


def decode(pool: Tensor, slots: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """The outputs `(tokens, batch, heads, V)`, while `pool` `(slots, heads, V, K)` is updated in place.

    All else begins `(tokens, batch)`. A graph has one batch size, so idle entries have the slot PADDING.
    """
    sequences = slots, q, k, v, g, beta
    current = [sequence[0].clone() for sequence in sequences]
    o, outputs = torch.empty_like(v[0]), torch.empty_like(v)

    def one_token() -> None:
        slots, q, k, v, g, beta = current
        geru.step(pool, v, k, beta, decay=g.exp()[..., None, None], probe=k, query=q, index=slots, out=o)

    replay = captured(one_token, pool)
    for token in range(len(slots)):
        for buffer, sequence in zip(current, sequences, strict=True):
            buffer.copy_(sequence[token])
        replay()
        outputs[token] = o
    return outputs


def random_tokens(tokens: int, batch: int, heads: int, size: int, device: str) -> tuple[Tensor, ...]:
    """`q`, `k`, `v`, `g` and `beta`."""
    q, k, v = torch.nn.functional.normalize(torch.randn(3, tokens, batch, heads, size, device=device), dim=-1)
    g, beta = torch.rand(2, tokens, batch, heads, device=device)
    return q, k, v, -0.1 * g, beta


def requests(tokens: int, heads: int, size: int, device: str) -> tuple[Tensor, ...]:
    """Random arguments for three requests in a batch of four. One ends early, and one starts late."""
    slots = torch.tensor([5, 0, PADDING, 2], dtype=torch.int32, device=device).repeat(tokens, 1)
    slots[tokens // 2 :, 1] = slots[: tokens // 3, 3] = PADDING
    return torch.zeros(8, heads, size, size, device=device), slots, *random_tokens(tokens, 4, heads, size, device)


if __name__ == "__main__":
    states, *arguments = requests(32, 8, 128, "cuda" if torch.cuda.is_available() else "cpu")
    print("outputs:", tuple(decode(states, *arguments).shape))
    print("slots in use:", states.flatten(1).any(1).nonzero().flatten().tolist())
