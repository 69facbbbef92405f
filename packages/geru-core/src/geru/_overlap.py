"""Whether arrays share memory, judged from addresses and strides alone."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from geru._bounded import Bounded
from geru._problem import ROLES, Operand, Problem

# Steps that NumPy's exact solver may take. Slices of one array need a handful.
_MAX_WORK = 100_000


def elements_are_distinct(operand: Operand) -> bool:
    """Whether each axis steps over everything that the finer axes reach."""
    if 0 in operand.shape:
        return True
    reach = 0
    for stride, size in sorted(zip(map(abs, operand.strides), operand.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def window(operand: Operand, target: Operand) -> tuple[int, int]:
    """The open interval of `operand's address - target's address` in which their byte ranges meet."""
    if 0 in operand.shape or 0 in target.shape:
        return 0, 0
    low, high = (edge * operand.itemsize for edge in operand.span)
    target_low, target_high = (edge * target.itemsize for edge in target.span)
    return target_low - high, target_high - low


def _phantom(operand: Operand, address: int) -> Any:
    """A NumPy array with this layout at an address that is never read."""
    interface = {
        "version": 3,
        "shape": operand.shape,
        "strides": tuple(stride * operand.itemsize for stride in operand.strides),
        "typestr": f"|V{operand.itemsize}",
        "data": (address, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def may_share(operand: Operand, target: Operand, distance: int) -> bool:
    """Whether an element of one lies in an element of the other. Interleaved views share nothing."""
    origin = 1 << 60
    try:
        return np.shares_memory(_phantom(operand, origin + distance), _phantom(target, origin), _MAX_WORK)
    except np.exceptions.TooHardError:
        return True


class Aliasing:
    """The aliasing rule for one problem. Addresses change from call to call, so it runs on each."""

    def __init__(self, problem: Problem) -> None:
        self._out = problem.out
        self._watched = [
            (position, operand, *window(operand, problem.out))
            for position, operand in enumerate(problem.operands[:-1])
            # Meta tensors have no memory, and all claim the address 0.
            if operand is not None and problem.device.kind != "meta" and (position or "out" in problem.features)
        ]
        self._verdicts: Bounded[tuple[int, int], bool] = Bounded(64)

    def inputs_to_copy(self, addresses: tuple[Any, ...]) -> list[int]:
        """The positions of the inputs that the launch would overwrite before it has read them."""
        clashes = []
        for position, operand, low, high in self._watched:
            distance = addresses[position] - addresses[-1]
            if not low < distance < high:
                continue
            is_matrix = ROLES[position] == "a"
            if is_matrix and distance == 0 and operand.strides == self._out.strides:
                continue
            shares = self._verdicts.get((position, distance))
            if shares is None:
                shares = self._verdicts.put((position, distance), may_share(operand, self._out, distance))
            if shares and is_matrix:
                raise ValueError("out overlaps A without being exactly A; pass A.copy(), or a separate out")
            if shares:
                clashes.append(position)
        return clashes
