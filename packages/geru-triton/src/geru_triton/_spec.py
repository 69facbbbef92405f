"""What the kernels are told, with axes in the order that they index a tile: rows, columns, and then the batch.

Core lists axes in the order of memory, and this module reorders them. `ger` and `rank_k` treat a column-major matrix
as its row-major transpose. `recurrent` sums along the caller's rows, so its tiles keep the caller's rows and columns.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import triton.language as tl

from geru.toolkit import (
    ACCEPT_AT,
    BufferSpec,
    Deferral,
    KernelSpec,
    LaunchArgs,
    RecurrentSpec,
    TensorSpec,
    supports_pdl,
)

ROWS, COLUMNS = 0, 1
WARP = 32


@dataclass(frozen=True)
class Operand:
    """An array or a number that a kernel is given. `geru.toolkit.TensorSpec` explains the fields that it has too.

    Attributes:
        axes: The axes on which its stride may be other than 0, in the order in which an offset sums them. Those of the
            batch come first, so that their terms are added once, and not for every element of a tile.
        unit_axes: Those on which its stride is known to be 1.
        masked_axes: Those of the rows and the columns along which its accesses need a mask.
        is_transposed: Whether it is a column-major operand of a row-major kernel.
    """

    dtype: str | None
    itemsize: int
    axes: tuple[int, ...]
    unit_axes: tuple[int, ...]
    masked_axes: tuple[int, ...]
    alignment: int
    is_contiguous: bool
    is_transposed: bool
    scaled_by: tuple[int, ...]


class Spec:
    """A kernel's `SPEC`. It has the attributes of its `geru.toolkit.KernelSpec`, and these.

    Attributes:
        tile_m, tile_n: The rows and the columns of a tile.
        vector_m, vector_n: The rows and the columns of one wide access. At least one of them is 1.
        is_column_major: Whether neighbours in memory lie down a column of the tile.
        operands: An `Operand` for each.
        real_type: The type of the arithmetic, or of each part of a complex number.
        parts: How many of the results of the formula "main" are the new matrix: 1, 2 if it is complex, or 0.
        scatters: Whether a scan sums its rows with a reduce-scatter, for which a row must fill exactly one warp.
        fuses_sums: Whether a scan's threads first add up their own products, with fused multiply-adds.
        inputs: For a deferred matrix, this leaves out the arrays of the buffer, which a token does not read.
        stages: How many iterations of a loop of `rank_k` are in flight.
    """

    accept_at = ACCEPT_AT  # a kernel cannot read the fields of a global

    def __init__(self, spec: KernelSpec, architecture: str = "", stages: int = 1) -> None:
        """The interpreter has no architecture."""
        self._spec, self.stages, self.supports_pdl = spec, stages, supports_pdl(architecture)
        self.on_amd, self.is_interpreted = architecture.startswith("gfx"), not architecture
        self._digest = hashlib.sha256(f"{spec!r} {architecture} {stages}".encode()).hexdigest()[:32]

        tile, self.is_column_major = spec.tile, _is_column_major(spec)
        vector = tile.vector if tile.vectorized else 1
        is_scan = isinstance(spec, RecurrentSpec) and spec.tokens is not None and not spec.looped
        self.scatters = is_scan and not self.is_column_major and 4 * WARP <= tile.n <= vector * WARP
        is_down_columns = self.is_column_major and tile.vectorized and tile.rows_per_thread > 1
        self.fuses_sums = self.scatters or (is_scan and is_down_columns)
        if self.scatters:
            # Triton spreads a token's vectors over the whole warp. If a row of the state were on fewer threads, it
            # would shuffle those vectors for every token. So a 16-bit state may move in accesses of only 8 bytes.
            vector = tile.n // WARP
        self.tile_m, self.tile_n = _rows_first((tile.n, tile.m), spec)
        self.vector_m, self.vector_n = _rows_first((vector, 1), spec)
        self.operands = tuple(map(self._operand, spec.tensors))
        self.real_type = getattr(tl, spec.real)
        self.parts = len(spec.program.main.results) - 2 * len(spec.program.reductions)
        if isinstance(spec, RecurrentSpec) and spec.tokens and spec.tokens.deferral:
            self._add_buffer(spec.tokens.deferral)

    def _add_buffer(self, deferral: Deferral) -> None:
        """Each `x` in a buffer is contiguous, so that one address serves all the rows of a thread.

        It also needs their mask if the matrix has just one row, since the `x` of a token then has a whole tile of them.
        """
        at, operands = deferral.at, list(self.operands)
        self.inputs = tuple(k for k in self._spec.inputs if k not in at.pending)
        for k in (at.pending.xs, (at.new or at.pending).xs, at.row_counts):
            batch = (axis for axis in operands[k].axes if axis > COLUMNS)
            operands[k] = replace(operands[k], axes=(*batch, ROWS), unit_axes=(ROWS,), masked_axes=(ROWS,))
        self.operands = tuple(operands)

    def _operand(self, tensor: TensorSpec) -> Operand:
        fine, coarse = (ROWS, COLUMNS) if self.is_column_major else (COLUMNS, ROWS)
        of_batch = [axis for axis in tensor.axes if axis > 1]
        of_tile = [(fine, coarse)[axis] for axis in tensor.axes if axis <= 1]
        return Operand(
            dtype=tensor.dtype,
            itemsize=tensor.itemsize,
            axes=(*of_batch, *of_tile),
            unit_axes=(fine,) if tensor.has_unit_stride or tensor.alignment > 0 else (),
            masked_axes=(fine,) * tensor.per_element + (coarse,) * tensor.per_row,
            alignment=min(tensor.alignment, self.vector_n * tensor.itemsize) if self.scatters else tensor.alignment,
            is_contiguous=tensor.is_contiguous,
            is_transposed=tensor.shared_pitch > 0,
            scaled_by=tensor.scaled_by,
        )

    def bits_of(self, number: float) -> int:
        return np.array(number, self.real).view(self.real.replace("float", "int")).item()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._spec, name)

    def __repr__(self) -> str:
        """Triton keys its cache on the text of a constexpr, and names functions by it, so the text is short."""
        return self._digest


def arguments_of(spec: KernelSpec, args: LaunchArgs) -> tuple[Any, ...]:
    """The arguments of a kernel between `operands` and `SPEC`: each of the bounds, the divisors, and the strides."""
    strides = tuple(_rows_first(own, spec) for own in args.strides)
    bounds = args.bounds if isinstance(spec, BufferSpec) else _rows_first(args.bounds, spec)
    return *bounds, args.divisors, strides


def _is_column_major(spec: KernelSpec) -> bool:
    return isinstance(spec, RecurrentSpec) and spec.reduced_axis == 1


def _rows_first(values: tuple[int, ...], spec: KernelSpec) -> tuple[int, ...]:
    """Reorder a value for each of core's axes."""
    return values if _is_column_major(spec) else (*reversed(values[:2]), *values[2:])
