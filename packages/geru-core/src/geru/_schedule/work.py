"""What the families of kernels share: the work of a call, shapes of block, and the limits of a launch."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from geru._base.errors import Unsupported
from geru._base.positions import A
from geru._math.program import Program
from geru._protocol.target import Target
from geru._schedule.variant import Geometry, Slot, Variant

#: How many registers a multiprocessor has. Its threads share them.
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


class LineTile(NamedTuple):
    """How a block's threads cover whole lines. The fields are those of `Variant` that the sizes decide."""

    across: int
    down: int
    unroll: int
    vector: int
    packed: bool
    looped: bool = False
    stack: int = 1
    interleaved: bool = False
    snug: bool = False
    halving: bool = False
    resident_blocks: int = 0
    ahead: int = 0

    @property
    def extents(self) -> tuple[int, int]:
        """Its columns and its rows."""
        return self.across * self.vector, self.down * self.unroll


class Launchable(NamedTuple):
    variant: Variant
    geometry: Geometry


def blocks_that_fit(threads: int, registers: int) -> int:
    """The `Variant.resident_blocks` that caps each thread of a block at about so many registers."""
    return max(1, REGISTERS // (registers * threads))


def check_grid(blocks: int, target: Target) -> None:
    if blocks > target.max_blocks:
        raise Unsupported(f"a grid cannot hold {blocks} blocks; split the batch")


def needs_64_bits(bounds: tuple[int, ...], strides: Iterable[tuple[int, ...]]) -> bool:
    """`Variant.long`, for a geometry with these bounds and strides."""
    return max(map(abs, itertools.chain(bounds, *strides))) >= 1 << 31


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
