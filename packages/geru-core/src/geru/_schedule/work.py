"""What all the variants of one call have in common."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from geru._base.positions import A
from geru._math.program import Program
from geru._schedule.variant import Geometry, Slot, Variant

#: Those of a multiprocessor, which its threads share.
REGISTERS = 1 << 16


class Block(NamedTuple):
    """What tuning varies: how many threads a block has, and how many vectors each holds."""

    threads: int
    unroll: int


class Tile(NamedTuple):
    """How a block's threads cover a tile. The fields are those of `Variant`."""

    across: int
    down: int
    unroll: int
    vector: int
    packed: bool

    @property
    def width(self) -> int:
        return self.across * self.vector

    @property
    def height(self) -> int:
        return self.down * self.unroll


class Launchable(NamedTuple):
    variant: Variant
    geometry: Geometry


@dataclass(frozen=True)
class Work:
    """What the kernels compute, whichever threads do it. The fields are those of `Variant` and `Slot`."""

    real: str
    program: Program
    out: int | None
    line_outputs: tuple[int, ...] = ()
    index: int | None = None
    store: int | None = None
    scaled_by: tuple[int, ...] = ()
    #: Whether an index picks the slots of the matrices. If not, it only tells which entries are padding.
    is_pooled: bool = True

    def variant(self, operands: list[Slot], **walk: Any) -> Variant:
        operands[A] = replace(operands[A], scaled_by=self.scaled_by)
        return Variant(
            real=self.real,
            program=self.program,
            slots=tuple(operands),
            out=self.out,
            line_outputs=self.line_outputs,
            index=self.index,
            store=self.store,
            **walk,
        )
