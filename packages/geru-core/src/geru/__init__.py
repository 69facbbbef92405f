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


def __getattr__(name: str) -> str:
    """`__version__` is looked up on demand, as importlib.metadata would add half to the time of `import geru`."""
    if name != "__version__":
        raise AttributeError(f"module 'geru' has no attribute {name!r}")
    from importlib.metadata import version

    return version("geru-core")
