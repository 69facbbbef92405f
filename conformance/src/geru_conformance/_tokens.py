"""The arguments of steps and scans on a deferred matrix. They always have the same parts, and so share kernels."""

from typing import Any

import numpy as np

from geru_conformance._arrays import Array
from geru_conformance._deferred import DECAYS
from geru_conformance._rig import Rig


class Tokens:
    """They are those of the delta rule, for a state of that shape.

    Args:
        dtype: That of the vectors.
        decay: What there is a decay for: each "matrix", "column", "row" or "element".
        are_whole: Whether all values are small whole numbers. A token then replaces one of a few columns, so that
            on such a state nothing is rounded, even in bfloat16, and the state does not grow.
    """

    def __init__(
        self, rig: Rig, shape: tuple[int, ...], dtype: Any = "float32", decay: str = "matrix", are_whole: bool = False
    ) -> None:
        self.rig, self.shape, self.dtype, self.decay, self.are_whole = rig, shape, dtype, decay, are_whole

    def step(self, slots: list[int] | None = None) -> dict[str, Any]:
        return self._arguments(self._entries(slots), slots)

    def scan(self, count: int, slots: list[int] | None = None) -> dict[str, Any]:
        return self._arguments((count, *self._entries(slots)), slots)

    def packed(self, counts: list[int], slots: list[int] | None = None) -> dict[str, Any]:
        """The first token and the last belong to no entry."""
        offsets = self.rig.array(np.cumsum([1, *counts]), "int32")
        return self._arguments((sum(counts) + 2, *self.shape[1:-2]), slots) | {"offsets": offsets}

    def _entries(self, slots: list[int] | None) -> tuple[int, ...]:
        return self.shape[:-2] if slots is None else (len(slots), *self.shape[1:-2])

    def _arguments(self, batch: tuple[int, ...], slots: list[int] | None) -> dict[str, Any]:
        rig, generator, (m, n) = self.rig, self.rig.generator, self.shape[-2:]
        of_decay = (*batch, *np.where(DECAYS[self.decay], (m, n), 1))
        if self.are_whole:
            x, query = (whole_numbers(rig, *batch, size, dtype=self.dtype) for size in (m, n))
            key = rig.array(np.eye(n)[generator.choice([0, n // 3, n // 2, n - 1], batch)], self.dtype)
            alpha, decay = np.ones(batch), generator.choice([-1, 1], of_decay)
        else:
            x = rig.random((*batch, m), self.dtype)
            key, query = (rig.random((*batch, n), self.dtype, scale=max(1, n) ** -0.5) for _ in range(2))
            alpha, decay = generator.uniform(0.25, 0.75, batch), generator.uniform(0.5, 1, of_decay)
        arguments = {"x": x, "y": key, "alpha": rig.array(alpha), "decay": rig.array(decay), "probe": key}
        return arguments | {"query": query} | ({} if slots is None else {"index": rig.array(slots, "int32")})


def whole_numbers(rig: Rig, *shape: int, dtype: Any = "float32", layout: str = "row") -> Array:
    """Sums of their products are exact."""
    return rig.array(rig.generator.integers(-3, 4, shape), dtype, layout)


def put(arguments: dict[str, Any], at: Any, **values: Any) -> dict[str, Any]:
    """Change a part of some arguments, and return them all."""
    for name, value in values.items():
        arguments[name].host[at] = value
        arguments[name].memory.push()
    return arguments
