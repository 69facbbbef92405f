"""A call's sizes, and how each of its operands lies in memory along them. Any of these numbers may be symbolic."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from geru._base.positions import OUT, A
from geru._base.symbolic import maximum
from geru._base.types import ITEMSIZES
from geru._kernels.sizes import VECTOR_BYTES, ceil_div, common_vector
from geru._kernels.specs import TensorSpec
from geru._ops.recipe import Shape

#: A smaller call takes about as long as a launch or two. It is worth neither an extra one, nor a kernel of its own.
LARGE_BYTES = 8 << 20


class Tensor(NamedTuple):
    """One operand of a kernel. With no `dtype` it is a number."""

    #: Picks its address or its value from the arguments of the backend's launch.
    pick: Callable[[Sequence[Any]], Any]
    #: In elements, on each axis of the space. They are 0 where it is broadcast.
    strides: Shape
    dtype: str | None = None
    #: Where its first element lies: modulo 16 bytes, and in bytes from that address.
    misalignment: int = 0
    offset: int = 0
    is_empty: bool = False

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype] if self.dtype else 0

    @property
    def is_complex(self) -> bool:
        return "complex" in str(self.dtype)

    def argument(self, arguments: Sequence[Any]) -> Any:
        return self.pick(arguments) + self.offset if self.dtype else self.pick(arguments)

    def moved(self, axis: int, steps: int) -> "Tensor":
        distance = steps * self.strides[axis] * self.itemsize
        misalignment = (self.misalignment + distance) & (VECTOR_BYTES - 1)
        return self._replace(misalignment=misalignment, offset=self.offset + distance)


def contiguous_strides(shape: Shape, finest_first: Sequence[int]) -> Shape:
    """The strides of a new array whose axes lie in that order. An axis of length 1 has stride 0."""
    strides, count = [0] * len(shape), 1
    for axis in finest_first:
        if shape[axis] > 1:
            strides[axis], count = count, count * shape[axis]
    return tuple(strides)


class Workspace:
    """The temporary arrays of a call. They share one allocation, whose address is the launch's last argument."""

    def __init__(self, used: int = 0) -> None:
        #: The bytes in use, and the most that ever were.
        self.used = self.size = used

    def allocate(self, shape: Shape, finest_first: Sequence[int], dtype: str) -> Tensor:
        tensor = Tensor(operator.itemgetter(-1), contiguous_strides(shape, finest_first), dtype, offset=self.used)
        self.used += ceil_div(maximum(1, math.prod(shape)) * tensor.itemsize, VECTOR_BYTES) * VECTOR_BYTES
        self.size = maximum(self.size, self.used)
        return tensor


class Space(NamedTuple):
    shape: Shape
    tensors: tuple[Tensor, ...]
    #: The positions of the matrices that are read and written.
    matrices: tuple[int, ...] = (A, OUT)

    @property
    def strides(self) -> tuple[Shape, ...]:
        """By operand, and then by axis."""
        return tuple(tensor.strides for tensor in self.tensors)

    @property
    def itemsize(self) -> int:
        """The bytes in an element of the matrix."""
        return self.tensors[A].itemsize

    @property
    def full_vector(self) -> int:
        """How many elements of the matrix fill the widest load."""
        return VECTOR_BYTES // self.itemsize

    @property
    def is_large(self) -> bool:
        return math.prod(self.shape) >= LARGE_BYTES // self.itemsize

    def with_tensor(self, position: int, tensor: Tensor) -> "Space":
        """The position may be the one after the last."""
        return self._replace(tensors=(*self.tensors[:position], tensor, *self.tensors[position + 1 :]))

    def with_size(self, axis: int, size: int) -> "Space":
        shape = list(self.shape)
        shape[axis] = size
        return self._replace(shape=tuple(shape))

    def permuted(self, order: Sequence[int]) -> "Space":
        """With just those axes. The one after the last stands for a new axis of length 1."""
        tensors = (t._replace(strides=tuple((*t.strides, 0)[axis] for axis in order)) for t in self.tensors)
        return self._replace(shape=tuple((*self.shape, 1)[axis] for axis in order), tensors=tuple(tensors))

    def sliced(self, axis: int, start: int, size: int) -> "Space":
        return self.with_size(axis, size)._replace(tensors=tuple(t.moved(axis, start) for t in self.tensors))

    def finest_first(self, position: int) -> list[int]:
        """The axes, by the size of that operand's strides. Those of length 1 come first."""
        strides = self.tensors[position].strides
        return sorted(range(len(self.shape)), key=lambda axis: abs(strides[axis]))

    def widest_vector(self, positions: Sequence[int], most: int = 0, unaligned: bool = False) -> int:
        """How many elements of each of those operands can move together, in every row.

        Vectors start at column 0, or if `unaligned` at the 16-byte boundaries of the matrix. They have up to `most`
        elements, or else fill the widest load. The answer is 0 if an operand's rows are not contiguous.
        """
        vector, matrix = most or self.full_vector, self.tensors[A]
        for tensor in (self.tensors[k] for k in positions):
            if tensor.strides[0] != 1:
                return 0
            leads = [tensor.misalignment // tensor.itemsize, *tensor.strides[1:]]
            if unaligned:
                of_matrix = [matrix.misalignment // matrix.itemsize, *matrix.strides[1:]]
                leads = list(map(operator.sub, leads, of_matrix))
            in_one_load = min(vector, VECTOR_BYTES // tensor.itemsize)
            if (aligned := common_vector(in_one_load, *leads)) < in_one_load:
                vector = aligned
        return vector

    def alignment(self, position: int, vector: int, unaligned: bool = False) -> int:
        """`TensorSpec.alignment`, for vectors of that length."""
        if self.widest_vector([position], vector, unaligned) < vector:
            return 0
        return min(vector * self.tensors[position].itemsize, VECTOR_BYTES)

    def tiled_specs(self, vector: int, vectorized: bool, unaligned: bool = False) -> list[TensorSpec]:
        """The operands of a kernel whose threads each hold a vector along axis 0, in several rows of axis 1."""

        def spec(position: int, tensor: Tensor) -> TensorSpec:
            # An operand is masked along the axes on which it varies. The matrix and an empty array always must be.
            masked = position in self.matrices or tensor.is_empty
            axes = tuple(axis for axis, stride in enumerate(tensor.strides) if axis > 1 or masked or stride)
            # A vector that all rows share is seldom aligned with each of them, and is not worth a second kernel.
            may_be_wide = vectorized and vector > 1 and (1 in axes or not unaligned)
            alignment = self.alignment(position, vector, unaligned) if may_be_wide else 0
            return TensorSpec(tensor.dtype, axes, 0 in axes, 1 in axes, alignment, tensor.strides[0] == 1)

        return [spec(k, tensor) if tensor.dtype else TensorSpec() for k, tensor in enumerate(self.tensors)]
