"""The rank-1 update, `A += alpha * x yᵀ`, for NumPy, torch and CuPy arrays."""

from geru import reference
from geru._api.calls import ger, gerc, geru, her, her2, rank_k, scan, step, syr, syr2
from geru._api.deferred import Deferred
from geru._api.epilogue import Epilogue
from geru._api.lazy import Lazy, lazy
from geru._api.plan import Plan, plan
from geru._api.tune import tune
from geru._base.errors import BackendUnavailable, Error, Unsupported
from geru._runtime.choice import use
from geru._runtime.registry import backends

__all__ = [
    "BackendUnavailable",
    "Deferred",
    "Epilogue",
    "Error",
    "Lazy",
    "Plan",
    "Unsupported",
    "backends",
    "ger",
    "gerc",
    "geru",
    "her",
    "her2",
    "lazy",
    "plan",
    "rank_k",
    "reference",
    "scan",
    "step",
    "syr",
    "syr2",
    "tune",
    "use",
]


def __getattr__(name: str) -> str:
    """`__version__` is looked up on demand, as importlib.metadata would add half to the time of `import geru`."""
    if name != "__version__":
        raise AttributeError(f"module 'geru' has no attribute {name!r}")
    from importlib.metadata import version

    return version("geru-core")
