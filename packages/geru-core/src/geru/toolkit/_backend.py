"""All that the GPU backends have in common: from a problem to launches of their kernels."""

import functools
import hashlib
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from geru._base.errors import Unsupported
from geru._base.locks import preparing
from geru._base.log import log
from geru._ops.problem import Device, Problem
from geru._protocol.backend import Backend, Compiled, Config, Launch
from geru._runtime.registry import adapter_named
from geru._schedule.schedule import Schedule
from geru._schedule.variant import Geometry, Variant


def _generation(architecture: str) -> int | None:
    family, _, number = architecture.partition("_")
    return int(number) if family == "sm" else None


def overlaps_launches(architecture: str) -> bool:
    """Whether a kernel can start up while the one before it ends: CUDA's programmatic dependent launch."""
    return (_generation(architecture) or 0) >= 90


class Kernel(ABC):
    """One compiled `Variant`, loaded on one device."""

    @abstractmethod
    def bind(self, geometry: Geometry) -> Launch:
        """`launch(stream, *slots)` for these sizes. An array's slot is an int, and a number's a float."""

    @abstractmethod
    def source(self) -> str:
        """The generated code."""

    def rehearse(self, variant: Variant) -> None:
        """Make a launch of no blocks, for a kernel that allows one.

        A toolchain may leave loading to the first launch. This brings a failure forward into compiling.
        """
        bounds, divisors = variant.counts
        geometry = Geometry(0, (0,) * bounds, ((1, 1, 0),) * divisors, ((0,) * variant.rank,) * len(variant.slots))
        self.bind(geometry)(0, *(0 if slot.dtype else 0.0 for slot in variant.slots))


class KernelBackend(Backend):
    """A backend that implements the walks of `Variant`, and leaves layouts and arithmetic to core."""

    takes = "addresses"
    devices: frozenset[str] | None = frozenset({"cuda"})
    features = frozenset({"batches", "out", "array-scalars", "mixed-types", "lazy-bits", "epilogue", "step"})

    def __init__(self) -> None:
        self._kernels: dict[tuple[Variant, Device], Kernel] = {}

    @abstractmethod
    def kernel(self, variant: Variant, architecture: str) -> Kernel:
        """Compile and load a kernel. This is called once per variant and device, with that device current."""

    @abstractmethod
    def toolchain(self) -> str:
        """The compiler's name and version."""

    def fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        return f"{self.toolchain()} {_source_digest(Path(inspect.getfile(type(self))))}"

    def configs(self, problem: Problem) -> Sequence[Config]:
        architecture = _architecture(problem)
        what, oldest = ("converting to float8", 89) if problem.out.dtype.startswith("float8") else ("it", 80)
        if (_generation(architecture) or oldest) < oldest:
            raise Unsupported(f"{what} needs sm_{oldest} or later, and this card is {architecture}")
        return Schedule(problem).configs()

    def compile(self, problem: Problem, config: Config) -> Compiled:
        kernels = []

        def launcher(variant: Variant, geometry: Geometry) -> Launch:
            kernels.append(self._kernel(variant, problem))
            return kernels[-1].bind(geometry)

        def source() -> str:
            with preparing:
                return "\n".join(kernel.source() for kernel in dict.fromkeys(kernels))

        schedule = Schedule(problem, _prefetch_bytes(problem.library, problem.device))
        launch, workspace = schedule.launch(config, launcher)
        return Compiled(launch, source, workspace)

    def _kernel(self, variant: Variant, problem: Problem) -> Kernel:
        key = variant, problem.device
        if (kernel := self._kernels.get(key)) is not None:
            log.debug("kernel cache hit: %s", variant)
            return kernel
        with preparing:
            if key not in self._kernels:
                start = time.perf_counter()
                self._kernels[key] = self.kernel(variant, _architecture(problem))
                log.debug("compiled or loaded in %.2f s: %s", time.perf_counter() - start, variant)
            return self._kernels[key]


def _architecture(problem: Problem) -> str:
    return adapter_named(problem.library).architecture(problem.device)


@functools.cache
def _prefetch_bytes(library: str, device: Device) -> int:
    """How far ahead to prefetch, from sweeps on an H100 and an H200.

    At three times this, data is evicted before its use and read twice. So it would be in a smaller L2, such as a
    MIG slice's.
    """
    adapter = adapter_named(library)
    return 7 << 20 if adapter.architecture(device) == "sm_90" and "MIG" not in adapter.device_name(device) else 0


def _source_digest(module: Path) -> str:
    """Changes with the backend's kernels, and with the analysis and the arithmetic that feed them."""
    folders = [Path(__file__).parent.with_name(room) for room in ("_math", "_ops", "_schedule", "toolkit")]
    if module.with_name("__init__.py").exists():  # the folder of a lone module may hold all of site-packages
        folders.append(module.parent)
    files = [module, *(file for folder in folders for file in sorted(folder.rglob("*")))]
    sources = (file.read_bytes() for file in files if file.is_file() and file.parent.name != "__pycache__")
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
