"""All that the GPU backends have in common: from a problem to launches of their kernels."""

import functools
import hashlib
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from geru._base.errors import Unsupported
from geru._base.locks import preparing
from geru._base.log import log
from geru._ops.problem import Device, Problem
from geru._ops.recipe import parse
from geru._protocol.backend import API_VERSION, Backend, Compiled, Config, Launch
from geru._protocol.target import Target
from geru._runtime.registry import adapter_named
from geru._schedule.families import schedule_of
from geru._schedule.schedule import Schedule
from geru._schedule.variant import Geometry, Variant

#: The shared memory of a multiprocessor, for NVIDIA's generations that do not have 100 KiB, and for other makers'.
_SHARED_KIB = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228, None: 64}
_FEATURES = frozenset(
    {"batches", "out", "array-scalars", "mixed-types", "lazy-bits", "epilogue", "programs"}
    | {"step", "lazy-operands", "skip-and-gate", "store", "full-decay"}
)
_FEATURE_OF_A_WALK = {"product": "rank-k", "tokens": "scan"}


def _generation(architecture: str) -> int | None:
    """90 for "sm_90" and for "sm_90a"; None for another maker's."""
    family, _, number = architecture.partition("_")
    return int(number.rstrip("af")) if family == "sm" else None


def overlaps_launches(architecture: str) -> bool:
    """Whether a kernel can start up while the one before it ends: CUDA's programmatic dependent launch."""
    return (_generation(architecture) or 0) >= 90


class Kernel(ABC):
    """One compiled `Variant`, loaded on one device."""

    @abstractmethod
    def bind(self, geometry: Geometry) -> Launch:
        """`launch(stream, *operands)` for these sizes. An array comes as an int, and a number as a float.

        This runs for every new size, so it should be quick.
        """

    @abstractmethod
    def source(self) -> str:
        """The generated code."""

    def rehearse(self, variant: Variant) -> None:
        """Make a launch of no blocks, for a kernel that allows one.

        A toolchain may leave loading to the first launch. This brings a failure forward into compiling.
        """
        bounds, divisors = variant.counts
        geometry = Geometry(0, (0,) * bounds, ((1, 1, 0),) * divisors, ((0,) * variant.rank,) * len(variant.slots))
        self.bind(geometry)(0, *(0 if operand.dtype else 0.0 for operand in variant.slots))


