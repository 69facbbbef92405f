"""The aliasing rule: whether arrays share memory, judged from addresses and strides alone."""

from collections.abc import Mapping
from itertools import dropwhile
from types import SimpleNamespace
from typing import Any

import numpy as np

from geru._base.positions import OUT, A
from geru._base.symbolic import computed, is_between
from geru._ops.problem import Operand, Problem
from geru._ops.recipe import parse
from geru._ops.rules import is_full

# Steps that NumPy's exact solver may take. Slices of one array need a handful.
_MAX_WORK = 100_000


def inputs_to_copy(problem: Problem, addresses: Mapping[int, int]) -> set[int]:
    """The positions of the inputs that a launch could overwrite before it has read them. Any other overlap is an error.

    `addresses` has those of the caller's arrays, by position.
    """
    if problem.device.kind == "meta":  # those have no memory, and all claim the address 0
        return set()
    parameters = parse(problem.recipe).parameters
    arrays = {k: o for k, o in enumerate(problem.operands) if o and k in addresses and 0 not in o.shape}
    if "out" not in problem.features:  # in place, the matrix is watched as `out`
        arrays.pop(A, None)
    pairs = [
        (k, output)
        for output in arrays
        for k in arrays
        if parameters[output].written and (k > output or not parameters[k].written)
    ]
    return {
        k
        for k, output in pairs
        if may_overlap(arrays[k], arrays[output], distance := addresses[k] - addresses[output])
        and _needs_a_copy(problem, k, output, distance)
    }


def may_overlap(operand: Operand, output: Operand, distance: int) -> bool:
    """False if they certainly share no byte. `distance` is from the output's first element to the operand's.

    Either their ranges of bytes do not meet, or they do not meet modulo one of the output's strides. The second is so
    for a column beside a block of the same matrix.
    """
    (low, high), (start, end) = _bytes(operand), _bytes(output)
    if not is_between(start - high, distance, end - low):
        return False
    for period in (abs(stride) * output.itemsize for stride in output.strides if abs(stride) > 1):
        (low, high), (start, end) = _bytes(operand, period), _bytes(output, period)
        if is_between(end - start - 1, (distance + low - start) % period, period - (high - low - 1)):
            return False
    return True


def _bytes(operand: Operand, period: int = 0) -> tuple[int, int]:
    """`Operand.span` in bytes. With a period, the axes whose strides are multiples of it are left out."""
    if period:
        size = operand.itemsize
        strides = tuple(0 if _is_multiple(abs(stride) * size, period) else stride for stride in operand.strides)
        operand = Operand(shape=operand.shape, strides=strides, dtype=operand.dtype)
    low, high = operand.span
    return low * operand.itemsize, high * operand.itemsize


def _is_multiple(step: int, period: int) -> bool:
    return step == period or (step > period and step % period == 0)


def _needs_a_copy(problem: Problem, k: int, output: int, distance: int) -> bool:
    """For an operand that may overlap an output. A vector is copied, but a matrix or another output never is."""
    parsed = parse(problem.recipe)
    parameter, name = parsed.parameters[k], parsed.parameters[output].name
    operand, written = (problem.operands[position] for position in (k, output))
    assert operand
    assert written
    is_matrix = parameter.axes == ("m", "n") and (parameter.may_be_full or not parameter.scale)
    # Each element of an operand that is exactly the matrix is read by the thread that then writes it, unless an index
    # sends that thread to another slot.
    if output == OUT and is_matrix and not parsed.is_indexed and distance == 0 and _layout(operand) == _layout(written):
        return False
    if parameter.written or (k in (A, OUT) and output != OUT):
        complaint = f"{parameter.name} overlaps {name}; give each output memory of its own"
    elif k == A or (is_matrix and is_full(operand.shape)):
        name = "the matrix that is written" if output == OUT and k != A else name
        complaint = f"{parameter.name} overlaps {name} without being exactly the same; pass a copy of it"
    else:
        return True
    # The spec refuses only what really overlaps, so a refusal needs the exact answer.
    if computed(_share_an_element, _layout(operand), _layout(written), distance):
        raise ValueError(complaint)
    return False


def _layout(operand: Operand) -> tuple[Any, ...]:
    """Its itemsize, and then each axis's size and stride. Leading axes of length 1 make no difference."""
    return operand.itemsize, *dropwhile(lambda axis: axis[0] == 1, zip(operand.shape, operand.strides, strict=True))


def _share_an_element(first: tuple[Any, ...], second: tuple[Any, ...], distance: int) -> bool:
    def phantom(address: int, itemsize: int, *axes: tuple[int, int]) -> Any:
        """A NumPy array with that layout, at an address that is never read."""
        interface = {
            "version": 3,
            "shape": tuple(size for size, _ in axes),
            "strides": tuple(stride * itemsize for _, stride in axes),
            "typestr": f"|V{itemsize}",
            "data": (address, True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    origin = 1 << 60
    try:
        arrays = phantom(origin + distance, *first), phantom(origin, *second)
        return np.shares_memory(*arrays, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
