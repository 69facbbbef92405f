"""Speculative decoding with no snapshots of the state.

A round verifies some drafts, and only afterwards is it known how many were right. So the state stays a round behind:
each pass commits the accepted tokens of the last round, and then runs the new drafts without storing them.
"""

import decode
import torch
from graphs import captured
from torch import Tensor

import geru


class Verifier:
    """For a `state` of `(batch, heads, V, K)`. The tokens of a round all begin `(drafts, batch, heads)`."""

    def __init__(self, state: Tensor, drafts: int) -> None:
        self.drafts, self.is_first_round, batch = drafts, True, len(state)
        # The last round's tokens, and then this round's.
        self.tokens = decode.buffers_for(2 * drafts, state)
        q, k, v, g, beta = self.tokens
        self.outputs, slots = torch.empty_like(v), torch.arange(batch, device=state.device)
        store = torch.full((2 * drafts, batch), -1, device=state.device)
        store[drafts - 1] = slots

        def run(own: slice, store: Tensor | None) -> None:
            decay, where = geru.lazy(g[own]).exp()[..., None, None], False if store is None else store
            rest = {"probe": k[own], "query": q[own], "index": slots, "out": self.outputs[own]}
            geru.scan(state, v[own], k[own], beta[own], decay=decay, store=where, **rest)  # type: ignore[arg-type]

        self._verify = captured(lambda: run(slice(drafts, None), None), state)
        self._commit_and_verify = captured(lambda: run(slice(None), store), state)

    def verify(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """The output of each draft."""
        for buffer, values in zip(self.tokens, (q, k, v, g, beta), strict=True):
            buffer[self.drafts :] = values
        self._verify() if self.is_first_round else self._commit_and_verify()
        self.is_first_round = False
        return self.outputs[self.drafts :]

    def accept(self, counts: Tensor) -> None:
        """Keep that many drafts of each sequence. With no decay and a `beta` of zero, the others change nothing."""
        for buffer in self.tokens:
            buffer[: self.drafts] = buffer[self.drafts :]
        is_rejected = torch.arange(self.drafts, device=counts.device)[:, None] >= counts
        for buffer in self.tokens[-2:]:
            buffer[: self.drafts].masked_fill_(is_rejected[..., None], 0)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    verifier = Verifier(torch.zeros(3, 8, 128, 128, device=device), drafts=4)
    for _ in range(3):
        print("outputs:", tuple(verifier.verify(*decode.drafts(4, 3, 8, 128, device)).shape))
        verifier.accept(torch.randint(5, (3,), device=device))
