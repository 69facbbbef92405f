"""All that the GPU backends have in common: from a problem to launches of their kernels."""

import functools
import hashlib
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from geru._base.errors import Unsupported
from geru._base.interrupts import uninterrupted
from geru._base.locks import preparing
from geru._base.log import log
from geru._kernels.families import Schedule
from geru._kernels.specs import DeviceInfo, KernelSpec, LaunchArgs
from geru._ops.problem import Device, Problem
from geru._protocol.backend import API_VERSION, Backend, Compiled, Config, Launch
from geru._runtime.registry import adapter_named

#: The shared memory of a multiprocessor, for NVIDIA's generations that do not have 100 KiB, and for other makers'.
_SHARED_KIB = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228, None: 64}

_FEATURES = frozenset(
    {"batches", "out", "array-scalars", "mixed-types", "lazy-bits", "epilogue", "programs"}
    | {"step", "lazy-operands", "skip-and-gate", "store", "full-decay", "scan", "engine-slots"}
)


def _generation(architecture: str) -> int | None:
    """90 for "sm_90" and for "sm_90a"; None for another maker's."""
    family, _, number = architecture.partition("_")
    return int(number.rstrip("af")) if family == "sm" else None


def supports_pdl(architecture: str) -> bool:
    """Whether a kernel can start up while the one before it ends: CUDA's programmatic dependent launch."""
    return (_generation(architecture) or 0) >= 90


class Kernel(ABC):
    """One compiled `KernelSpec`, loaded on one device."""

    @abstractmethod
    def bind(self, args: LaunchArgs) -> Launch:
        """`launch(stream, *operands)` for these sizes. An array comes as an int, and a number as a float.

        If the backend has `symbolic_sizes`, all of those may be symbols, so the launch must go through `perform`.
        """

    @abstractmethod
    def source(self) -> str:
        """The generated code."""

    def warm_up(self, spec: KernelSpec) -> None:
        """Make a launch of no blocks, for a kernel that allows one.

        A toolchain may leave loading to the first launch. This brings a failure forward into compiling.
        """
        bounds, divisors = spec.counts
        args = LaunchArgs(0, (0,) * bounds, ((1, 1, 0),) * divisors, ((0,) * spec.rank,) * len(spec.tensors))
        self.bind(args)(0, *(0 if tensor.dtype else 0.0 for tensor in spec.tensors))


