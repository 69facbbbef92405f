"""Decoding with deferred writes.

Writing the state costs as much as reading it. So this keeps a window of recent tokens, replays them over the old state
for each new one, and writes the state only when the window is full.
"""

import functools

import torch
from decode import buffers_for, drafts
from graphs import captured
from torch import Tensor

import geru


class Deferred:
    """For a `state` of `(batch, heads, V, K)`, which is up to date after every `window` tokens."""

    def __init__(self, state: Tensor, window: int) -> None:
        self.tokens = buffers_for(window, state)
        self.outputs, self.position = torch.empty_like(self.tokens[2]), 0

        def replay(count: int) -> None:
            q, k, v, g, beta, out = (buffer[:count] for buffer in (*self.tokens, self.outputs))
            decay = geru.lazy(g).exp()[..., None, None]
            geru.scan(
                state, v, k, beta, decay=decay, probe=k, query=q, store=None if count == window else False, out=out
            )

        self._graphs = [captured(functools.partial(replay, count + 1), state) for count in range(window)]

    def step(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """The output for one token of each sequence."""
        position, self.position = self.position, (self.position + 1) % len(self._graphs)
        for buffer, values in zip(self.tokens, (q, k, v, g, beta), strict=True):
            buffer[position] = values
        self._graphs[position]()
        return self.outputs[position]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    state = torch.zeros(3, 8, 128, 128, device=device)
    decoder = Deferred(state, window=4)
    for token in zip(*drafts(6, 3, 8, 128, device), strict=True):
        decoder.step(*token)
        print(f"norm of the stored state: {state.norm():.2f}")
