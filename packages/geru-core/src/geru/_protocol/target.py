"""The facts about a device that decide the shape of a launch."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """What the scheduler may assume of a device. The defaults are CUDA's.

    Attributes:
        warp: The threads that run in step. A block has a whole number of warps.
        max_threads: The most threads that a block may have. It is at least 256.
        max_blocks: The most blocks that a launch may have, up to 2³⁰ − 1.
        max_offset: "tiles" and "flat" index with integers of 32 bits, so a call is cut into launches in which every
            offset is below this. It is at most 2³⁰, which leaves room for the two parts of a complex number.
        prefetch_bytes: How far ahead a slow block asks the L2 cache for the matrix, or 0 for not at all.
        processors: How many multiprocessors it has, or 0 if that is unknown. `KernelBackend` asks the arrays' library.
        shared_bytes: The shared memory of one multiprocessor.
        tensor_types: The real types that the backend multiplies on tensor cores.
        tensor_rows: The rows of the largest result that it can get from one instruction there: 16, or 64.
        window_warps: The warps of a block that suit the backend's walk "windows", or 0 if it is not to be used.
        stacks: Whether the backend's walk "lines" takes a `Variant.stack` above 1.
        fits_tiles: Whether its walks "lines" and "tokens" take any `Variant.vector` and `Variant.unroll`, and not only
            powers of two, and stacks that may be `interleaved`. The order of a sum must then follow from the number of
            threads that share the line, and from nothing else. A looped variant may then have an `ahead` too.
    """

    warp: int = 32
    max_threads: int = 512
    max_blocks: int = (1 << 30) - 1
    max_offset: int = 1 << 30
    prefetch_bytes: int = 0
    processors: int = 0
    shared_bytes: int = 64 << 10
    tensor_types: frozenset[str] = frozenset()
    tensor_rows: int = 16
    window_warps: int = 0
    stacks: bool = False
    fits_tiles: bool = False