class KernelBackend(Backend):
    """A backend that compiles a kernel for each `KernelSpec`, and leaves layouts and arithmetic to core.

    Attributes:
        families: Those that `kernel` can compile. Every backend has "ger" and "recurrent". With "rank_k" it is offered
            `rank_k`, and with "buffer" as well it can defer updates. "chunk" makes some scans faster.
    """

    takes = "addresses"
    devices: frozenset[str] | None = frozenset({"cuda"})
    families: frozenset[str]

    def __init_subclass__(cls) -> None:
        if getattr(cls, "api_version", API_VERSION) < API_VERSION:
            raise ImportError(f"{cls.__name__} has api_version {cls.api_version}", name="geru.toolkit")

    def __init__(self) -> None:
        self.features = _FEATURES | ({"rank-k"} if "rank_k" in self.families else set())
        self.features |= {"deferred"} if {"rank_k", "buffer"}.issubset(self.families) else set()
        self._kernels: dict[tuple[KernelSpec, Device], Kernel] = {}

    @abstractmethod
    def kernel(self, spec: KernelSpec, architecture: str) -> Kernel:
        """Compile and load a kernel. This is called once for each spec and device, with that device current."""

    @abstractmethod
    def toolchain(self) -> str:
        """The compiler's name and version."""

    def device_info(self, architecture: str, card: str) -> DeviceInfo:
        """The facts about a device, given its instruction set and its model."""
        # The distance comes from sweeps on an H100 and an H200. At three times as far, data is evicted before its
        # use and read twice. So it would be in a smaller L2, such as that of a MIG slice.
        prefetch_bytes = 7 << 20 if architecture == "sm_90" and "MIG" not in card else 0
        generation, types = _generation(architecture), {"float16", "bfloat16"}
        if generation:
            types |= {"float32", "float64"} if generation in (90, 100) else {"float32"}
        shared_bytes = _SHARED_KIB.get(generation, 100) << 10
        return DeviceInfo(prefetch_bytes=prefetch_bytes, shared_bytes=shared_bytes, mma_types=frozenset(types))

    def supports(self, config: Config, architecture: str) -> bool:
        """Whether its kernels can have that config. Core passes over the others, and takes the next best."""
        return config["family"] in self.families

    def fingerprint(self) -> str:
        """The toolchain, and a digest of the backend's source and of the parts of core that shape its kernels."""
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        return f"{self.toolchain()} {_source_digest(Path(inspect.getfile(type(self))))}"

    def _schedule(self, problem: Problem) -> Schedule:
        architecture, card, processors = _describe(problem.library, problem.device)
        info = self.device_info(architecture, card)
        info = replace(info, processors=info.processors or processors)
        return Schedule(problem, info, functools.partial(self.supports, architecture=architecture))

    def configs(self, problem: Problem) -> Sequence[Config]:
        """The candidates of each family that can run the problem."""
        architecture = _describe(problem.library, problem.device)[0]
        what, oldest = ("converting to float8", 89) if problem.out.dtype.startswith("float8") else ("it", 80)
        if (_generation(architecture) or oldest) < oldest:
            raise Unsupported(f"{what} needs sm_{oldest} or later, and this card is {architecture}")
        return self._schedule(problem).configs

    def compile(self, problem: Problem, config: Config) -> Compiled:
        """Ask `kernel` for each spec that is needed and not yet loaded, and bind it to its sizes."""
        launches, workspace = self._schedule(problem).launches(config)
        kernels = [self._kernel(own.spec, problem) for own in launches]
        bound = [(kernel.bind(own.args), own.tensors) for kernel, own in zip(kernels, launches, strict=True)]

        def launch(stream: int, *arguments: Any) -> None:
            for launch_kernel, tensors in bound:
                launch_kernel(stream, *[tensor.argument(arguments) for tensor in tensors])

        def source() -> str:
            with preparing:
                return "\n".join(kernel.source() for kernel in dict.fromkeys(kernels))

        def summary() -> str:
            return "\n".join(f"{own.args.blocks} blocks of {own.spec}" for own in launches) or "none, as it has no work"

        # Core sees how many launches a symbolic call makes, and holds Ctrl-C back by itself.
        is_safe = self.symbolic_sizes or len(launches) == 1
        return Compiled(launch if is_safe else uninterrupted(launch), source, workspace, summary)

    def _kernel(self, spec: KernelSpec, problem: Problem) -> Kernel:
        key = spec, problem.device
        if (kernel := self._kernels.get(key)) is not None:
            log.debug("kernel cache hit: %s", spec)
            return kernel
        with preparing:
            if key not in self._kernels:
                start = time.perf_counter()
                self._kernels[key] = self.kernel(spec, _describe(problem.library, problem.device)[0])
                log.debug("compiled or loaded in %.2f s: %s", time.perf_counter() - start, spec)
            return self._kernels[key]


@functools.cache
def _describe(library: str, device: Device) -> tuple[str, str, int]:
    """The architecture, the model and the count of multiprocessors. The driver is slow to say."""
    adapter = adapter_named(library)
    return adapter.architecture(device), adapter.device_name(device), adapter.processors(device)


def _source_digest(module: Path) -> str:
    """Changes with the backend's kernels, and with the analysis and the arithmetic that feed them."""
    folders = [Path(__file__).parent.with_name(name) for name in ("_ir", "_ops", "_kernels", "toolkit")]
    if module.with_name("__init__.py").exists():  # the folder of a lone module may hold all of site-packages
        folders.append(module.parent)
    files = [module, *(file for folder in folders for file in sorted(folder.rglob("*")))]
    sources = (file.read_bytes() for file in files if file.is_file() and file.parent.name != "__pycache__")
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
