"""What the project's backends have in common, for any backend to build on.

A GPU backend subclasses `KernelBackend` and writes the walks that `Variant` describes. A backend made of
array operations hands `sweeper` a table of them. One with loops of its own takes their arithmetic from `program_of`.
"""

from geru._math.program import Program
from geru._math.tape import Formula
from geru._ops.problem import program_of
from geru._protocol.target import Target
from geru._schedule.blocks import blocks
from geru._schedule.memory import check_memory
from geru._schedule.sweep import sweep, sweeper
from geru._schedule.variant import Factor, Geometry, Product, Slot, Tokens, Variant, Window
from geru.toolkit._backend import Kernel, KernelBackend, overlaps_launches

__all__ = [
    "Factor",
    "Formula",
    "Geometry",
    "Kernel",
    "KernelBackend",
    "Product",
    "Program",
    "Slot",
    "Target",
    "Tokens",
    "Variant",
    "Window",
    "blocks",
    "check_memory",
    "overlaps_launches",
    "program_of",
    "sweep",
    "sweeper",
]
