"""Compiling a variant. It takes no arrays and no GPU: placeholders give the arguments their types."""

import tempfile
from pathlib import Path
from typing import Any

from cutlass import Int32, cute

from geru.layout import Element, Variant
from geru_cute._elements import GLOBAL, PART_TYPES
from geru_cute._flat import Flat
from geru_cute._tiles import Tiles


def compile_variant(variant: Variant, architecture: str, options: str = "") -> Any:
    """A function `(a, x, y, alpha, beta, out, geometry, stream)` with tvm-ffi's calling convention.

    Its operands are fake pointers rather than fake tensors. At run time they are then bare addresses, which
    serve every array library, allow negative strides, and cost no DLPack export.
    """

    def pointer(element: Element) -> Any:
        return cute.runtime.make_ptr(PART_TYPES[element.dtype], 0, GLOBAL, assumed_align=element.itemsize)

    def scalar(element: Element | None) -> tuple[Any, ...]:
        return (pointer(element),) if element else (PART_TYPES[variant.real](0), PART_TYPES[variant.real](0))

    def integers(count: int) -> tuple[Int32, ...]:
        return tuple(Int32(1) for _ in range(count))

    tiles = variant.walk == "tiles"
    geometry = (
        Int32(1),
        integers(2 if tiles else 1),
        tuple(integers(3) for _ in range(variant.rank + 2 if tiles else variant.rank)),
        tuple(integers(variant.rank) for _ in range(6)),
    )
    return cute.compile(
        (Tiles if tiles else Flat)(variant),
        *map(pointer, (variant.a, variant.x, variant.y)),
        *map(scalar, (variant.alpha, variant.beta)),
        pointer(variant.out),
        geometry,
        cute.runtime.make_fake_stream(),
        options=f"--enable-tvm-ffi --gpu-arch {architecture} {options}",
    )


def ptx(variant: Variant, architecture: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        compile_variant(variant, architecture, f"--keep-ptx --dump-dir {folder}")
        return next(Path(folder).rglob("*.ptx")).read_text().rstrip("\0")
