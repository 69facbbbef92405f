"""The names that a backend or an array adapter is written against."""

from geru._disk import cached
from geru._dispatch import replay
from geru._problem import Device, Operand, Problem
from geru._protocol import Adapter, ArrayInfo, Backend, Compiled, Config, Launch
from geru._recipe import Role
from geru._traced import Recipe

__all__ = [
    "Adapter",
    "ArrayInfo",
    "Backend",
    "Compiled",
    "Config",
    "Device",
    "Launch",
    "Operand",
    "Problem",
    "Recipe",
    "Role",
    "cached",
    "replay",
]