class KernelBackend(Backend):
    """A backend that implements the walks of `Variant`, and leaves layouts and arithmetic to core.

    Attributes:
        walks: The walks that `kernel` can compile. Every backend has "tiles", "flat" and "lines". With "product" it is
            offered `rank_k`, and with "tokens" `scan`. It may also have "windows".
    """

    takes = "addresses"
    devices: frozenset[str] | None = frozenset({"cuda"})
    walks: frozenset[str]

    def __init_subclass__(cls) -> None:
        if getattr(cls, "api_version", API_VERSION) < API_VERSION:
            raise ImportError(f"{cls.__name__} has api_version {cls.api_version}", name="geru.toolkit")

    def __init__(self) -> None:
        self.features = _FEATURES.union(name for walk, name in _FEATURE_OF_A_WALK.items() if walk in self.walks)
        self._kernels: dict[tuple[Variant, Device], Kernel] = {}
        #: Core asks for a problem's configs and then compiles one, and both need this.
        self._latest: tuple[Problem, Schedule] | None = None

    @abstractmethod
    def kernel(self, variant: Variant, architecture: str) -> Kernel:
        """Compile and load a kernel. This is called once per variant and device, with that device current."""

    @abstractmethod
    def toolchain(self) -> str:
        """The compiler's name and version."""

    def describe_target(self, architecture: str, card: str) -> Target:
        """The facts about a device, given its instruction set and its model."""
        # The distance comes from sweeps on an H100 and an H200. At three times as far, data is evicted before its
        # use and read twice. So it would be in a smaller L2, such as that of a MIG slice.
        prefetch_bytes = 7 << 20 if architecture == "sm_90" and "MIG" not in card else 0
        generation, types = _generation(architecture), {"float16", "bfloat16"}
        if generation:
            types |= {"float32", "float64"} if generation in (90, 100) else {"float32"}
        shared_bytes = _SHARED_KIB.get(generation, 100) << 10
        return Target(prefetch_bytes=prefetch_bytes, shared_bytes=shared_bytes, tensor_types=frozenset(types))

    def fingerprint(self) -> str:
        """The toolchain, and a digest of the backend's source and of the parts of core that shape its kernels."""
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        return f"{self.toolchain()} {_source_digest(Path(inspect.getfile(type(self))))}"

    def _schedule(self, problem: Problem) -> Schedule:
        latest = self._latest
        if latest is None or latest[0] is not problem:
            target = self.describe_target(*_describe(problem.library, problem.device))
            target = replace(target, processors=target.processors or _processors(problem.library, problem.device))
            latest = self._latest = problem, schedule_of(problem, target)
        return latest[1]

    def configs(self, problem: Problem) -> Sequence[Config]:
        """Each walk that suits the problem, with several shapes of block."""
        architecture, _ = _describe(problem.library, problem.device)
        what, oldest = ("converting to float8", 89) if problem.out.dtype.startswith("float8") else ("it", 80)
        if (_generation(architecture) or oldest) < oldest:
            raise Unsupported(f"{what} needs sm_{oldest} or later, and this card is {architecture}")
        return self._schedule(problem).configs(problem.shape)

    def compile(self, problem: Problem, config: Config) -> Compiled:
        """Ask `kernel` for each variant that is needed and not yet loaded, and bind it to its geometry.

        New sizes of the same kind skip this and `configs`. A subclass that must see each one sets `resize` to None.
        """
        schedule, used = self._schedule(problem), []

        def bind(variant: Variant, geometry: Geometry) -> Launch:
            used.append((variant, geometry.blocks, kernel := self._kernel(variant, problem)))
            return kernel.bind(geometry)

        def source() -> str:
            with preparing:
                return "\n".join(kernel.source() for kernel in dict.fromkeys(kernel for _, _, kernel in used))

        def summary() -> str:
            guess, reason = schedule.configs(problem.shape)[0]["walk"], schedule.reason(problem.shape)
            lines = [f"{blocks} blocks of {variant}" for variant, blocks, _ in used]
            return "\n".join([*lines, reason if guess == config["walk"] else f"the best guess was {guess}: {reason}"])

        launch, workspace = schedule.launch(problem.shape, problem.a.shape[0], config, bind)
        resize = None if parse(problem.recipe).has_tokens else _Resizer(schedule, self._kernels, problem.device)
        return Compiled(launch, source, workspace, summary, resize)

    def _kernel(self, variant: Variant, problem: Problem) -> Kernel:
        key = variant, problem.device
        if (kernel := self._kernels.get(key)) is not None:
            log.debug("kernel cache hit: %s", variant)
            return kernel
        with preparing:
            if key not in self._kernels:
                start = time.perf_counter()
                self._kernels[key] = self.kernel(variant, _describe(problem.library, problem.device)[0])
                log.debug("compiled or loaded in %.2f s: %s", time.perf_counter() - start, variant)
            return self._kernels[key]


class _Resizer:
    """`Compiled.resize`, for the sizes whose kernels are loaded."""

    def __init__(self, schedule: Schedule, kernels: dict[tuple[Variant, Device], Kernel], device: Device) -> None:
        self._schedule, self._kernels, self._device = schedule, kernels, device
        #: Hashing a variant is slow, and the schedule mostly gives the very same object again.
        self._last: tuple[Variant, Kernel] | None = None

    def __call__(self, shape: tuple[int, ...], slots: int, config: Config | None) -> tuple[Launch, int] | None:
        try:
            return self._schedule.launch(shape, slots, config, self._bind)
        except (KeyError, Unsupported):
            return None

    def _bind(self, variant: Variant, geometry: Geometry) -> Launch:
        last = self._last
        if last is None or last[0] is not variant:
            last = self._last = variant, self._kernels[variant, self._device]
        return last[1].bind(geometry)


@functools.cache
def _describe(library: str, device: Device) -> tuple[str, str]:
    """The architecture and the model. The driver is slow to say."""
    adapter = adapter_named(library)
    return adapter.architecture(device), adapter.device_name(device)


@functools.cache
def _processors(library: str, device: Device) -> int:
    return adapter_named(library).processors(device)


def _source_digest(module: Path) -> str:
    """Changes with the backend's kernels, and with the analysis and the arithmetic that feed them."""
    folders = [Path(__file__).parent.with_name(room) for room in ("_math", "_ops", "_schedule", "toolkit")]
    if module.with_name("__init__.py").exists():  # the folder of a lone module may hold all of site-packages
        folders.append(module.parent)
    files = [module, *(file for folder in folders for file in sorted(folder.rglob("*")))]
    sources = (file.read_bytes() for file in files if file.is_file() and file.parent.name != "__pycache__")
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
