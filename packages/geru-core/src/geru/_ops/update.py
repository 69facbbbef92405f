"""The rank-1 update, `beta*A + alpha * x yᵀ`, under its three names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from geru._base.positions import ALPHA, X, Y
from geru._ir.functions import add_outer
from geru._ir.lowering import Lowering, Number
from geru._ops import epilogue as steps
from geru._ops.operation import Call, Operation, Parameter, Parts

PARAMETERS = (
    Parameter("A", ("m", "n")),
    Parameter("x", ("m",)),
    Parameter("y", ("n",)),
    Parameter("alpha", may_be_number=True),
    Parameter("beta", may_be_number=True),
    Parameter("out", ("m", "n"), types=None, written=True),
)


class Update(Operation):
    """Its parts are the steps of an epilogue."""

    is_update = True

    def __init__(self, name: str, conjugates: bool = False, if_complex: str = "") -> None:
        def arguments(
            A: Any,
            x: Any,
            y: Any,
            alpha: Any = 1.0,
            *,
            beta: Any = 1.0,
            out: Any = None,
            epilogue: steps.Chain | None = None,
            backend: str | None = None,
        ) -> Call:
            return steps.appended(name, backend, (A, x, y, alpha, beta, out), epilogue)

        super().__init__(name, arguments, with_real_y="geru")
        self.conjugates, self._if_complex = conjugates, if_complex

    def parameters(self, parts: Parts) -> Sequence[Parameter] | None:
        found = steps.with_epilogue(PARAMETERS, parts)
        return found and [replace(p, if_complex=self._if_complex or p.if_complex) for p in found]

    def features(self, parts: Parts) -> dict[str, str]:
        return {"epilogue": "epilogues"} if parts else {}

    def lower(self, call: Lowering, parts: Parts) -> Number:
        y = call.read(Y).conjugate() if self.conjugates else call.read(Y)
        return steps.lower(call, parts, add_outer(call.scaled_matrix(), call.read(ALPHA), call.read(X), y))

    def formula(self, parts: Parts) -> str:
        return " → ".join([f"beta*A + alpha * x y{'ᴴ' if self.conjugates else 'ᵀ'}", *parts])


GERU = Update("geru")
GERC = Update("gerc", conjugates=True)
GER = Update("ger", if_complex="ger is for real types but {name} is {dtype}; use geru, or gerc to conjugate y")
