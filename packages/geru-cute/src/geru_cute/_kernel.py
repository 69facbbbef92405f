"""What all kernels share: the launch, and making tensors and coordinates from its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import cutlass
from cutlass import Int32, cute

import geru
from geru.toolkit import DRAFT, KernelSpec, RecurrentSpec, TensorSpec, supports_pdl

WARP = 32

Spec = TypeVar("Spec", bound=KernelSpec)


def unknown_strides(spec: KernelSpec) -> list[tuple[int, int]]:
    """The `(operand, axis)` of each stride that is not known to be 0 or 1. Every argument adds to a launch's cost."""
    known = [(k, 0) for k, operand in enumerate(spec.tensors) if operand.alignment or operand.has_unit_stride]
    if isinstance(spec, RecurrentSpec) and spec.tokens and spec.tokens.deferral:  # a buffer's vectors are contiguous
        at = spec.tokens.deferral.at
        known += [(k, 1 - spec.reduced_axis) for k in (at.pending.xs, (at.new or at.pending).xs, at.row_counts)]
    return [(k, axis) for k, operand in enumerate(spec.tensors) for axis in operand.axes if (k, axis) not in known]


def pending_of(count: Int32) -> Int32:
    """The pending updates in a deferred matrix's count, which is `pending + DRAFT * drafts`."""
    return count & (DRAFT - 1)


def each(operands: Sequence[Any], change: Callable[[cute.Tensor], cute.Tensor]) -> list[Any]:
    """The operands, with that change made to each tensor. Numbers, such as `alpha`, stay as they are."""
    return [change(operand) if isinstance(operand, cute.Tensor) else operand for operand in operands]


class Arguments:
    """What a kernel gets at run time. The docstring of its family's spec says what the bounds and the sizes are."""

    def __init__(self, spec: KernelSpec, *values: tuple[Any, ...]) -> None:
        self.spec, self._values = spec, values
        self._operands, self.bounds, self._strides, self.sizes, self.divisors = values

    def __extract_mlir_values__(self) -> list[Any]:
        """This method and the next let the DSL pass the object to a kernel."""
        return cutlass.extract_mlir_values(self._values)

    def __new_from_mlir_values__(self, values: list[Any]) -> "Arguments":
        return Arguments(self.spec, *cutlass.new_from_mlir_values(self._values, values))

    def coordinates(self, number: Int32) -> list[Int32]:
        """`cute.idx2crd(number, sizes)`, with divisors that the host prepared. `//` would take 20 instructions."""
        coordinates = []
        for divisor in self.divisors:
            number, remainder = divmod(number, divisor)
            coordinates.append(Int32(remainder))
        return [*coordinates, Int32(number)]

    def tensors(self, shape: tuple[Any, ...], is_column_major: bool = False) -> list[Any]:
        """The operands, with each array as a tensor of that shape: `(rows, columns, *batch)`.

        A stride of 0 spreads a vector over the matrix, at no cost. Offsets have the type of the shape's numbers.
        """
        given = dict(zip(unknown_strides(self.spec), map(type(shape[0]), self._strides), strict=True))
        axes = (*((0, 1) if is_column_major else (1, 0)), *range(2, len(shape)))  # core's axis 0 is the finest

        def tensor(k: int, operand: TensorSpec) -> cute.Tensor:
            strides = tuple(given.get((k, axis), int(axis in operand.axes)) for axis in axes)
            return cute.make_tensor(self._operands[k], cute.make_layout(shape, stride=strides))

        return [tensor(k, own) if own.dtype else self._operands[k] for k, own in enumerate(self.spec.tensors)]


class BaseKernel(Generic[Spec]):
    """The device code for one spec, and the host code that launches it. A subclass defines `kernel(args)`."""

    kernel: Any

    def __init__(self, spec: Spec, architecture: str) -> None:
        self.spec, self.uses_pdl = spec, supports_pdl(architecture)

    @cute.jit
    def launch(self, stream: Any, operands: Any, blocks: Int32, bounds: Any, sizes: Any, strides: Any) -> None:
        if blocks > 0:  # `Kernel.warm_up` passes no blocks, and CUDA refuses an empty grid
            divisors = tuple(map(cute.FastDivmodDivisor, sizes[:-1]))
            self.kernel(Arguments(self.spec, operands, bounds, strides, sizes, divisors)).launch(
                grid=[blocks, 1, 1],
                block=[self.spec.threads, 1, 1],
                stream=stream,
                min_blocks_per_mp=occupancy_hint(self.spec),
                use_pdl=self.uses_pdl,
            )

    def wait_for_previous_kernel(self) -> None:
        """Wait for the previous kernel, before any access to memory, and let the next one start up meanwhile."""
        if self.uses_pdl:
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()


def occupancy_hint(spec: KernelSpec) -> int:
    """Blocks on an SM, and at least 1. With no hint, ptxas saves registers by delaying loads, which is slower."""
    # DSL 4.3.5 asks the driver about a larger hint, so a compilation with no GPU goes without.
    return spec.min_blocks_per_sm if spec.min_blocks_per_sm and _has_card() else 1


def _has_card() -> bool:
    """`geru.backends` would say too, but it waits for every other backend to look for its devices."""
    try:
        with geru.use("cute"):
            return True
    except geru.BackendUnavailable:
        return False
