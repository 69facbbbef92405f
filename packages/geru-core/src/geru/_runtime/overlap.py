"""Whether arrays share memory, judged from addresses and strides alone."""

import operator
from collections.abc import Sequence
from itertools import dropwhile
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from geru._base.positions import OUT, A
from geru._ops.problem import Operand, Problem
from geru._ops.recipe import Shape, parse
from geru._ops.rules import is_full

# Steps that NumPy's exact solver may take. Slices of one array need a handful.
_MAX_WORK = 100_000
_MAX_VERDICTS = 256
#: The address of a result that is yet to be made, and so is far from every array.
FAR_AWAY = -1 << 62


class _Extent:
    """The bytes that an array with these strides covers, at any shape."""

    def __init__(self, operand: Operand, period: int = 0) -> None:
        """With a period in bytes, the axes whose strides are multiples of it are left out."""
        strides = [stride * operand.itemsize for stride in operand.strides]
        strides = [0 if period and stride % period == 0 else stride for stride in strides]
        self._down, self._up = [min(stride, 0) for stride in strides], [max(stride, 0) for stride in strides]
        self._low, self._high = -sum(self._down), operand.itemsize - sum(self._up)

    def at(self, shape: Sequence[int]) -> tuple[int, int]:
        """The lowest byte and one past the highest, from the first element. The shape is not empty."""
        low = self._low and self._low + sum(map(operator.mul, shape, self._down))
        return low, self._high + sum(map(operator.mul, shape, self._up))


class Pair(NamedTuple):
    """The positions of an operand, and of an output that it must keep clear of."""

    operand: int
    output: int


class Watch:
    """The aliasing rule for one kind of call: which operands to watch, and how to tell that they are apart."""

    def __init__(self, problem: Problem) -> None:
        self.parameters = parameters = parse(problem.recipe).parameters
        self.is_indexed = parse(problem.recipe).is_indexed
        self.arrays = {k: operand for k, operand in enumerate(problem.operands) if operand and 0 not in operand.shape}
        # In place, A is watched as `out`. Meta tensors have no memory, and all claim the address 0.
        watched = [k for k in self.arrays if (k != A or "out" in problem.features) and problem.device.kind != "meta"]
        self.pairs = tuple(
            Pair(k, output)
            for output in watched
            for k in watched
            if parameters[output].written and (k > output or not parameters[k].written)
        )
        self._extents = [(k, _Extent(self.arrays[k])) for k in watched]
        self._folded: dict[Pair, list[tuple[int, _Extent, _Extent]]] = {}

    def limits(self, shapes: Sequence[Any]) -> list[int]:
        """For each pair, a low and a high limit. Its arrays can overlap only if their distance lies between those."""
        spans = {k: extent.at(shapes[k]) for k, extent in self._extents}
        bounds: list[int] = []
        for k, output in self.pairs:
            bounds += spans[output][0] - spans[k][1], spans[output][1] - spans[k][0]
        return bounds

    def interleave(self, pair: Pair, shapes: Sequence[Any], distance: int) -> bool:
        """A quick proof that they share nothing, as for a column beside a block of the same matrix.

        Modulo one of the output's strides, each of the two covers a short range of bytes, and those do not meet.
        """
        if pair not in self._folded:
            operand, output = self.arrays[pair.operand], self.arrays[pair.output]
            periods = sorted({abs(stride) * output.itemsize for stride in output.strides} - {0}, reverse=True)
            self._folded[pair] = [(period, _Extent(operand, period), _Extent(output, period)) for period in periods]
        for period, of_operand, of_output in self._folded[pair]:
            (low, high), (start, end) = of_operand.at(shapes[pair.operand]), of_output.at(shapes[pair.output])
            if end - start <= (distance + low - start) % period <= period - (high - low):
                return True
        return False


class Aliasing:
    """The aliasing rule at one size. Addresses change from call to call, so it runs on each.

    Smaller arrays at the same addresses have only some of the same elements, so what is harmless here is so for them.
    """

    __slots__ = ("_shapes", "_watch", "harmless", "limits")

    def __init__(self, watch: Watch, shapes: Sequence[Shape | None]) -> None:
        self._watch, self._shapes, self.limits = watch, shapes, watch.limits(shapes)
        #: By a pair's number and the distance between its addresses, whether the operand needs no copy.
        self.harmless: dict[tuple[int, int], bool] = {}

    def is_harmless(self, addresses: Sequence[Any]) -> bool:
        """Whether the call is allowed, and needs no copy."""
        try:
            return not self.inputs_to_copy(addresses)
        except ValueError:
            return False

    def inputs_to_copy(self, addresses: Sequence[Any]) -> list[int]:
        """The positions of the inputs that the launch would overwrite before it has read them."""
        clashes, limits = [], self.limits
        for number, pair in enumerate(self._watch.pairs):
            distance = addresses[pair.operand] - addresses[pair.output]
            if limits[2 * number] < distance < limits[2 * number + 1]:
                is_harmless = self.harmless.get((number, distance))
                if is_harmless is None:
                    is_harmless = self._watch.interleave(pair, self._shapes, distance) or self._judge(pair, distance)
                    if len(self.harmless) >= _MAX_VERDICTS:
                        self.harmless.clear()
                    self.harmless[number, distance] = is_harmless
                if not is_harmless:
                    clashes.append(pair.operand)
        return clashes

    def _judge(self, pair: Pair, distance: int) -> bool:
        """True if the operand is harmless, False if it must be copied. Any other overlap is an error."""
        (k, output), parameter = pair, self._watch.parameters[pair.operand]
        operand, written = (_Layout(self._shapes[n] or (), self._watch.arrays[n]) for n in pair)
        is_matrix = parameter.axes == ("m", "n") and (parameter.may_be_full or not parameter.scale)
        # Each element of an operand that is exactly the matrix is read by the thread that then writes it, unless an
        # index sends that thread to another slot.
        is_exact = distance == 0 and operand.footprint() == written.footprint() and not self._watch.is_indexed
        if output == OUT and is_matrix and is_exact:
            return True
        if not _may_share(operand, written, distance):
            return True
        name = self._watch.parameters[output].name
        if parameter.written or (k in (A, OUT) and output != OUT):
            raise ValueError(f"{parameter.name} overlaps {name}; give each output memory of its own")
        if k == A or (is_matrix and is_full(operand.shape)):
            name = "the matrix that is written" if output == OUT and k != A else name
            raise ValueError(f"{parameter.name} overlaps {name} without being exactly the same; pass a copy of it")
        return False


class _Layout(NamedTuple):
    shape: Shape
    #: Only its strides and its type are read.
    like: Operand

    def footprint(self) -> tuple[Any, ...]:
        """Leading axes of length 1 make no difference to where the elements lie."""
        axes = zip(self.shape, self.like.strides, strict=True)
        return self.like.itemsize, *dropwhile(lambda axis: axis[0] == 1, axes)

    def phantom(self, address: int) -> Any:
        """A NumPy array with this layout, at an address that is never read."""
        interface = {
            "version": 3,
            "shape": tuple(self.shape),
            "strides": tuple(stride * self.like.itemsize for stride in self.like.strides),
            "typestr": f"|V{self.like.itemsize}",
            "data": (address, True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def _may_share(operand: _Layout, output: _Layout, distance: int) -> bool:
    """Whether an element of one lies in an element of the other."""
    origin = 1 << 60
    try:
        first, second = operand.phantom(origin + distance), output.phantom(origin)
        return np.shares_memory(first, second, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
