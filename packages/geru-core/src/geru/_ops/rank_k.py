"""The rank-k update, `beta*A + alpha * X Yᵀ`: k updates for one pass over the matrix."""

from collections.abc import Sequence
from typing import Any

from geru._base.positions import ALPHA, X, Y
from geru._ir.functions import add_outer
from geru._ir.lowering import Lowering, Number
from geru._ops import epilogue as steps
from geru._ops import update
from geru._ops.operation import Call, Operation, Parameter, Parts

_PARAMETERS = (update.PARAMETERS[0], Parameter("X", ("m", "k")), Parameter("Y", ("n", "k")), *update.PARAMETERS[ALPHA:])


def rank_k_arguments(
    A: Any,
    X: Any,
    Y: Any,
    alpha: Any = 1.0,
    *,
    beta: Any = 1.0,
    conjugate: bool = False,
    out: Any = None,
    epilogue: steps.Chain | None = None,
    backend: str | None = None,
) -> Call:
    if not isinstance(conjugate, bool):
        raise TypeError(f"conjugate must be True or False, not {type(conjugate).__name__}")
    return steps.appended("rank_kc" if conjugate else "rank_k", backend, (A, X, Y, alpha, beta, out), epilogue)


class RankK(Operation):
    """Its parts are the steps of an epilogue."""

    is_update = True

    def __init__(self, name: str, conjugates: bool, with_real_y: str = "rank_k") -> None:
        super().__init__(name, rank_k_arguments, with_real_y)
        self.conjugates = conjugates

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        return steps.with_epilogue(_PARAMETERS, parts)

    def features(self, parts: Parts) -> dict[str, str]:
        return {"rank-k": "updates of rank k"} | ({"epilogue": "epilogues"} if parts else {})

    def lower(self, call: Lowering, parts: Parts) -> Number:
        """With a k below 2 there is nothing to sum, so the kernels of the plain update serve."""
        old, depth = call.scaled_matrix(), call.operands[X].depth
        if depth == 0 and call.for_kernel:
            new = old
        elif depth == 1 and call.for_kernel:
            y = call.read(Y).conjugate() if self.conjugates else call.read(Y)
            new = add_outer(old, call.read(ALPHA), call.read(X), y)
        else:
            new = add_outer(old, call.read(ALPHA) if depth else call.constant(0.0), call.constant(1.0), call.product())
        return steps.lower(call, parts, new)

    def formula(self, parts: Parts) -> str:
        return " → ".join([f"beta*A + alpha * X Y{'ᴴ' if self.conjugates else 'ᵀ'}", *parts])

    def kept_by_plans(self, parts: Parts) -> dict[str, Any]:
        return {"conjugate": self.conjugates}


RANK_K = RankK("rank_k", conjugates=False)
RANK_KC = RankK("rank_kc", conjugates=True)
