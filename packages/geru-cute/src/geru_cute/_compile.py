"""Compiling a kernel. That takes no arrays and no GPU: placeholders give the arguments their types."""

import tempfile
from inspect import Parameter, Signature
from pathlib import Path
from types import GenericAlias
from typing import Any

from cutlass import Int32, Int64, cute

from geru.toolkit import BufferSpec, ChunkSpec, GerSpec, KernelSpec, LaunchArgs, RankKSpec, RecurrentSpec, TensorSpec
from geru_cute._buffer import AcceptKernel, AppendKernel, ReadKernel
from geru_cute._chunk import ChunkKernel
from geru_cute._deferred import DeferredKernel
from geru_cute._ger import FlatKernel, TiledKernel
from geru_cute._kernel import BaseKernel, unknown_strides
from geru_cute._memory import GLOBAL
from geru_cute._rank_k import RankKKernel
from geru_cute._recurrent import ScanKernel, StepKernel
from geru_cute._types import TYPES


def flat_sizes(spec: KernelSpec, args: LaunchArgs) -> tuple[int, ...]:
    """The first argument of a compiled function: the blocks, the bounds, the divisors' sizes and the unknown strides.

    When sizes are symbolic, tvm-ffi converts this tuple on every call. A nested tuple would add to that cost.
    """
    sizes = [size for size, _, _ in args.divisors]
    return args.blocks, *args.bounds, *sizes, *(args.strides[k][axis] for k, axis in unknown_strides(spec))


def _size_types(spec: KernelSpec) -> list[Any]:
    """The type of each number of `flat_sizes`."""
    (bounds, sizes), offset = spec.counts, Int64 if spec.int64_indexing else Int32
    return [Int32, *[offset] * bounds, *[Int32] * sizes, *[offset] * len(unknown_strides(spec))]


def _regrouped(spec: KernelSpec, numbers: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inverse of `flat_sizes`: `(blocks, bounds, sizes, strides)`."""
    (bounds, sizes), (blocks, *rest) = spec.counts, numbers
    return blocks, tuple(rest[:bounds]), tuple(rest[bounds : bounds + sizes]), tuple(rest[bounds + sizes :])


def _kernel_for(spec: KernelSpec, architecture: str) -> BaseKernel[Any]:
    if isinstance(spec, GerSpec):
        return (FlatKernel if spec.flat else TiledKernel)(spec, architecture)
    if isinstance(spec, RecurrentSpec):
        if spec.tokens is None:
            return StepKernel(spec, architecture)
        return (DeferredKernel if spec.tokens.deferral else ScanKernel)(spec, architecture)
    if isinstance(spec, RankKSpec):
        return RankKKernel(spec, architecture)
    if isinstance(spec, BufferSpec):
        return {"read": ReadKernel, "accept": AcceptKernel}.get(spec.kind, AppendKernel)(spec, architecture)
    assert isinstance(spec, ChunkSpec)
    return ChunkKernel(spec, architecture)


def compile_kernel(spec: KernelSpec, architecture: str, options: str = "") -> Any:
    """A function `(sizes, stream, *operands)` with tvm-ffi's calling convention. `flat_sizes` gives the sizes.

    Its arrays are fake pointers rather than fake tensors. At run time they are then bare addresses, which
    serve every array library, allow negative strides, and cost no DLPack export.
    """

    def placeholder(operand: TensorSpec) -> Any:
        if operand.dtype is None:
            return TYPES[spec.real](0)
        return cute.runtime.make_ptr(TYPES[operand.dtype], 0, GLOBAL, assumed_align=operand.itemsize)

    placeholders = {"sizes": tuple(kind(1) for kind in _size_types(spec)), "stream": cute.runtime.make_fake_stream()}
    placeholders |= {f"operand{k}": placeholder(operand) for k, operand in enumerate(spec.tensors)}
    kernel = _kernel_for(spec, architecture)

    def run(sizes: Any, stream: Any, *arguments: Any) -> None:
        kernel.launch(stream, arguments, *_regrouped(spec, sizes))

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


def ptx(spec: KernelSpec, architecture: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        compile_kernel(spec, architecture, f"--keep-ptx --dump-dir {folder}")
        return next(Path(folder).rglob("*.ptx")).read_text().rstrip("\0")
