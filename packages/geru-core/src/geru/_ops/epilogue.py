"""Epilogues: steps that an operation runs on its result. `_ir/steps.py` has their arithmetic."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from geru._base.positions import OUT
from geru._base.types import QUANTIZED
from geru._ir.functions import saturated
from geru._ir.lowering import Lowering
from geru._ir.steps import STEPS, operands_of
from geru._ir.tape import Value
from geru._ops.operation import Call, Parameter, Parts

_REDUCTIONS = {f"reduce_{how}": how for how in ("sum", "mean", "max", "min")}
_IF_COMPLEX = "an epilogue is for real types but {name} is {dtype}; drop it or make {name} real"


class Chain:
    """What `geru.Epilogue` builds."""

    __slots__ = ("_operands", "_steps")

    def __init__(self) -> None:
        #: What the chain adds to a recipe: a space and a name for each step.
        self._steps = ""
        self._operands: tuple[Any, ...] = ()


def appended(recipe: str, backend: str | None, operands: tuple[Any, ...], epilogue: Chain | None) -> Call:
    """The call, with the steps and the operands of its epilogue."""
    if epilogue is None:
        return recipe, backend, operands
    if not isinstance(epilogue, Chain):
        raise TypeError(f"epilogue must be a geru.Epilogue or None, not {type(epilogue).__name__}")
    return recipe + epilogue._steps, backend, (*operands, *epilogue._operands)


def _parameters_of(step: str) -> list[Parameter]:
    if how := _REDUCTIONS.get(step):
        name = f"the out of reduce({how!r})"
        return [Parameter(name, ("m",), written=True, sums_rows=True, needs_elements=how in ("max", "min"))]
    return [
        Parameter(f"the {name} of {step}()", ("m", "n"), may_be_number=True, scale=name * (step == "quantize"))
        for name in operands_of(step)
    ]


def with_epilogue(own: Sequence[Parameter], steps: Parts) -> Sequence[Parameter] | None:
    """An operation's parameters, and then those of the steps. None if these are no epilogue."""
    if not steps:
        return own
    if not set(steps) <= {*STEPS, *_REDUCTIONS} or "quantize" in steps[:-1]:
        return None
    found = [*own, *(parameter for step in steps for parameter in _parameters_of(step))]
    if steps[-1] == "quantize":
        found[OUT] = replace(found[OUT], types=tuple(QUANTIZED), required_by="quantize")
    return [replace(parameter, if_complex=_IF_COMPLEX) for parameter in found]


def lower(call: Lowering, steps: Parts, v: Value) -> Value:
    positions, dtype = iter(range(OUT + 1, len(call.operands))), str(call.operands[OUT].dtype)
    for step in steps:
        if step in _REDUCTIONS:
            call.write_row(next(positions), call.reduce(_REDUCTIONS[step], v, None))
        else:
            v = STEPS[step](v, *(call.read(next(positions)) for _ in operands_of(step)))
        # A kernel's conversion to float8 saturates by itself.
        if step == "quantize" and not (call.for_kernel and dtype.startswith("float8")):
            v = saturated(v, dtype)
    return v
