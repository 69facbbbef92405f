"""What lets an example run on NumPy arrays, with no torch installed, and also on tensors on any device."""

import sys
from typing import Any

Array = Any


def library_of(array: Array) -> Any:
    """The module `numpy` or `torch`. The examples use only functions that both have."""
    return sys.modules[type(array).__module__]
