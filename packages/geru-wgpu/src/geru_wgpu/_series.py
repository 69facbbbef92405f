"""The polynomials behind `exp2` and `erf`. Each has its constant term first."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev


def exp2_series(is_double: bool) -> list[float]:
    """Taylor's series, as far as matters between -1/2 and 1/2."""
    return [math.log(2) ** k / math.factorial(k) for k in range(14 if is_double else 8)]


class ErfcFit(NamedTuple):
    """`erfc(a) * exp(a²)` as a polynomial in `(slope*a - centre) / (a + centre)`, which runs from -1 to 1."""

    #: Beyond this, `erf` rounds to 1.
    end: float
    centre: float
    slope: float
    coefficients: list[float]


@functools.cache
def erfc_fit(is_double: bool) -> ErfcFit:
    end, centre, degree = (6.0, 3.0, 19) if is_double else (4.0, 2.0, 8)
    slope = 1 + 2 * centre / end
    t = chebyshev.chebpts1(400)  # so many that the rounding of the samples averages out
    samples = np.array([math.erfc(a) * math.exp(a * a) for a in centre * (1 + t) / (slope - t)])
    fit = chebyshev.chebfit(t, samples, degree)
    fit += chebyshev.chebfit(t, samples - chebyshev.chebval(t, fit), degree)  # takes out the solver's own error
    return ErfcFit(end, centre, slope, chebyshev.cheb2poly(fit).tolist())
