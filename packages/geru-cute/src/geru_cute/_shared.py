"""The shared memory of a block that works on tiles. It is allocated once, as every pass makes tiles of its own."""

from cutlass import cute

from geru.toolkit import Variant
from geru_cute._groups import sharers
from geru_cute._primitives import PART_TYPES
from geru_cute._walk import WARP


class Shared:
    def __init__(self, v: Variant) -> None:
        width, height = v.across * v.vector, v.down * v.unroll
        #: For each crosswise operand, a `(width, height)` tensor of its real parts, and one of any imaginary ones.
        self.planes: dict[int, list[cute.Tensor]] = {}
        for k, operand in enumerate(v.slots):
            if operand.crosswise_pitch:
                layout = cute.make_layout((width, height), stride=(1, operand.crosswise_pitch))
                starts = [_allocate(str(operand.dtype), cute.cosize(layout)) for _ in range(operand.parts)]
                self.planes[k] = [cute.make_tensor(start, layout) for start in starts]
        if v.walk != "tiles" and sharers(v)[1] > max(sharers(v)[0], WARP):
            #: Where warps exchange their totals, if several share a line.
            self.board = _allocate(v.real, (v.vector if v.reduced else v.unroll) * v.threads)


def _allocate(dtype: str, count: int) -> cute.Pointer:
    return cute.arch.alloc_smem(PART_TYPES[dtype], count, alignment=16)
