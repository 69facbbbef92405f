"""An operand of a call, described without its memory. torch is imported only when a tensor is made."""

from dataclasses import dataclass
from typing import Any, Literal

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Where the elements of an array lie. A line is a run along the innermost axis, and distances count elements."""

    #: "batch" puts the batch axes innermost.
    order: Literal["row", "column", "batch"] = "row"
    #: The unused elements after each line.
    padding: int = 0
    #: How far the first element is from an aligned address.
    offset: int = 0
    #: The distance between neighbours in a line.
    stride: int = 1

    def __str__(self) -> str:
        words = [{"row": "row-major", "column": "column-major", "batch": "batch innermost"}[self.order]]
        words += [f"padded by {self.padding}"] * bool(self.padding)
        words += [f"offset by {self.offset}"] * bool(self.offset)
        words += [f"with stride {self.stride}"] * (self.stride > 1)
        return " ".join(words)

    def strides(self, shape: Shape, own_axes: int) -> Shape:
        """The last `own_axes` of the shape are those of one matrix or vector, and the others are the batch."""
        axes = list(range(len(shape)))
        batch, own = axes[: len(shape) - own_axes], axes[len(shape) - own_axes :]
        outermost_first = {"row": batch + own, "column": batch + own[::-1], "batch": own + batch}[self.order]
        strides, stride, padding = {}, self.stride, self.padding
        for axis in reversed(outermost_first):
            strides[axis] = stride
            stride, padding = stride * shape[axis] + padding, 0
        return tuple(strides[axis] for axis in axes)


DENSE = Layout()


@dataclass(frozen=True)
class Operand:
    shape: Shape
    dtype: str
    layout: Layout = DENSE
    #: 2 for matrices, and 1 for vectors.
    own_axes: int = 1
    #: "unit" vectors have norm 1, "fractions" lie between a half and 1, "logarithms" are those of fractions, and
    #: "slots" are a permutation.
    values: Literal["normal", "unit", "fractions", "logarithms", "slots"] = "normal"
    is_read: bool = True
    is_written: bool = False

    @property
    def strides(self) -> Shape:
        return self.layout.strides(self.shape, self.own_axes)

    def empty(self, device: str) -> Any:
        """A tensor whose memory has not been touched."""
        import torch

        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(self.layout.offset + last + 1, dtype=getattr(torch, self.dtype), device=device)
        # Detached, so that torch.compile sees a tensor of its own and not a view of another.
        return memory.as_strided(self.shape, self.strides, self.layout.offset).detach()

    def random(self, device: str) -> Any:
        """A tensor of random values, with more of them in the gaps between its elements."""
        import torch

        tensor = self.empty(device)
        memory = memory_of(tensor)
        if self.values == "slots":
            tensor.copy_(torch.randperm(len(tensor), device=device))
        elif self.values == "fractions":
            memory.uniform_(0.5, 1)
        elif self.values == "logarithms":
            memory.uniform_(0.5, 1).log_()
        elif self.dtype.startswith("float8"):  # torch draws no numbers of this type
            memory.copy_(torch.randn(len(memory), device=device))
        else:
            memory.normal_()
        if self.values == "unit":
            tensor /= torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)
        return tensor


def memory_of(tensor: Any) -> Any:
    """All of a tensor's storage, as a vector."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
