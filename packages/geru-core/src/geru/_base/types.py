"""The types of elements, each with its size in bytes."""

import functools
from collections.abc import Hashable

#: The types of a matrix, a vector or a scalar.
FLOATING = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16}
REAL = ("float16", "bfloat16", "float32", "float64")
#: The types that `quantize` writes.
QUANTIZED = {"float8_e4m3fn": 1, "float8_e5m2": 1, "int8": 1, "float16": 2, "bfloat16": 2}
INDICES = {"int32": 4, "int64": 8}
ITEMSIZES = FLOATING | QUANTIZED | INDICES


def arithmetic_of(dtype: str) -> str:
    """The type in which a matrix of this type is updated."""
    return "float32" if ITEMSIZES[dtype] == 2 else dtype


@functools.lru_cache(maxsize=64)
def name_of(dtype: Hashable) -> str:
    """NumPy's name for a type of any array library."""
    return str(dtype).rpartition(".")[2]


def real_of(dtype: str) -> str:
    """The type in which a matrix of this type is updated, or that of each part if it is complex."""
    return "float64" if dtype in ("float64", "complex128") else "float32"
