"""A program's place in its grid, and the grid's place after the kernel before it."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def unravel(number: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    """Coordinates, finest first. Each division is a multiply and a shift; a real one takes some twenty instructions."""
    coordinates = ()
    for k in tl.static_range(len(divisors) - 1):
        size, multiplier, shift = divisors[k]
        quotient = ((number.to(tl.int64) * multiplier) >> shift).to(tl.int32)
        coordinates += (number - quotient * size,)
        number = quotient
    return coordinates + (number,)


@triton.jit
def unravel_int64(number: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    """`unravel`, for the kernels whose offsets need 64 bits."""
    block, narrow = (), unravel(number, divisors)
    for axis in tl.static_range(len(narrow)):
        block += (narrow[axis].to(tl.int64),)
    return block


@triton.jit
def wait_for_previous_kernel(SPEC: tl.constexpr) -> None:
    """Wait for the previous kernel, before any access to memory, and let the next one start up meanwhile."""
    if SPEC.supports_pdl:
        gdc_wait()
        gdc_launch_dependents()
