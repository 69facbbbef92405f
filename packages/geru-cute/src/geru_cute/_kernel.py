"""What all kernels share: the launch, control flow, and making tensors and coordinates from the arguments."""

from typing import Any, Generic, TypeVar

import cutlass
from cutlass import Boolean, Int32, Int64, cute

import geru
from geru.toolkit import KernelSpec, TensorSpec, supports_pdl

WARP = 32

Spec = TypeVar("Spec", bound=KernelSpec)


def unravel(number: Int32, divisors: Any) -> tuple[Int32, ...]:
    """Like `cute.idx2crd`, but each division is a multiply and a shift. A real one takes some twenty instructions."""
    coordinates = []
    for size, multiplier, shift in divisors[:-1]:
        quotient = Int32((Int64(number) * Int64(multiplier)) >> Int64(shift))
        coordinates.append(number - quotient * size)
        number = quotient
    return (*coordinates, number)


def unknown_strides(spec: KernelSpec) -> list[tuple[int, int]]:
    """The `(operand, axis)` of each stride that is not known to be 0 or 1. Every argument adds to a launch's cost."""
    known = [(k, 0) for k, operand in enumerate(spec.tensors) if operand.alignment or operand.has_unit_stride]
    return [(k, axis) for k, operand in enumerate(spec.tensors) for axis in operand.axes if (k, axis) not in known]


def _has_card() -> bool:
    """`geru.backends` would say too, but it waits for every other backend to look for its devices."""
    try:
        with geru.use("cute"):
            return True
    except geru.BackendUnavailable:
        return False


def occupancy_hint(spec: KernelSpec) -> int:
    """Blocks on an SM, and at least 1. With no hint, ptxas saves registers by delaying loads, which is slower."""
    # DSL 4.3.5 asks the driver about a larger hint, so a compilation with no GPU goes without.
    return spec.min_blocks_per_sm if spec.min_blocks_per_sm and _has_card() else 1


@cute.jit
def when(condition: Boolean, body: cutlass.Constexpr) -> None:
    """A branch in the generated code."""
    if condition:
        body()


@cute.jit
def either(condition: Boolean, body: cutlass.Constexpr, otherwise: cutlass.Constexpr) -> None:
    if condition:
        body()
    else:
        otherwise()


@cute.jit
def repeat(count: Int32, body: cutlass.Constexpr) -> None:
    """A loop in the kernel, not unrolled."""
    for k in cutlass.range(count, unroll=1):
        body(k)


class BaseKernel(Generic[Spec]):
    """The device code for one spec, and the host code that launches it.

    A subclass defines `kernel(arguments, bounds, divisors, strides)`. The arguments are the operands, and the strides
    are those that `unknown_strides` lists. The family's spec says what the bounds and the divisors are.
    """

    kernel: Any

    def __init__(self, spec: Spec, architecture: str) -> None:
        self.spec, self.uses_pdl = spec, supports_pdl(architecture)

    def wait_for_previous_kernel(self) -> None:
        """Wait for the previous kernel, before any access to memory, and let the next one start up meanwhile."""
        if self.uses_pdl:
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()

    def launch(self, stream: Any, arguments: Any, blocks: Int32, bounds: Any, divisors: Any, strides: Any) -> None:
        def start() -> None:
            self.kernel(arguments, bounds, divisors, strides).launch(
                grid=[blocks, 1, 1],
                block=[self.spec.threads, 1, 1],
                stream=stream,
                min_blocks_per_mp=occupancy_hint(self.spec),
                use_pdl=self.uses_pdl,
            )

        when(blocks > 0, start)  # `Kernel.warm_up` passes no blocks, and CUDA refuses an empty grid

    def tensors(self, arguments: Any, shape: tuple[Any, ...], strides: Any) -> list[Any]:
        """Each array as a tensor of the one shape. A static stride of 0 broadcasts, at no cost."""
        given = dict(zip(unknown_strides(self.spec), map(type(shape[0]), strides), strict=True))

        def tensor(k: int, operand: TensorSpec) -> cute.Tensor:
            steps = [given.get((k, axis), int(axis in operand.axes)) * operand.parts for axis in range(len(shape))]
            return cute.make_tensor(arguments[k], cute.make_layout(shape, stride=tuple(steps)))

        return [tensor(k, operand) if operand.dtype else arguments[k] for k, operand in enumerate(self.spec.tensors)]

    def matrices(self, arguments: Any, size: Any, batch: list[Int64], divisors: Any, strides: Any) -> list[Any]:
        """Each array as a 2-D tensor with 64-bit offsets, for one entry of the batch."""
        tensors = self.tensors(arguments, (*size, *(Int64(count) for count, _, _ in divisors[2:])), strides)
        return [
            tensor[(None, None, *batch)] if operand.dtype and batch else tensor
            for tensor, operand in zip(tensors, self.spec.tensors, strict=True)
        ]
