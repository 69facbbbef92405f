"""The calls: three spellings of the update, and the recurrent step."""

from typing import Any, TypeVar

from geru._api.epilogue import Epilogue
from geru._ops.arguments import step_call, update_call
from geru._ops.recipe import OUT
from geru._runtime.dispatch import call

Array = TypeVar("Array")


def _fused(op: str, backend: str | None, *arguments: Any) -> Any:
    recipe, operands = update_call(op, *arguments)
    call(recipe, backend, operands)
    return operands[0] if operands[OUT] is None else operands[OUT]


def geru(
    A: Array,
    x: Array,
    y: Array,
    alpha: Any = 1.0,
    *,
    beta: Any = 1.0,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
    backend: str | None = None,
) -> Array:
    """Write `beta*A + alpha * x yᵀ` into `A`, or into `out`, and return what was written.

    Args:
        A: `(..., m, n)`, a NumPy array, torch tensor or CuPy array of a floating or complex type,
            with any strides.
        x: `(..., m)`, of the same library and device. Its batch axes broadcast to those of `A`.
        y: `(..., n)`, likewise.
        alpha: A number, or an array on the device of `A` that broadcasts to the batch shape.
            Zero drops the term, NaN and Inf included.
        beta: Likewise.
        out: An array of the shape and type of `A`, to be written instead of it.
        epilogue: Steps to run on the result, in the same pass.
        backend: A name from `backends()`. By default, that of `use`, else `GERU_BACKEND`, else the best.

    Raises:
        TypeError, ValueError: An argument is wrong. Nothing was written.
        Unsupported, BackendUnavailable: The named backend cannot run the call.
    """
    if epilogue is None:
        return call("geru", backend, (A, x, y, alpha, beta, out))
    return _fused("geru", backend, A, x, y, alpha, beta, out, epilogue)


def gerc(
    A: Array,
    x: Array,
    y: Array,
    alpha: Any = 1.0,
    *,
    beta: Any = 1.0,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
    backend: str | None = None,
) -> Array:
    """`geru` with `y` conjugated: `beta*A + alpha * x yᴴ`."""
    if epilogue is None:
        return call("gerc", backend, (A, x, y, alpha, beta, out))
    return _fused("gerc", backend, A, x, y, alpha, beta, out, epilogue)


def ger(
    A: Array,
    x: Array,
    y: Array,
    alpha: Any = 1.0,
    *,
    beta: Any = 1.0,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
    backend: str | None = None,
) -> Array:
    """`geru` under its BLAS name for real types. Complex input is a TypeError."""
    if epilogue is None:
        return call("ger", backend, (A, x, y, alpha, beta, out))
    return _fused("ger", backend, A, x, y, alpha, beta, out, epilogue)


def step(
    S: Array,
    x: Array,
    y: Array,
    alpha: Any = 1.0,
    *,
    decay: Any = None,
    probe: Array | None = None,
    query: Array | None = None,
    index: Array | None = None,
    out: Array | None = None,
    backend: str | None = None,
) -> Array | None:
    """One step of a linear recurrence, in one pass over the state `S`, which is updated in place.

        T = decay * S[index]
        T += alpha * outer(x - T @ probe, y)
        S[index] = T
        return T @ query

    Args:
        S: `(..., m, n)`. It, `x`, `y`, `alpha` and `backend` are as in `geru`.
        decay: A number, a 0-d array, or one that ends in `(1, 1)`, `(m, 1)` or `(1, n)`. Zero clears the state.
        probe: `(..., n)`. Without it, plain `x` is used.
        query: `(..., n)`. Without it, the result is None.
        index: An int32 or int64 vector of slots on the first batch axis of `S`. The other operands then
            have `len(index)` on that axis. An entry outside the pool touches no state, and outputs zeros.
        out: `(..., m)`, for the result. By default that is new, of the type of `x`, or of `S` if complex.
    """
    recipe, operands = step_call(S, x, y, alpha, decay, probe, query, index, out)
    result = call(recipe, backend, operands)
    return None if query is None else result
