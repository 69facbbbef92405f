"""What a warp does together in the chunk kernel: votes, and products of bfloat16 on tensor cores.

A *word* is two bfloat16 values. In an 8×8 matrix, lane `4g + c` has the word at row `g`, columns `2c` and `2c + 1`. A
16×8 matrix of float32 is two of those, so a lane has four values: two in row `g`, and then two in row `g + 8`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass._mlir.dialects import arith, llvm, math

_MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)
#: Words that add up to two values.
Parts = list[Int32]


def _word(code: str, constraints: str, *values: Any, is_collective: bool = True) -> Int32:
    operands = [value.ir_value() for value in values]
    return Int32(llvm.inline_asm(Int32.mlir_type, operands, code, constraints, has_side_effects=is_collective))


def bit_cast(value: Any, to: Any) -> Any:
    return to(arith.bitcast(to.mlir_type, value.ir_value()))


def fma(p: Float32, q: Float32, r: Float32) -> Float32:
    return Float32(math.fma(p.ir_value(), q.ir_value(), r.ir_value()))


def where(condition: Any, p: Any, q: Any) -> Any:
    return type(p)(cutlass.select_(condition, p, q))


def ballot(condition: Any) -> Int32:
    """A bit for each lane."""
    return Int32(cute.arch.vote_ballot_sync(condition))


def from_lane(value: Float32, lane: Any) -> Float32:
    return cute.arch.shuffle_sync(value, lane)


def scaled(factor: Float32, value: Float32) -> Float32:
    """Their product, which for a factor of 0 is 0 even if the value is NaN."""
    return where(factor == 0, Float32(0), factor * value)


def opaque(value: Int32) -> Int32:
    """The value, in a form that the compiler cannot match with any other."""
    return _word("mov.b32 $0, $1;", "=r,r", value)


def transposed(word: Int32) -> Int32:
    return _word("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", word)


def split(first: Any, second: Any, parts: int) -> Parts:
    """Each part has 8 more bits of the two values."""
    first, second, words = first.to(Float32), second.to(Float32), []
    for _ in range(parts):
        words.append(word := _word("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", first, second, is_collective=False))
        first, second = first - bit_cast(word << 16, Float32), second - bit_cast(word & -0x10000, Float32)
    return words


def add_product(total: Sequence[Float32], left: Sequence[Parts], right: Sequence[Parts]) -> list[Float32]:
    """`total + left @ right.T`, for a 16×16 `left` and an 8×16 `right`.

    `left` is four 8×8 matrices: the upper and the lower of its first columns, and then of its last. `right` is two.
    """
    four = llvm.StructType.get_literal([Float32.mlir_type] * 4)
    for words, others in itertools.product(zip(*left, strict=True), zip(*right, strict=True)):
        values = [value.ir_value() for value in (*words, *others, *total)]
        result = llvm.inline_asm(four, values, _MMA, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", has_side_effects=True)
        total = [Float32(llvm.extractvalue(Float32.mlir_type, result, [k])) for k in range(4)]
    return list(total)
