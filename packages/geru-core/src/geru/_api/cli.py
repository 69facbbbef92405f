"""The `geru` command."""

import argparse
import importlib.util
import itertools
import math
import operator
import re
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import geru
from geru._base import disk
from geru._base.types import FLOATING
from geru._ops.problem import GPU_KINDS, Device, Operand
from geru._protocol.adapter import Adapter
from geru._runtime import cards, registry, remedies, tuned
from geru._runtime.choice import ambient_backend


def _info(options: argparse.Namespace) -> None:
    driver = cards.nvidia_driver()
    print("cards:", ", ".join(driver.cards) or "no NVIDIA card was found")
    if driver.version:
        print("driver:", driver.version)
    working = {installed.name: installed.backend for installed in registry.working()}
    for name, info in geru.backends().items():
        print(f"{name:<8} {info.version:<8}", "available" if info.available else f"unavailable: {info.reason}")
        if name in working and working[name].needs:
            print(f"{'':<17} made for {working[name].needs}")
        for device in working[name].hardware() if info.available else ():
            print(f"{'':<17} on {device}")
    for name in sorted(remedies.PACKAGES.keys() - geru.backends().keys()):
        print(f"{name:<8} {'':<8} not installed: {remedies.install_command(name)}")


def _cache(options: argparse.Namespace) -> None:
    for kind, folder in {"kernels": disk.kernel_folder(), "tuning": tuned.folder()}.items():
        if options.action == "clear" and options.only in (None, kind) and folder.exists():
            shutil.rmtree(folder)
        sizes = [file.stat().st_size for file in folder.glob("*") if file.is_file()]
        print(f"{kind}: {len(sizes)} files, {sum(sizes) / 1024:.0f} KiB, in {folder}")
    for versions in tuned.records(tuned.folder()).values():
        for record in versions.values():
            print(f"  {record.card} | {record.bucket} | {record.backend} {record.config}")


def _where_to_run(backend: str | None) -> tuple[Adapter, Device]:
    """Where to make arrays: on a GPU if the backend, or without a name any backend, can use one."""
    usable = [registry.named(backend)] if backend else registry.working()
    homes = [("torch", "cuda"), ("cupy", "cuda"), ("torch", "hip"), ("numpy", "cpu"), ("torch", "cpu")]
    for own in (installed.backend for installed in usable):  # a plugin's own arrays
        homes += itertools.product(sorted(own.libraries or ()), sorted(own.devices or ["cpu"]))
    for library, kind in homes:
        served = any(
            library in (b.libraries or [library]) and kind in (b.devices or [kind])
            for b in (installed.backend for installed in usable)
        )
        has_card = kind == "cpu" or not cards.missing_gpu(frozenset([kind]))
        if served and has_card and registry.has_adapter(library) and importlib.util.find_spec(library):
            adapter = registry.adapter_named(library)
            if adapter.has(Device(kind)):
                return adapter, Device(kind)
    raise geru.BackendUnavailable(f"no installed array library has a device for backend {backend!r}")


def _arrays(options: argparse.Namespace) -> tuple[Adapter, Device, list[Any]]:
    adapter, device = _where_to_run(options.backend)
    *batch, m, n = options.shape or ((16384, 16384) if device.kind in GPU_KINDS else (4096, 4096))

    def scratch(*shape: int, transposed: bool = False) -> Any:
        strides = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
        if transposed:
            strides[-2:] = 1, shape[-2]
        return adapter.scratch(Operand(shape=shape, strides=tuple(strides), dtype=options.dtype), device)

    return (
        adapter,
        device,
        [scratch(*batch, m, n, transposed=options.column_major), scratch(*batch, m), scratch(*batch, n)],
    )


def _on_host(array: Any) -> Any:
    return np.array(array.tolist())  # every library has it, for every type


def _run(options: argparse.Namespace) -> None:
    adapter, device, (A, x, y) = _arrays(options)
    if device.kind == "cpu" and not options.backend:
        for name, info in geru.backends().items():
            if not info.available:
                print(f"{name} is unavailable: {info.reason}")
    plan = geru.plan(A, x, y, 0.5, backend=options.backend)
    last, corner = (-1,) * (A.ndim - 2), slice(-256, None)
    before = [_on_host(part) for part in (A[last][corner, corner], x[last][corner], y[last][corner])]
    plan(A, x, y)
    expected = geru.reference.geru(before[0], before[1], before[2], 0.5)
    error = np.linalg.norm(_on_host(A[last][corner, corner]) - expected) / np.linalg.norm(expected)
    size = math.prod(A.shape) * FLOATING[options.dtype]

    def speed(work: Callable[[], object]) -> float:
        """In GB/s. On a GPU several calls share a graph, or the wait for its start would be timed too."""
        calls = 1 if device.kind == "cpu" else 4
        work()
        stopwatch = adapter.stopwatch(lambda: [work() for _ in range(calls)], device)
        return 2 * size * calls / statistics.median(stopwatch() for _ in range(5)) / 1e9

    ours, beside = speed(lambda: plan(A, x, y)), ""
    if hasattr(A, "__imul__"):  # a plugin's arrays may have no arithmetic to compare with
        plain = adapter.scratch(Operand(shape=(-(-size // 4),), strides=(1,), dtype="float32"), device)
        roof = speed(lambda: operator.imul(plain, 1.0001))
        beside = f", {ours / roof:.2f} of the roof (scaling as many bytes in place: {roof:.1f} GB/s)"
    print(f"A += 0.5 * x yT on {'x'.join(map(str, A.shape))} {options.dtype}, {adapter.device_name(device)}")
    print(f"backend: {plan.backend}")
    print(f"error against the reference: {error:.1e} (relative, over the last {'x'.join(map(str, expected.shape))})")
    print(f"speed: {ours:.1f} GB/s{beside}")


def _tune(options: argparse.Namespace) -> None:
    plan = geru.tune(*_arrays(options)[2], backend=options.backend)
    print(f"best: {plan.backend} {plan.config}")


def _shape(text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in re.split("[xX×*,]", text.strip("()[] "))]
    if len(sizes) < 2 or not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4096x4096 or 32x128x128")
    return tuple(map(int, sizes))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="geru", description="The rank-1 update, A += alpha * x yT.")
    parser.add_argument("--version", action="version", version=f"geru {geru.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(function.__name__.lstrip("_"), help=text, description=text)
        added.set_defaults(command=function)
        return added

    for sized in (
        command(_run, "update a random matrix, and print the backend, the error, and the speed beside the roof"),
        command(_tune, "time every config on a random matrix, and store the winners"),
    ):
        sized.add_argument("shape", nargs="?", type=_shape, help="default: 16384x16384 on CUDA or HIP, else 4096x4096")
        sized.add_argument("--dtype", choices=FLOATING, default="float32")
        sized.add_argument("--column-major", action="store_true")
        sized.add_argument("--backend", default=ambient_backend())
    command(_info, "list cards and backends, with the remedy for any that is unavailable")
    cache = command(_cache, "show or clear the compiled kernels and the tuning results")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache.add_argument("--only", choices=("kernels", "tuning"), help="clear just this one")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.command(options)
    except (RuntimeError, TypeError, ValueError, OSError, MemoryError) as error:
        print(f"geru: {error}", file=sys.stderr)
        return 1
    return 0
