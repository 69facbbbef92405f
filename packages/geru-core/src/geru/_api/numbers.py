"""The arguments of epilogues and lazy values that must be plain numbers. torch.compile traces this code."""

import math
from typing import Any

from geru._runtime.validate import as_number


def real_number(name: str, value: Any, or_else: str = "") -> float:
    number = value if isinstance(value, int | float) else as_number(name, value)
    if not isinstance(number, int | float):
        raise TypeError(f"{name} must be a real number{or_else}, not {type(value).__name__}")
    return number


def bounds_of_clamp(low: Any, high: Any) -> tuple[float, float]:
    low = -math.inf if low is None else real_number("low", low, " or None")
    high = math.inf if high is None else real_number("high", high, " or None")
    if not low <= high:
        raise ValueError(f"clamp needs low <= high, but low is {low} and high is {high}")
    return low, high
