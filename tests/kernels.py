"""The kernels that each backend launches for typical calls, found without a GPU. The backends' tests compile them."""

import re
from dataclasses import replace
from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np

import geru
from geru._api.plan import Request
from geru._kernels.families import Schedule
from geru._runtime.buffer import Buffer
from geru._runtime.choice import choose
from geru._runtime.dispatch import forget_calls, replayed_calls
from geru._runtime.validate import validate
from geru.plugin import EngineSlots
from geru.toolkit import supports_pdl
from geru_cute._backend import CuteBackend


def array(*shape, dtype="float32"):
    """Never touched, so it takes no memory."""
    memory = np.empty(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize + 16, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 16)


def schedule_of(op, *args, on=None, device=None, **kwargs):
    """`on` is a backend and an architecture; the default is cute on sm_90. `device` takes the place of its own."""
    backend, architecture = on or (CuteBackend(), "sm_90")
    device = device or replace(backend.device_info(architecture, "a card"), processors=132)
    return Schedule(Request(op, args, kwargs).problem, device, partial(backend.supports, architecture=architecture))


def launches(op, *args, **kwargs):
    """Those of the default config."""
    schedule = schedule_of(op, *args, **kwargs)
    return schedule.launches(schedule.configs[0])[0]


def of_call(op, *args, **options):
    return [launch.spec for launch in launches(op, *args, **options)]


def update(a, **kwargs):
    x, y = array(*a.shape[:-1], dtype=a.dtype), array(*a.shape[:-2], a.shape[-1], dtype=a.dtype)
    return of_call(geru.geru, a, x, y, 0.5, **kwargs)


def step(state, **options):
    batch, dtype = state.shape[:-2], "bfloat16"
    x, (y, query) = array(*state.shape[:-1], dtype=dtype), array(2, *batch, state.shape[-1], dtype=dtype)
    rest = {"decay": array(*batch, 1, 1), "probe": y, "query": query, "index": array(len(state), dtype="int32")}
    return of_call(geru.step, state, x, y, array(*batch), **rest, **options)


def layer(state, **options):
    """With every part that a step can have, and each of them lazy."""
    (*batch, m, n), L = state.shape, geru.lazy
    x, gate, key, query = (L(array(*batch, size, dtype="bfloat16")) for size in (m, m, n, n))
    key, decay = key.l2norm(), (-L(array(*batch)).softplus()[..., None, None] * array(1, n)).exp()
    rest = {"decay": decay, "probe": key, "query": query.l2norm() * 0.1, "skip": x * array(m), "gate": gate.silu()}
    rest |= {"index": array(len(state), dtype="int32"), "store": array(len(state), dtype="int64")} | options
    return of_call(geru.step, state, x, key, L(array(*batch)).sigmoid(), **rest)


def scan(state, is_packed=False, dtype="bfloat16", **options):
    """Five tokens of the gated delta rule."""
    (entries, *heads, m, n), L = state.shape, geru.lazy
    batch = (5, *heads) if is_packed else (5, entries, *heads)
    x, key, query = (array(*batch, size, dtype=dtype) for size in (m, n, n))
    key, query = (key, query) if state.dtype.kind == "c" else (L(key).l2norm(), L(query).l2norm())
    rest = {"decay": array(*batch, 1, 1), "probe": key, "query": query}
    if is_packed:
        slots = {"index": array(entries, dtype="int32"), "store": array(5, dtype="int64")}
        rest |= slots | {"offsets": array(entries + 1, dtype="int32")}
    return of_call(geru.scan, state, x, key, 0.5, **rest | options)


def fused(a, dtype, **options):
    chain = geru.Epilogue().bias(array(a.shape[1], dtype=a.dtype)).gelu("tanh")
    chain = chain.reduce("max", array(len(a))).quantize(0.25)
    return update(a, epilogue=chain, out=array(*a.shape, dtype=dtype), **options)


