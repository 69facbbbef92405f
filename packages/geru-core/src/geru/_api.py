"""The calls: three spellings of the update, and the recurrent step."""

from typing import Any, TypeVar

from geru._calls import step_call, step_result, update_call
from geru._dispatch import run, shared_calls, update
from geru._epilogue import Epilogue

Array = TypeVar("Array")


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
        update(shared_calls, "geru", A, x, y, alpha, beta, out, backend)
    else:
        run(shared_calls, *update_call("geru", A, x, y, alpha, beta, out, epilogue), backend)
    return A if out is None else out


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
        update(shared_calls, "gerc", A, x, y, alpha, beta, out, backend)
    else:
        run(shared_calls, *update_call("gerc", A, x, y, alpha, beta, out, epilogue), backend)
    return A if out is None else out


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
        update(shared_calls, "ger", A, x, y, alpha, beta, out, backend)
    else:
        run(shared_calls, *update_call("ger", A, x, y, alpha, beta, out, epilogue), backend)
    return A if out is None else out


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
    run(shared_calls, recipe, operands, backend)
    return step_result(operands, query, index)
