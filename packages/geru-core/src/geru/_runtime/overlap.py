"""Whether arrays share memory, judged from addresses and strides alone."""

from collections.abc import Sequence
from itertools import dropwhile
from types import SimpleNamespace
from typing import Any

import numpy as np

from geru._base.bounded import Bounded
from geru._ops.problem import Operand, Problem
from geru._ops.recipe import OUT, A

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
        first, second = _phantom(operand, origin + distance), _phantom(target, origin)
        return np.shares_memory(first, second, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


class Aliasing:
    """The aliasing rule for one problem. Addresses change from call to call, so it runs on each."""

    def __init__(self, problem: Problem) -> None:
        self._roles = roles = problem.roles
        self._arrays = arrays = {k: operand for k, operand in enumerate(problem.operands) if operand}
        # In place, A is watched as `out`. Meta tensors have no memory, and all claim the address 0.
        watched = [k for k in arrays if (k != A or "out" in problem.features) and problem.device.kind != "meta"]
        #: (operand, output, low, high): they can only meet if their addresses differ by between low and high.
        self.windows = [
            (k, target, *window(arrays[k], arrays[target]))
            for target in watched
            for k in watched
            if roles[target].written and (k > target or not roles[k].written)
        ]
        self._verdicts: Bounded[tuple[int, int, int], bool] = Bounded(256)

    def inputs_to_copy(self, addresses: Sequence[Any]) -> list[int]:
        """The positions of the inputs that the launch would overwrite before it has read them."""
        clashes = []
        for k, target, low, high in self.windows:
            distance = addresses[k] - addresses[target]
            if low < distance < high:
                clash = self._verdicts.get((k, target, distance))
                if clash is None:
                    clash = self._verdicts.put((k, target, distance), self._judge(k, target, distance))
                if clash:
                    clashes.append(k)
        return clashes

    def _judge(self, k: int, target: int, distance: int) -> bool:
        role, operand, written = self._roles[k], self._arrays[k], self._arrays[target]
        # Each element of an operand that is exactly the matrix is read by the thread that then writes it.
        may_coincide = target == OUT and role.spans == "matrix" and role.name != "decay"
        if may_coincide and distance == 0 and _footprint(operand) == _footprint(written):
            return False
        if not may_share(operand, written, distance):
            return False
        name = self._roles[target].name
        if role.written or (k == A and target != OUT):
            raise ValueError(f"{role.name} overlaps {name}; give each output memory of its own")
        if k == A or (role.spans == "matrix" and len(operand.shape) > 1 and 1 not in operand.shape[-2:]):
            name = "the matrix that is written" if target == OUT and k != A else name
            raise ValueError(f"{role.name} overlaps {name} without being exactly the same; pass a copy of it")
        return True


def _footprint(operand: Operand) -> tuple[Any, ...]:
    """Leading axes of length 1 make no difference to where the elements lie."""
    axes = zip(operand.shape, operand.strides, strict=True)
    return operand.itemsize, *dropwhile(lambda axis: axis[0] == 1, axes)
