"""A serving engine's work on one recurrent layer: a pool of states, and tokens for a batch of its slots."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import geru

from .timing import WORKING_SET_BYTES

Model = Literal["Gated DeltaNet", "Mamba-2", "KDA", "GLA"]


@dataclass(frozen=True)
class Work:
    model: Model
    dtype: str
    batch: int
    tokens: int = 1
    stores: bool = True
    #: The rest are for running it at a small size with no card.
    device: str = "cuda"
    key_heads: int = 16
    size: int = 128
    pool_bytes: int = WORKING_SET_BYTES

    @property
    def job(self) -> str:
        return f"{self.model}, {self.tokens} token{'s' * (self.tokens > 1)}{', nothing stored' * (not self.stores)}"

    @property
    def name(self) -> str:
        return f"{self.job}, {self.dtype}, batch {self.batch}"

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """A slot's key heads, the value heads of each, and its matrices' rows and columns.

        Mamba-2 has the same bytes as the others, in the shape that vLLM has tuned.
        """
        if self.model == "Mamba-2":
            return self.key_heads // 2, 8, self.size // 2, self.size
        return self.key_heads, 2, self.size, self.size

    @property
    def groups(self) -> int:
        """How many batches take turns, so that each finds its states cold in L2."""
        return max(2, self.pool_bytes // (self.batch * math.prod(self.shape) * np.dtype(self.dtype).itemsize))


class Pool:
    """The arrays of a work, under the names that the engines use for Gated DeltaNet.

    For Mamba-2, `q`, `k`, `v` and `a` are `C`, `B`, `x` and `dt`.

    Attributes:
        states: `(slots, HV, V, K)`. Slot 0 is not used, since vLLM takes it for padding.
        indices: The slots of each group.
        q, k, v, a, b, z, out: `(batch, tokens, heads, ...)`, in bfloat16.
        qkv: `q`, `k` and `v` again, in one row for each sequence.
    """

    def __init__(self, work: Work) -> None:
        import torch

        self.work, (H, G, V, K), B, T = work, work.shape, work.batch, work.tokens
        HV, slots = H * G, 1 + work.groups * B
        self.states = torch.empty(slots, HV, V, K, dtype=getattr(torch, work.dtype), device=work.device).normal_(0, 0.1)
        self.indices = [torch.arange(s, s + B, dtype=torch.int32, device=work.device) for s in range(1, slots, B)]

        gate = (HV, K) if work.model in ("KDA", "GLA") else (HV,)
        # FlashInfer rounds the weights to bfloat16. They give decays near 1, so that a lost update shows in a check.
        self.A_log, self.dt_bias, self.D = (self.zeros(*s).normal_(-2, 0.5).float() for s in [(HV,), gate, (HV,)])
        self.q, self.k = (self.zeros(B, T, H, K) for _ in range(2))
        self.v, self.z, self.out = (self.zeros(B, T, HV, V) for _ in range(3))
        self.a, self.b = self.zeros(B, T, *gate), self.zeros(B, T, HV)
        self.qkv = self.zeros(B, T * (2 * H * K + HV * V))
        self.draw_tokens()

    def zeros(self, *shape: int, dtype: str = "bfloat16") -> Any:
        import torch

        return self.states.new_zeros(shape, dtype=getattr(torch, dtype))

    def draw_tokens(self) -> None:
        """In place, so that the views which a contestant has made stay good."""
        import torch

        for tensor in (self.q, self.k, self.v, self.z, self.a, self.b):
            tensor.normal_()
        torch.cat([tensor.flatten(1) for tensor in (self.q, self.k, self.v)], 1, out=self.qkv)

    def by_key_head(self, states: Any) -> Any:
        """The value heads of a key head then share its vectors through broadcasting."""
        return states.unflatten(1, self.work.shape[:2])

    def arguments(self, out: Any) -> dict[str, Any]:
        """Those of `step` or `scan` for the whole layer, but for the state and the index. `out` is like `v`."""
        work, lazy, (H, G, _, K) = self.work, geru.lazy, self.work.shape

        def view(tensor: Any) -> Any:
            split = tensor.unflatten(2, (H, -1))
            return split[:, 0] if work.tokens == 1 else split.transpose(0, 1)

        q, k, v, a, b, z = (lazy(view(tensor)) for tensor in (self.q, self.k, self.v, self.a, self.b, self.z))
        found = {"x": view(self.v), "out": view(out)} | ({} if work.stores else {"store": False})
        if work.model == "GLA":
            return found | {
                "y": view(self.k),
                "decay": ((-a).softplus() * (-1 / 16)).exp()[..., None, :],
                "query": q * K**-0.5,
            }

        has_columns = work.model == "KDA"
        dt = (a + self.dt_bias.unflatten(0, (H, G))).softplus()
        decay = (-lazy(self.A_log.view(H, G, *[1] * has_columns)).exp() * dt).exp()
        found["decay"] = decay[..., None, :] if has_columns else decay[..., None, None]
        if work.model == "Mamba-2":
            rest = {"query": view(self.q), "skip": v * self.D.view(H, G, 1), "gate": z.silu()}
            return found | {"x": v * dt[..., None], "y": view(self.k), **rest}
        key = k.l2norm()
        return found | {"y": key, "alpha": b.sigmoid(), "probe": key, "query": q.l2norm() * K**-0.5}
