"""The plain definitions: out of place, on NumPy, in float64 or complex128.

They share no code with any backend, so that a wrong formula cannot agree with itself.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["ger", "gerc", "geru"]


def _wide(value: ArrayLike) -> NDArray[Any]:
    return np.asarray(value, np.complex128 if np.iscomplexobj(value) else np.float64)


def geru(
    A: ArrayLike, x: ArrayLike, y: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0
) -> NDArray[Any]:
    """`beta*A + alpha * x yᵀ`, where a zero `alpha` or `beta` drops its term, NaN and Inf included."""
    A, x, y = _wide(A), _wide(x)[..., :, None], _wide(y)[..., None, :]
    alpha, beta = _wide(alpha)[..., None, None], _wide(beta)[..., None, None]
    with np.errstate(all="ignore"):
        old = np.where(beta == 0, 0, np.where(beta == 1, A, beta * A))
        return np.where(alpha == 0, old, old + alpha * x * y)


def gerc(
    A: ArrayLike, x: ArrayLike, y: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0
) -> NDArray[Any]:
    """`geru` with `y` conjugated."""
    return geru(A, x, _wide(y).conj(), alpha, beta=beta)


def ger(
    A: ArrayLike, x: ArrayLike, y: ArrayLike, alpha: ArrayLike = 1.0, *, beta: ArrayLike = 1.0
) -> NDArray[Any]:
    """`geru` for real types."""
    if any(map(np.iscomplexobj, (A, x, y, alpha, beta))):
        raise TypeError("ger is for real types; use geru, or gerc to conjugate y")
    return geru(A, x, y, alpha, beta=beta)