def every_step(a, **options):
    chain = geru.Epilogue().scale(array(len(a), 1)).residual(array(*a.shape)).gelu().silu().tanh().relu()
    chain = chain.clamp(0, 1).reduce("mean", array(len(a), dtype="bfloat16")).reduce("min", array(len(a)))
    return update(a, epilogue=chain.quantize(), out=array(*a.shape, dtype="int8"), **options)


def summed(a, **options):
    return update(a, epilogue=geru.Epilogue().reduce("sum", array(len(a))), **options)


TYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")

# Each of these gives the specs of one call, `on` a backend.

#: Those that must move the matrix 16 bytes at a time.
WIDE = {
    **{dtype: partial(update, array(2048, 2048, dtype=dtype)) for dtype in TYPES},
    "column-major": partial(update, array(2048, 2048).T),
    "odd": partial(update, array(2047, 2049, dtype="bfloat16")),
    "view": partial(update, array(2048, 2048)[1:, 1:]),
    "narrow": partial(update, array(1 << 16, 7)),
    "tiny batch": partial(update, array(1 << 14, 8, 8)),
    "step": partial(step, array(4, 8, 128, 128)),
    "transposed step": partial(step, array(4, 8, 128, 128, dtype="bfloat16").mT),
    "layer": partial(layer, array(4, 8, 128, 128)),
    "packed scan": partial(scan, array(4, 8, 128, 128), is_packed=True, dtype="float32"),
}
OTHERS = {
    "long unstored layer": partial(layer, array(2, 1500, 20, dtype="float64").mT, store=False),
    "strided": partial(update, array(2048, 2048, dtype="complex64")[::2, ::2], beta=0.5j),
    "small": partial(update, array(512, 6)[:, ::2]),
    "hermitian": partial(of_call, geru.her, array(999, 999, dtype="complex64"), array(999, dtype="complex64")),
    "syr2": partial(of_call, geru.syr2, array(2048, 2048, dtype="bfloat16"), *array(2, 2048, dtype="bfloat16")),
    "her2": partial(of_call, geru.her2, array(999, 999, dtype="complex64"), *array(2, 999, dtype="complex64")),
    "syr with a query": partial(of_call, geru.syr, array(512, 64, 64), array(512, 64), query=array(512, 64)),
    "complex step": partial(step, array(2, 8, 1000, dtype="complex64")),
    "long complex step": partial(step, array(2, 5, 2001, dtype="complex128")),
    "long complex scan": partial(scan, array(2, 1500, 20, dtype="complex64").mT, skip=0.5j),
    "every step": partial(every_step, array(3, 1 << 16)),
    "every step in float64": partial(every_step, array(2048, 36, dtype="float64").T),
}
#: Each covers the matrix in a way of its own, with no instruction that depends on the card.
AWKWARD = {
    "transposed out": partial(update, array(1024, 1024, dtype="bfloat16").T, out=array(1024, 1024, dtype="bfloat16")),
    "transposed sums": partial(summed, array(99, 1301).T, out=array(1301, 99)),
    "short vectors": partial(update, array(4096, 100, dtype="bfloat16")[:, :96]),
    "tiny states": partial(layer, array(99, 3, 8, 8)),
    "split layer": partial(layer, array(2, 4, 1 << 16)),
    "strided y": partial(of_call, geru.geru, array(2048, 2048), array(2048), array(2048, 5)[:, 0]),
    "odd layer": partial(layer, array(999, 3, 45, 83, dtype="bfloat16")),
    "scan of tiny states": partial(scan, array(99_999, 3, 5, dtype="complex64")),
    "batch innermost": partial(layer, array(9, 39, 9999).transpose(2, 0, 1)),
    "gated scan": partial(scan, array(4, 8, 128, 128), dtype="float32", gate=array(128)),
    "an engine's tables": partial(
        scan,
        array(4, 8, 64, 64),
        is_packed=True,
        index=EngineSlots(array(3, 4, dtype="int32"), accepted=array(4, dtype="int64"), null=0),
        store=array(3, 4, dtype="int32"),
    ),
    "odd sums": partial(summed, array(2047, 2049, dtype="bfloat16")),
    "transposed step with edges": partial(step, array(4, 100, 40).mT),
}
FLOAT8 = {
    "e4m3": partial(fused, array(8192, 8192, dtype="bfloat16"), ml_dtypes.float8_e4m3fn),
    "e5m2": partial(fused, array(33, 77), ml_dtypes.float8_e5m2),
}


