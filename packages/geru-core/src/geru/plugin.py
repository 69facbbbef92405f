"""The names that a backend or an array adapter is written against."""

from geru._api.engine_slots import takes_engine_slots
from geru._api.views import call_on_views
from geru._base.disk import cached
from geru._base.interrupts import uninterrupted
from geru._base.symbolic import computed, example, is_symbolic, maximum, minimum, perform
from geru._ops.engine_slots import EngineSlots
from geru._ops.operation import Role
from geru._ops.problem import Device, Operand, Problem
from geru._protocol.adapter import Adapter, ArrayInfo, Guard, guards_on
from geru._protocol.backend import Backend, Compiled, Config, Launch
from geru._runtime.dispatch import replay
from geru._runtime.remedies import install_command
from geru._runtime.traced import Recipe

__all__ = [
    "Adapter",
    "ArrayInfo",
    "Backend",
    "Compiled",
    "Config",
    "Device",
    "EngineSlots",
    "Guard",
    "Launch",
    "Operand",
    "Problem",
    "Recipe",
    "Role",
    "cached",
    "call_on_views",
    "computed",
    "example",
    "guards_on",
    "install_command",
    "is_symbolic",
    "maximum",
    "minimum",
    "perform",
    "replay",
    "takes_engine_slots",
    "uninterrupted",
]
