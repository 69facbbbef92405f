"""From the arguments of a public call to a recipe and its operands."""

from typing import Any

from geru._api.epilogue import Epilogue
from geru._runtime.validate import FRESH


def update_call(
    op: str, A: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any, epilogue: Epilogue | None
) -> tuple[str, list[Any]]:
    if epilogue is None:
        return op, [A, x, y, alpha, beta, out]
    if not isinstance(epilogue, Epilogue):
        raise TypeError(f"epilogue must be a geru.Epilogue or None, not {type(epilogue).__name__}")
    return op + epilogue._steps, [A, x, y, alpha, beta, out, *epilogue._operands]


def step_call(
    S: Any, x: Any, y: Any, alpha: Any, decay: Any, probe: Any, query: Any, index: Any, out: Any
) -> tuple[str, list[Any]]:
    recipe, operands = "step", [S, x, y, alpha, 1.0 if decay is None else decay, None]
    if probe is not None:
        recipe += " probe"
        operands.append(probe)
    if query is not None:
        recipe += " query"
        operands += [query, FRESH if out is None else out]
    elif out is not None:
        raise ValueError("out is for the result of a query; pass query too, or drop out")
    if index is not None:
        recipe += " index"
        operands.append(index)
    return recipe, operands
