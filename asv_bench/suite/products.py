"""The cases of `geru.rank_k`."""

from dataclasses import dataclass
from typing import Any

import geru

from .cases import ALPHA, Arrays, Case, on_host, random


@dataclass(frozen=True, kw_only=True)
class RankK(Case):
    k: int
    #: The type of the factors, if it is not that of the matrix.
    factors: str = ""
    #: Those that are column-major. By default `X @ Y.mT` is a product of two row-major matrices.
    transposed: str = "Y"

    @property
    def name(self) -> str:
        factors = f", {self.factors} factors" * bool(self.factors)
        layouts = {"Y": "", "": ", X and Y by rows", "X": ", X by columns and Y by rows", "XY": ", X and Y by columns"}
        return f"rank {self.k}: {super().name}{factors}{layouts[self.transposed]}"

    @property
    def exists(self) -> bool:
        return hasattr(geru, "rank_k")

    def arrays(self) -> Arrays:
        def factor(name: str, lines: int) -> Any:
            dtype = self.factors or self.dtype
            return (
                random(self.k, lines, dtype=dtype).mT if name in self.transposed else random(lines, self.k, dtype=dtype)
            )

        return {"A": self.matrix(), "X": factor("X", self.shape[0]), "Y": factor("Y", self.shape[1])}

    def run(self, backend: str | None, **arrays: Any) -> tuple[Any, ...]:
        return (geru.rank_k(**arrays, alpha=ALPHA, backend=backend),)

    def expected(self, arrays: Arrays, picks: list[int]) -> tuple[Any, ...]:
        A, X, Y = map(on_host, (arrays["A"][picks], arrays["X"][picks], arrays["Y"]))
        return (geru.reference.rank_k(A, X, Y, ALPHA),)
