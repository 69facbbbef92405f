"""The public calls. Each comes down to a recipe and its operands.

The update, rank k, the step and the scan are written out, which spares a warm call some tenths of a microsecond.
`public_call` makes the same of any other operation.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

from geru._api.epilogue import Epilogue
from geru._api.lazy import Lazy
from geru._ops import symmetric
from geru._ops.operation import OPERATIONS, Call, Operation
from geru._ops.rank_k import RANK_K, rank_k_arguments
from geru._ops.scan import SCAN, scan_arguments
from geru._ops.step import STEP, flattened, plain_operands
from geru._ops.update import GER, GERC, GERU, Update
from geru._runtime.dispatch import call

Array = TypeVar("Array")
Arguments = ParamSpec("Arguments")


def public_call(arguments: Callable[Arguments, Call]) -> Callable[Arguments, Any]:
    """With the name, signature and docstring of an operation's `arguments`. It returns the call's last output."""

    @functools.wraps(arguments)
    def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        return call(*arguments(*args, **kwargs))

    OPERATION_OF[function] = OPERATIONS[arguments.__name__]
    function.__module__ = "geru"
    function.__signature__ = inspect.signature(arguments).replace(return_annotation=Any)  # type: ignore[attr-defined]
    return function


def _fused(
    update: Update, backend: str | None, A: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any, epilogue: Epilogue
) -> Any:
    recipe, _, operands = update.arguments(A, x, y, alpha, beta=beta, out=out, epilogue=epilogue)
    call(recipe, backend, operands)
    return A if out is None else out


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
    return _fused(GERU, backend, A, x, y, alpha, beta, out, epilogue)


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
    return _fused(GERC, backend, A, x, y, alpha, beta, out, epilogue)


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
    return _fused(GER, backend, A, x, y, alpha, beta, out, epilogue)


def rank_k(
    A: Array,
    X: Array,
    Y: Array,
    alpha: Any = 1.0,
    *,
    beta: Any = 1.0,
    conjugate: bool = False,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
    backend: str | None = None,
) -> Array:
    """Write `beta*A + alpha * X Yᵀ` into `A`, or into `out`, and return what was written.

    That is k updates for one pass over `A`, rounded once. The other arguments are as in `geru`.

    Args:
        X: `(..., m, k)`, with any strides. A `k` of 0 drops the term.
        Y: `(..., n, k)`, likewise. For a matrix `U` of shape `(k, n)`, pass `U.mT`.
        conjugate: Whether to take `X Yᴴ`.
    """
    recipe, _, operands = rank_k_arguments(A, X, Y, alpha, beta=beta, conjugate=conjugate, out=out, epilogue=epilogue)
    call(recipe, backend, operands)
    return A if out is None else out


def step(
    S: Array,
    x: Array | Lazy,
    y: Array | Lazy,
    alpha: Any = 1.0,
    *,
    decay: Any = None,
    probe: Array | Lazy | None = None,
    query: Array | Lazy | None = None,
    skip: Any = None,
    gate: Any = None,
    index: Array | None = None,
    store: Array | Literal[False] | None = None,
    out: Array | None = None,
    backend: str | None = None,
) -> Array | None:
    """One step of a linear recurrence, in one pass over the state `S`, which is updated in place.

        T = decay * S[index]
        T += alpha * outer(x - T @ probe, y)
        S[index] = T
        return (T @ query + skip) * gate

    On a real state, each of the arguments from `x` to `gate` may be a `Lazy` value.

    Args:
        S: `(..., m, n)`. It, `x`, `y`, `alpha` and `backend` are as in `geru`.
        decay: A number, a 0-d array, or one that ends in `(1, 1)`, `(m, 1)`, `(1, n)` or `(m, n)`. Zero clears the
            state.
        probe: `(..., n)`. Without it, plain `x` is used.
        query: `(..., n)`. Without it, the result is None.
        skip, gate: Numbers, or arrays that broadcast to the result. They need a `query`.
        index: An int32 or int64 vector of slots on the first batch axis of `S`. The other operands then
            have `len(index)` on that axis. An entry outside the pool touches no state, and outputs zeros.
        store: Where the new state goes. None is where it was read, and False is nowhere. A vector like `index`, which
            it needs, names other slots; an entry outside the pool is not written.
        out: `(..., m)`, for the result. By default that is new, of the type of `x`, or of `S` if complex. A lazy `x`
            has the arithmetic type.
    """
    recipe, operands = plain_operands("step", S, x, y, alpha, decay, probe, query, skip, gate, index, store, out)
    result = call(flattened(recipe, operands), backend, operands)
    return None if query is None else result


def scan(
    S: Array,
    x: Array | Lazy,
    y: Array | Lazy,
    alpha: Any = 1.0,
    *,
    decay: Any = None,
    probe: Array | Lazy | None = None,
    query: Array | Lazy | None = None,
    skip: Any = None,
    gate: Any = None,
    index: Array | None = None,
    store: Array | Literal[False] | None = None,
    offsets: Array | None = None,
    out: Array | None = None,
    backend: str | None = None,
) -> Array | None:
    """`step` for each of N tokens in turn, with the state unrounded in between. Returns every token's output.

    The token axis comes first. The other arguments are as in `step`, and broadcast to the batch shape `(N, ...)`.

    Args:
        x: `(N, ..., m)`, with as many axes as `S`. Pass a `[B, N, H, V]` tensor as a transposed view.
        store: None writes the last state where the first was read, and False writes nothing. An int32 or int64 array
            `(N, B)`, or packed `(N,)`, needs `index`. It names a slot for the state after each token; one outside the
            pool is not written.
        offsets: B + 1 bounds that never fall, for B packed sequences. The token axis then takes the place of the first
            batch axis, and entry `b` owns the tokens `offsets[b]:offsets[b + 1]`. Other tokens output zeros.
        out: `(N, ..., m)`, for the results.
    """
    recipe, _, operands = scan_arguments(
        S, x, y, alpha, decay=decay, probe=probe, query=query, skip=skip, gate=gate, index=index, store=store,
        offsets=offsets, out=out,
    )  # fmt: skip
    result = call(recipe, backend, operands)
    return None if query is None else result


#: Every public call.
OPERATION_OF: dict[Callable[..., Any], Operation] = {
    geru: GERU,
    gerc: GERC,
    ger: GER,
    rank_k: RANK_K,
    step: STEP,
    scan: SCAN,
}

syr = public_call(symmetric.syr)
her = public_call(symmetric.her)
syr2 = public_call(symmetric.syr2)
her2 = public_call(symmetric.her2)