def specs(name, backend, architecture="sm_90"):
    """Those that the backend launches for that call."""
    return (WIDE | OTHERS | AWKWARD | FLOAT8)[name](on=(backend, architecture))


#: `(name, architecture)` for each call and NVIDIA generation whose kernels are compiled.
NVIDIA = [(name, f"sm_{n}") for n in (80, 90, 100) for name in WIDE | OTHERS | (FLOAT8 if n > 80 else {})]
NVIDIA += [(name, "sm_90") for name in AWKWARD]
# The consumer cards share most instructions with those, so they get a few kernels, and float8.
NVIDIA += [(name, f"sm_{n}") for n in (86, 89, 120) for name in ["odd", "view", "step", *(FLOAT8 if n > 86 else {})]]


#: The types of the matrix and of the factors, k, the columns, and whether the factors are column-major.
PRODUCTS = {
    "small k": ("float32", "float32", 3, 4096, False),
    "bfloat16": ("bfloat16", "bfloat16", 128, 4096, False),
    "float32": ("float32", "float32", 64, 4096, True),
    "float64": ("float64", "float64", 64, 4096, False),
    "complex": ("complex64", "complex64", 16, 4096, False),
    "complex64 from 16 bits": ("complex64", "float16", 16, 4096, False),
    "float64 from 16 bits": ("float64", "bfloat16", 16, 4096, False),
    "odd, with a long k": ("float16", "float16", 300, 4095, True),
}
#: `(name, architecture)`. sm_86 has the least shared memory, and no tensor cores for float64.
PRODUCTS_ON_NVIDIA = [(name, f"sm_{n}") for n in (86, 90) for name in PRODUCTS]
PRODUCTS_ON_NVIDIA += [(name, f"sm_{n}") for n in (80, 100, 120) for name in ("bfloat16", "float64")]


def product(name, backend, architecture, **options):
    dtype, factors, k, n, transposed = PRODUCTS[name]
    X, Y = (array(k, size, dtype=factors).T if transposed else array(size, k, dtype=factors) for size in (4096, n))
    (spec,) = of_call(geru.rank_k, array(4096, n, dtype=dtype), X, Y, on=(backend, architecture), **options)
    return spec


#: The matrix, the type of the buffer, and `beta`.
DEFERRED = {
    "float32": (array(2048, 2048), None, 1.0),
    "complex128": (array(2048, 2048, dtype="complex128"), None, 0.5j),
    "a batch in 16 bits": (array(3, 2, 77, 33, dtype="float16").mT, "bfloat16", array(3, 2)),
}


def spec_of(problem, backend, architecture):
    """That of a problem which takes one launch, with the default config."""
    device = replace(backend.device_info(architecture, "a card"), processors=132)
    schedule = Schedule(problem, device, partial(backend.supports, architecture=architecture))
    (launch,), _ = schedule.launches(schedule.configs[0])
    return launch.spec


def check_deferred(name, architecture, backend, ptx_of):
    """The kernels of an append, a read, and a flush."""
    (a, buffer_dtype, beta), found = DEFERRED[name], {}

    def note(problem, named):
        found[problem.recipe] = spec_of(problem, backend, architecture)
        return choose(problem, "numpy")

    with (
        mock.patch("geru._runtime.buffer.choose", note),
        mock.patch.object(replayed_calls[False], "_choose", note),
        geru.Deferred(np.zeros_like(a), buffer_dtype=buffer_dtype) as D,
    ):
        forget_calls()
        geru.geru(D, D[..., 0], D[..., 0, :], beta=beta)
    forget_calls()
    assert sorted(found) == ["append_geru", "fold", "read", "settle"]
    for spec in found.values():
        check_it_waits(ptx_of(spec, architecture), architecture)


