"""A factor's way from global memory, through registers, into shared memory. Factors are indexed `(line, k)`."""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from geru.toolkit import Factor, Variant
from geru_cute._memory import GLOBAL
from geru_cute._primitives import PART_TYPES
from geru_cute._walk import when


def _tiled_copy(factor: Factor, dtype: Any, lines: int, depth: int, threads: int) -> tuple[cute.TiledCopy, int]:
    """Neighbouring threads take neighbouring vectors. A small tile has work for only so many threads."""
    finest, other = (depth, lines) if factor.along_depth else (lines, depth)
    abreast = min(threads, finest // factor.vector)
    behind = min(threads // abreast, other)
    if factor.along_depth:
        by_thread, by_value = cute.make_ordered_layout((behind, abreast), order=(1, 0)), (1, factor.vector)
    else:
        by_thread, by_value = cute.make_ordered_layout((abreast, behind), order=(0, 1)), (factor.vector, 1)
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=factor.vector * dtype.width)
    return cute.make_tiled_copy_tv(atom, by_thread, cute.make_layout(by_value)), abreast * behind


class Staged:
    """`load` and `put` are apart so that one tile can be on its way while the one before it is multiplied."""

    def __init__(
        self, v: Variant, factor: Factor, whole: cute.Tensor, shared: list[cute.Tensor], thread: Int32
    ) -> None:
        """`whole` points at the real parts. `shared` has a tile for those, and one for any imaginary parts."""
        self.factor, self.whole = factor, whole
        self.tiler = cute.size(shared[0], mode=[0]), cute.size(shared[0], mode=[1])
        self.copy, busy = _tiled_copy(factor, whole.element_type, *self.tiler, v.threads)
        self.is_busy = thread < busy if busy < v.threads else Boolean(True)
        self.mine = self.copy.get_slice(thread)
        # Each of these is ((vector, 1), copies down the lines, copies along k).
        self.coords = self.mine.partition_S(cute.make_identity_tensor(self.tiler))
        self.shared = [self.mine.partition_D(tile) for tile in shared]
        self.registers = [cute.make_rmem_tensor(self.coords.shape, whole.element_type) for _ in shared]

    def _tile(self, corner: tuple[Int64, Int64], part: int) -> cute.Tensor:
        """The DSL cannot derive the alignment from strides that it only learns at run time. Core checked it."""
        dtype, vector, strides = self.whole.element_type, self.factor.vector, self.whole.stride
        if vector > 1:
            coarse = cute.assume(strides[0 if self.factor.along_depth else 1], divby=vector)
            strides = (coarse, 1) if self.factor.along_depth else (1, coarse)
        address = (cute.domain_offset(corner, self.whole).iterator + part).toint()
        start = cute.make_ptr(dtype, address, GLOBAL, assumed_align=vector * dtype.width // 8)
        return cute.make_tensor(start, cute.make_layout(self.tiler, stride=strides))

    def load(self, tile: Any, chunk: Any, wanted: Any = True) -> None:
        """Start loading a tile. What lies past the end of the lines, or past k, comes as zeros."""
        corner = Int64(tile) * self.tiler[0], Int64(chunk) * self.tiler[1]
        lines, depth = (
            Int32(cutlass.min(size - start, Int64(1 << 30)))
            for size, start in zip(self.whole.shape, corner, strict=True)
        )
        _, down, along = (cute.size(self.coords, mode=[mode]) for mode in range(3))
        inside = cute.make_rmem_tensor((1, down, along), Boolean)
        for i in range(down):
            for j in range(along):
                line, k = self.coords[0, i, j]
                inside[0, i, j] = (line < lines) & (k < depth) & self.is_busy & wanted
        for part, registers in enumerate(self.registers):
            _clear(registers)
            cute.copy(self.copy, self.mine.partition_S(self._tile(corner, part)), registers, pred=inside)

    def put(self) -> None:
        """Move what was loaded to shared memory, in the type in which it is multiplied."""
        when(self.is_busy, self._put)

    def _put(self) -> None:
        for part, (registers, shared) in enumerate(zip(self.registers, self.shared, strict=True)):
            if registers.element_type is not shared.element_type or (part and self.factor.conjugated):
                registers = _converted(registers, shared.element_type, bool(part and self.factor.conjugated))
            cute.autovec_copy(registers, shared)


def _clear(registers: cute.Tensor) -> None:
    """One load's worth at a time. Otherwise single 16-bit values are packed in pairs, which waits for their loads."""
    for i in range(cute.size(registers, mode=[1])):
        for j in range(cute.size(registers, mode=[2])):
            registers[None, i, j].fill(0)


def _converted(registers: cute.Tensor, dtype: Any, negated: bool) -> cute.Tensor:
    converted = cute.make_rmem_tensor(registers.shape, dtype)
    for k in range(cute.size(registers)):
        value = registers[k].to(PART_TYPES["float32"]) if registers.element_type.width == 16 else registers[k]
        converted[k] = -value.to(dtype) if negated else value.to(dtype)
    return converted
