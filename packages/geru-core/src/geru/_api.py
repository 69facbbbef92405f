"""The three spellings of the update."""

from typing import Any, TypeVar

from geru._dispatch import shared_calls, update

Array = TypeVar("Array")


def geru(
    A: Array,
    x: Array,
    y: Array,
    alpha: Any = 1.0,
    *,
    beta: Any = 1.0,
    out: Array | None = None,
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
        backend: A name from `backends()`. By default, that of `use`, else `GERU_BACKEND`, else the best.

    Raises:
        TypeError, ValueError: An argument is wrong. Nothing was written.
        Unsupported, BackendUnavailable: The named backend cannot run the call.
    """
    return update(shared_calls, "geru", A, x, y, alpha, beta, out, backend)


def gerc(
    A: Array,
    x: Array,
    y: Array,
    alpha: Any = 1.0,
    *,
    beta: Any = 1.0,
    out: Array | None = None,
    backend: str | None = None,
) -> Array:
    """`geru` with `y` conjugated: `beta*A + alpha * x yᴴ`."""
    return update(shared_calls, "gerc", A, x, y, alpha, beta, out, backend)


def ger(
    A: Array,
    x: Array,
    y: Array,
    alpha: Any = 1.0,
    *,
    beta: Any = 1.0,
    out: Array | None = None,
    backend: str | None = None,
) -> Array:
    """`geru` under its BLAS name for real types. Complex input is a TypeError."""
    return update(shared_calls, "ger", A, x, y, alpha, beta, out, backend)


def name_of(op: object) -> str:
    if op not in (geru, gerc, ger):
        raise TypeError(f"op must be geru.geru, geru.gerc or geru.ger, not {op!r}")
    return op.__name__
