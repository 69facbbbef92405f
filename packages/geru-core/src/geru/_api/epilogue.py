"""The builder of epilogues. torch.compile traces it, so it is plain Python on tuples and strings."""

from typing import Any, Literal

from geru._api.numbers import bounds_of_clamp
from geru._base.types import name_of
from geru._ir.steps import operands_of
from geru._ops.epilogue import Chain

MAX_STEPS = 32


class Epilogue(Chain):
    """Steps that run in order on the unrounded result of an update, in the same pass. Real types only.

    Each method returns a longer chain and leaves this one as it is. An operand is a number, or an array of
    a real type that broadcasts to `A`. Operands are run-time data: a new value never compiles anything.
    """

    __module__ = "geru"
    __slots__ = ()

    def _then(self, step: str, *operands: Any) -> "Epilogue":
        if self._steps.endswith(" quantize"):
            raise ValueError(f"quantize must be the last step; put {step.partition('_')[0]} before it")
        if self._steps.count(" ") == MAX_STEPS:
            raise ValueError(f"an epilogue has at most {MAX_STEPS} steps; apply the rest in a second call")
        longer = Epilogue()
        longer._steps, longer._operands = f"{self._steps} {step}", self._operands + operands
        return longer

    def scale(self, s: Any) -> "Epilogue":
        """`v * s`."""
        return self._then("scale", s)

    def bias(self, b: Any) -> "Epilogue":
        """`v + b`. A 1-D bias has one value per column."""
        return self._then("bias", b)

    def residual(self, r: Any) -> "Epilogue":
        """`v + r`."""
        return self._then("residual", r)

    def relu(self) -> "Epilogue":
        """`max(v, 0)`. NaN stays NaN, here and in every other step but `quantize` to int8."""
        return self._then("relu")

    def gelu(self, approximate: Literal["none", "tanh"] = "none") -> "Epilogue":
        """As in torch, where "tanh" picks the tanh form, except that -Inf gives 0."""
        if approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
        return self._then("gelu" if approximate == "none" else "gelu_tanh")

    def silu(self) -> "Epilogue":
        """`v * sigmoid(v)`, and 0 at -Inf."""
        return self._then("silu")

    def tanh(self) -> "Epilogue":
        """`tanh(v)`."""
        return self._then("tanh")

    def clamp(self, low: float | None = None, high: float | None = None) -> "Epilogue":
        """`v`, held between two numbers. None leaves that side open."""
        return self._then("clamp", *bounds_of_clamp(low, high))

    def reduce(self, op: Literal["sum", "mean", "max", "min"], out: Any) -> "Epilogue":
        """Leave `v` as it is, and write `op` of each of its rows to `out`, of shape `(..., m)`."""
        if op not in ("sum", "mean", "max", "min"):
            raise ValueError(f"unknown reduction {op!r}; use 'sum', 'mean', 'max' or 'min'")
        return self._then(f"reduce_{op}", out)

    def quantize(self, scale: Any = 1.0) -> "Epilogue":
        """The last step: `v / scale`, rounded and saturated to the type of the call's `out`.

        `scale` is a number, 0-d, or ends in `(1, 1)`, `(m, 1)` or `(1, n)`. Where it and `v` are 0, so is the result.
        """
        return self._then("quantize", scale)

    @property
    def id(self) -> str:
        """Names the steps and their order, whatever the operands, alike in every process."""
        return "-".join(self._steps.split()) or "identity"

    def __repr__(self) -> str:
        operands, text = map(_brief, self._operands), "Epilogue()"
        for step in self._steps.split():
            method, _, option = step.partition("_")
            shown = [f"out={next(operands)}"] if method == "reduce" else [next(operands) for _ in operands_of(step)]
            text += f".{method}({', '.join([repr(option)] * bool(option) + shown)})"
        return text


def _brief(operand: Any) -> str:
    if getattr(operand, "shape", None) is None:
        return repr(operand)
    return f"<{name_of(operand.dtype)} {tuple(operand.shape)}>"
