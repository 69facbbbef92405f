"""Layout analysis, done once here for every backend.

A GPU backend subclasses `KernelBackend` and writes the two kernels that `Variant` describes. A backend
made of array operations takes `blocks` to bound its temporaries.
"""

from geru.layout._backend import Kernel, KernelBackend
from geru.layout._blocks import blocks
from geru.layout._variant import Element, Geometry, Variant

__all__ = ["Element", "Geometry", "Kernel", "KernelBackend", "Variant", "blocks"]
