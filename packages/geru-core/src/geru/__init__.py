"""The rank-1 update, `A += alpha * x yᵀ`, for NumPy, torch and CuPy arrays."""

from geru import reference
from geru._api import ger, gerc, geru, step
from geru._choice import use
from geru._epilogue import Epilogue
from geru._errors import BackendUnavailable, Error, Unsupported
from geru._plan import Plan, plan
from geru._registry import backends
from geru._tune import tune

__all__ = [
    "BackendUnavailable",
    "Epilogue",
    "Error",
    "Plan",
    "Unsupported",
    "backends",
    "ger",
    "gerc",
    "geru",
    "plan",
    "reference",
    "step",
    "tune",
    "use",
]
