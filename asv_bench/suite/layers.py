"""A model's whole recurrent layer for one token: from raw bfloat16 projections to the output."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import geru

from .cases import Arrays, Case, on_host, random

#: What fla calls doing the norms and the gates in the kernel.
RAW: dict[str, Any] = dict.fromkeys(
    ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True
)


class Layer(Case):
    @property
    def exists(self) -> bool:
        return hasattr(geru, "lazy")


@dataclass(frozen=True)
class DeltaRule(Layer):
    """The state is `(B, HV, V, K)`. In Gated DeltaNet two value heads share a key head, as in Qwen3-Next."""

    model: Literal["Gated DeltaNet", "KDA"] = "Gated DeltaNet"

    @property
    def name(self) -> str:
        return f"{self.model}: {super().name}"

    def arrays(self) -> Arrays:
        B, HV, V, K = self.shape
        H, gate = (HV, (HV, K)) if self.model == "KDA" else (HV // 2, (HV,))
        shapes = {"q": (H, K), "k": (H, K), "v": (HV, V), "g": gate, "beta": (HV,)}
        arrays = {name: random(B, 1, *shape, dtype="bfloat16") for name, shape in shapes.items()}
        return arrays | {"S": self.matrix(), "A_log": random(HV) - 1, "dt_bias": random(*gate).flatten() - 2}

    def run(self, backend: str | None, **arrays: Any) -> tuple[Any, ...]:
        from geru_torch import decode

        S, function = arrays.pop("S"), decode.kda_ if self.model == "KDA" else decode.gated_delta_rule_
        with geru.use(backend):
            return S, function(**arrays, initial_state=S, state_v_first=True, **RAW)[0]

    def expected(self, arrays: Arrays, picks: list[int]) -> tuple[Any, ...]:
        (_, HV, _, K), reference = self.shape, geru.reference
        q, k, v, g, beta = (on_host(arrays[name][picks, 0]) for name in ("q", "k", "v", "g", "beta"))
        q, k = (reference.l2norm(vector).repeat(HV // k.shape[1], 1) for vector in (q, k))
        g = g.reshape(len(picks), HV, 1, -1) + on_host(arrays["dt_bias"]).reshape(HV, 1, -1)
        decay = np.exp(-np.exp(on_host(arrays["A_log"]))[:, None, None] * reference.softplus(g))
        S, o = reference.step(on_host(arrays["S"][picks]), v, k, reference.sigmoid(beta), decay=decay, probe=k, query=q)
        return S, np.asarray(o)[:, None] * K**-0.5


@dataclass(frozen=True)
class Mamba(Layer):
    """With D and z. With an axis of heads it is Mamba-2, here with eight groups and a pool."""

    @property
    def has_heads(self) -> bool:
        return len(self.shape) == 4

    @property
    def name(self) -> str:
        return f"Mamba-{1 + self.has_heads} layer: {super().name}"

    def arrays(self) -> Arrays:
        import torch

        batch, *own, n = self.shape
        rows, groups = ((own[0], 1), (8, n)) if self.has_heads else (tuple(own), (n,))
        shapes = {"x": own, "z": own, "dt": rows, "B": groups, "C": groups}
        arrays = {name: random(batch, *shape, dtype="bfloat16") for name, shape in shapes.items()}
        arrays |= {"A": -random(*rows, 1 if self.has_heads else n).exp(), "D": random(*rows), "dt_bias": random(*rows)}
        if self.has_heads:
            arrays["index"] = torch.randperm(batch, dtype=torch.int32, device=arrays["x"].device)
        return arrays | {"S": self.matrix()}

    def run(self, backend: str | None, **arrays: Any) -> tuple[Any, ...]:
        from geru_torch.decode import selective_state_update_

        S, index = arrays.pop("S"), arrays.pop("index", None)
        shapes = {"dt": self.shape[:-1], "A": self.shape[1:], "D": self.shape[1:-1], "dt_bias": self.shape[1:-1]}
        arrays |= {name: arrays[name].expand(shape) for name, shape in shapes.items()}
        with geru.use(backend):
            return S, selective_state_update_(S, **arrays, dt_softplus=True, state_batch_indices=index)

    def expected(self, arrays: Arrays, picks: list[int]) -> tuple[Any, ...]:
        A, D, dt_bias = (on_host(arrays[name]) for name in ("A", "D", "dt_bias"))

        def step(slots: Any, entries: Any) -> Any:
            x, z, dt, B, C = (on_host(arrays[name][entries]) for name in ("x", "z", "dt", "B", "C"))
            B, C = (vector.repeat(x.shape[1] // B.shape[1], 1) for vector in (B, C)) if self.has_heads else (B, C)
            dt = geru.reference.softplus(dt + dt_bias)
            rest = {"decay": np.exp(dt[..., None] * A), "query": C, "skip": D * x, "gate": geru.reference.silu(z)}
            return geru.reference.step(on_host(arrays["S"][slots]), dt * x, B, **rest)

        if not self.has_heads:
            return step(picks, picks)
        return step(picks, arrays["index"].argsort()[picks])[0], step(arrays["index"][picks], picks)[1]
