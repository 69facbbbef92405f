"""Tensor-core products of float32 and float64, which the DSL has no atoms for.

Their instruction has the shape of the 16-bit one, 16×8×8, so that one's `TiledMma` partitions their operands too. It
gives a thread the values 2t and 2t + 1 along k, where these expect t and t + 4. Both operands are shuffled alike, and
a sum over k does not mind.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Float64, Int32, cute
from cutlass._mlir.dialects import llvm

from geru_cute._warp import bit_cast

_OPERANDS = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
_INSTRUCTIONS = {
    Float32: ("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", "=f," * 4 + "r," * 6 + "f,f,f,f"),
    Float64: ("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64", "=d," * 4 + "d," * 6 + "d,d,d,d"),
}


def _mma(a: Sequence[Any], b: Sequence[Any], c: Sequence[Any]) -> list[Any]:
    dtype = type(c[0])
    name, constraints = _INSTRUCTIONS[dtype]
    four = llvm.StructType.get_literal([dtype.mlir_type] * 4)
    values = [value.ir_value() for value in (a[0], a[2], a[1], a[3], *b, *c)]
    result = llvm.inline_asm(four, values, f"{name} {_OPERANDS}", constraints, has_side_effects=True)
    return [dtype(llvm.extractvalue(dtype.mlir_type, result, [k])) for k in range(4)]


def _split(value: Float32) -> tuple[Int32, Int32]:
    """The bits of the value rounded to TF32, which has 11 significant bits, and those of what that leaves."""
    high = (bit_cast(value, Int32) + 0x1000) & -0x2000
    return high, bit_cast(value - bit_cast(high, Float32), Int32)


def _parts(fragment: cute.Tensor) -> list[list[Sequence[Any]]]:
    """By part, then by instruction: the values."""
    count, instructions = (cute.size(fragment, mode=[mode]) for mode in (0, 1))
    values = [[fragment[k, i] for k in range(count)] for i in range(instructions)]
    if fragment.element_type is Float64:
        return [list(values)]
    pairs = [list(zip(*map(_split, own), strict=True)) for own in values]
    return [[pair[part] for pair in pairs] for part in (0, 1)]


def wide_gemm(accumulator: cute.Tensor, a: cute.Tensor, b: cute.Tensor) -> None:
    """What `cute.gemm` does for one step along k.

    float32 takes three products: low × high, high × low and high × high. The fourth is too small to matter.
    """
    left, right = _parts(a), _parts(b)
    instructions = list(itertools.product(range(len(left[0])), range(len(right[0]))))
    sums = {(i, j): [accumulator[k, i, j] for k in range(4)] for i, j in instructions}
    for p, q in [(1, 0), (0, 1), (0, 0)] if len(left) > 1 else [(0, 0)]:
        for i, j in instructions:
            sums[i, j] = _mma(left[p][i], right[q][j], sums[i, j])
    for (i, j), k in itertools.product(instructions, range(4)):
        accumulator[k, i, j] = sums[i, j][k]