def check_it_waits(ptx, architecture):
    assert f".target {architecture}" in ptx
    assert ptx.index("griddepcontrol.wait") < re.search(r"(ld|st)\.global|cp\.async", ptx).start()


def deferred_step():
    """One token of the gated delta rule."""
    x, key, query = array(3, 4, 32, 128, dtype="bfloat16")
    key, query = geru.lazy(key).l2norm(), geru.lazy(query).l2norm()
    rest = {"decay": array(4, 32, 1, 1), "probe": key, "query": query, "index": array(4, dtype="int32")}
    geru.step(geru.Deferred(array(4, 32, 128, 128), 16), x, key, array(4, 32), **rest)


def long_packed_drafts():
    D, x, y = geru.Deferred(array(2, 1500, 20).mT, 4), array(5, 20), array(5, 1500)
    geru.scan(D, x, y, decay=x[..., None], query=y, offsets=np.array([0, 2, 5]), store=False)


def complex_accept():
    geru.Deferred(array(3, 5, 7, dtype="complex64")).accept(*array(2, 3, dtype="int64"))


DECODING = [deferred_step, long_packed_drafts, complex_accept]


def decoding(call, backend):
    """The spec of one of those calls, which does not run."""
    with mock.patch.object(Buffer, "before_a_step"), mock.patch.object(Buffer, "run_for_a_user") as run:
        call()
    recipe, _, operands = run.call_args.args
    return spec_of(validate(recipe, operands), backend, "sm_90")


#: The state, the type of the vectors, and whether the tokens are packed.
CHUNKS = {
    "float32": (array(4, 8, 128, 128), "bfloat16", False),
    "odd and column-major": (array(4, 40, 22, dtype="float16").mT, "float16", True),
}
CHUNKS_ON_NVIDIA = [("float32", "sm_90"), ("odd and column-major", "sm_80")]


def check_chunk(name, architecture, backend, ptx_of):
    state, dtype, is_packed = CHUNKS[name]
    (spec,) = scan(state, is_packed, dtype, on=(backend, architecture))
    ptx = ptx_of(spec, architecture)
    assert spec.family == "chunk"
    assert re.search(r"mma\.sync\S*bf16", ptx)
    assert state.itemsize == 2 or re.search(r"st\.global\S*\.v[24]\.", ptx)


def check_product(spec, architecture, ptx):
    assert f".target {architecture}" in ptx
    assert not spec.tensor_cores or re.search(r"mma(_async)?\.", ptx)
    assert not spec.tile.vectorized or re.search(r"st\.global\S*\.(?:v4\.\w32|v2\.\w64)", ptx)
    if supports_pdl(architecture):
        assert ptx.index("griddepcontrol.wait") < re.search(r"(ld|st)\.global|cp\.async", ptx).start()


def check_ptx(name, architecture, backend, ptx_of):
    for spec in specs(name, backend, architecture):
        ptx = ptx_of(spec, architecture)
        assert f".target {architecture}" in ptx
        assert not re.search(r"\b(atom|red)\.", ptx), "atomics would make sums unrepeatable"
        assert name not in FLOAT8 or "satfinite" in ptx, "core leaves saturation to the conversion"
        if spec.family == "recurrent" and not spec.looped:
            assert ("prefetch.global.L2" in ptx) == bool(spec.prefetch_distance)
        if supports_pdl(architecture):
            assert ptx.index("griddepcontrol.wait") < re.search(r"(ld|st)\.global", ptx).start(), "it may start early"
        if any(tensor.shared_pitch for tensor in spec.tensors):
            assert re.search(r"(ld|ldmatrix\S*)\.shared", ptx), "it should transpose the tile in shared memory"
        if name in WIDE:
            vectors = spec.tile.rows_per_thread * spec.tile.vector * spec.tensors[0].itemsize // 16
            for access in ("ld", "st"):
                assert len(re.findall(rf"{access}\.global\S*\.(?:v4\.\w32|v2\.\w64)", ptx)) >= vectors
