"""The layers of the delta rule for several tokens in one call."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

import geru

from .cases import Arrays, on_host
from .layers import DeltaRule

_BY_TOKEN = ("q", "k", "v", "g", "beta")


@dataclass(frozen=True)
class Tokens(DeltaRule):
    count: int = 8
    #: For "every state", the pool has a slot for each token, and an entry starts from the first of its own.
    stored: Literal["", "nothing", "every state"] = ""

    @property
    def name(self) -> str:
        return f"{self.count} tokens{f', {self.stored} stored' * bool(self.stored)}, {super().name}"

    @property
    def exists(self) -> bool:
        return hasattr(geru, "scan")

    def traffic(self, arrays: Arrays) -> int:
        """One read of the state, and one write even if there is none; or a write for each token."""
        return self.size * (1 + (self.count if self.stored == "every state" else 1))

    def arrays(self) -> Arrays:
        import torch

        arrays, (B, *rest) = super().arrays(), self.shape
        arrays |= {name: torch.randn_like(arrays[name].repeat_interleave(self.count, 1)) for name in _BY_TOKEN}
        if self.stored == "every state":
            arrays["S"] = replace(self, shape=(B * self.count, *rest)).matrix()
            arrays["slots"] = torch.arange(B * self.count, dtype=torch.int32, device="cuda").view(B, -1)
        return arrays

    def run(self, backend: str | None, **arrays: Any) -> tuple[Any, ...]:
        if not self.stored:
            return super().run(backend, **arrays)

        S, L, (_, HV, _, K) = arrays.pop("S"), geru.lazy, self.shape
        heads, o = (arrays["k"].shape[2], -1), arrays["v"].new_empty(arrays["v"].shape)
        given = [*(arrays[name] for name in _BY_TOKEN), o]
        q, k, v, g, beta, out = (tensor.transpose(0, 1).unflatten(2, heads) for tensor in given)
        bias, rate = arrays["dt_bias"].view(HV, 1, -1).unflatten(0, heads), arrays["A_log"].view(*heads, 1, 1)
        decay, key = (-L(rate).exp() * (L(g.view(*beta.shape, 1, -1)) + bias).softplus()).exp(), L(k).l2norm()
        slots = arrays.get("slots")
        rest: dict[str, Any] = {"store": False} if slots is None else {"index": slots[:, 0], "store": slots.T}
        rest |= {"decay": decay, "probe": key, "query": L(q).l2norm() * K**-0.5, "out": out}
        geru.scan(S.unflatten(1, heads), v, key, L(beta).sigmoid(), **rest, backend=backend)
        return S if slots is None else S[self.count - 1 :: self.count], o

    def expected(self, arrays: Arrays, picks: list[int]) -> tuple[Any, ...]:
        import torch

        first = arrays["S"][:: self.count if self.stored == "every state" else 1][picks]
        S, outputs = on_host(first), []
        for t in range(self.count):
            token = arrays | {name: arrays[name][picks, t : t + 1] for name in _BY_TOKEN} | {"S": torch.from_numpy(S)}
            S, o = super().expected(token, list(range(len(picks))))
            outputs.append(o)
        return on_host(first) if self.stored == "nothing" else S, np.concatenate(outputs, 1)
