"""A helper for the examples that run in a CUDA graph."""

from collections.abc import Callable

from arrays import Array


def captured(step: Callable[[], object], *state: Array) -> Callable[[], object]:
    """`step` as a CUDA graph, or as it is on a CPU. `state` is what it changes, which the warm-up must not."""
    if str(state[0].device) == "cpu":
        return step
    import torch

    saved = [tensor.clone() for tensor in state]
    step()
    for tensor, values in zip(state, saved, strict=True):
        tensor.copy_(values)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(_kept_alive: object = step) -> None:
        """A graph holds only addresses, so `step` must keep the tensors that it uses from being freed."""
        graph.replay()

    return replay
