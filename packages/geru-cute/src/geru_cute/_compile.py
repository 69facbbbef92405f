"""Compiling a variant. It takes no arrays and no GPU: placeholders give the arguments their types."""

import tempfile
from inspect import Parameter, Signature
from pathlib import Path
from types import GenericAlias
from typing import Any

from cutlass import Int32, Int64, cute

from geru.toolkit import Slot, Variant
from geru_cute._flat import Flat
from geru_cute._lines import Lines
from geru_cute._memory import GLOBAL
from geru_cute._primitives import PART_TYPES
from geru_cute._product import Products
from geru_cute._tiles import Tiles
from geru_cute._tokens import TokenLoop
from geru_cute._walk import unknown_strides
from geru_cute._windows import Windows

_WALKS = {"tiles": Tiles, "flat": Flat, "lines": Lines, "product": Products, "tokens": TokenLoop, "windows": Windows}


def compile_variant(variant: Variant, architecture: str, options: str = "") -> Any:
    """A function `(geometry, stream, *arguments)` with tvm-ffi's calling convention.

    Its arrays are fake pointers rather than fake tensors. At run time they are then bare addresses, which
    serve every array library, allow negative strides, and cost no DLPack export.
    """

    def placeholder(operand: Slot) -> Any:
        if operand.dtype is None:
            return PART_TYPES[variant.real](0)
        return cute.runtime.make_ptr(PART_TYPES[operand.dtype], 0, GLOBAL, assumed_align=operand.itemsize)

    def integers(count: int, kind: Any) -> tuple[Any, ...]:
        return tuple(kind(1) for _ in range(count))

    (bounds, divisors), offset = variant.counts, Int64 if variant.long else Int32
    geometry = (
        Int32(1),
        integers(bounds, offset),
        tuple(integers(3, Int32) for _ in range(divisors)),
        integers(len(unknown_strides(variant)), offset),
    )
    placeholders = {"geometry": geometry, "stream": cute.runtime.make_fake_stream()}
    placeholders |= {f"operand{k}": placeholder(operand) for k, operand in enumerate(variant.slots)}
    walk = _WALKS[variant.walk](variant, architecture)

    def run(geometry: Any, stream: Any, *arguments: Any) -> None:
        walk.launch(arguments, geometry, stream)

    # The DSL derives the calling convention from the signature, which must spell out every argument and tuple.
    spelled_out = [
        Parameter(n, Parameter.POSITIONAL_OR_KEYWORD, annotation=_annotation(v)) for n, v in placeholders.items()
    ]
    run.__signature__ = Signature(spelled_out)  # type: ignore[attr-defined]
    options = f"--enable-tvm-ffi --gpu-arch {architecture} {options}"
    return cute.compile(cute.jit(run, preprocess=False), *placeholders.values(), options=options)


def _annotation(value: Any) -> Any:
    if isinstance(value, tuple):
        return GenericAlias(tuple, tuple(map(_annotation, value)))
    return cute.Pointer if isinstance(value, cute.Pointer) else type(value)


def ptx(variant: Variant, architecture: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        compile_variant(variant, architecture, f"--keep-ptx --dump-dir {folder}")
        return next(Path(folder).rglob("*.ptx")).read_text().rstrip("\0")
