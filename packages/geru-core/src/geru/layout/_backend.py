"""All that the GPU backends have in common: from a problem to launches of their kernels."""

import functools
import hashlib
import inspect
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from geru._log import log
from geru._problem import Device, Problem
from geru._protocol import Backend, Compiled, Config, Launch
from geru.layout._space import spaces
from geru.layout._variant import Geometry, Variant
from geru.layout._walks import Walks

# (threads, vectors per thread), best guess first.
_BLOCKS = ((128, 4), (256, 2), (128, 2), (256, 4), (256, 1), (128, 8))

# The compilers are not safe to enter from two threads.
_compiling = threading.RLock()


class Kernel(ABC):
    """One compiled `Variant`, loaded on one device."""

    @abstractmethod
    def bind(self, geometry: Geometry) -> Launch:
        """The launch for these sizes. It takes addresses."""

    @abstractmethod
    def source(self) -> str:
        """The generated code."""


class KernelBackend(Backend):
    """A backend that implements the two walks of `Variant`, and leaves all layout questions to core."""

    takes = "addresses"
    devices: frozenset[str] | None = frozenset({"cuda"})
    features = frozenset({"batches", "out", "array-scalars", "mixed-types", "lazy-bits"})

    def __init__(self) -> None:
        self._kernels: dict[tuple[Variant, Device], Kernel] = {}

    @abstractmethod
    def kernel(self, variant: Variant, device: Device) -> Kernel:
        """Compile and load a kernel. This is called once per variant and device, with that device current."""

    @abstractmethod
    def toolchain(self) -> str:
        """The compiler's name and version."""

    def fingerprint(self) -> str:
        return f"{self.toolchain()} {_source_digest(Path(inspect.getfile(type(self))).parent)}"

    def configs(self, problem: Problem) -> Sequence[Config]:
        pieces = spaces(problem)
        walks = Walks(problem, pieces[0]).ranked(*_BLOCKS[0]) if pieces else ["flat"]
        return [{"walk": walk, "threads": t, "unroll": u} for walk in walks for t, u in _BLOCKS]

    def compile(self, problem: Problem, config: Config) -> Compiled:
        kernels, launches = [], []
        for space in spaces(problem):
            walks = Walks(problem, space)
            walk = walks.tiles if config["walk"] == "tiles" and walks.separable else walks.flat
            variant, geometry = walk(int(config["threads"]), int(config["unroll"]))
            kernels.append(self._kernel(variant, problem.device))
            launches.append(_placed(kernels[-1].bind(geometry), space.swapped, walks.offsets))

        def launch_all(*arguments: Any) -> None:
            for launch in launches:
                launch(*arguments)

        def source() -> str:
            with _compiling:
                return "\n".join(kernel.source() for kernel in dict.fromkeys(kernels))

        return Compiled(launches[0] if len(launches) == 1 else launch_all, source)

    def _kernel(self, variant: Variant, device: Device) -> Kernel:
        kernel = self._kernels.get((variant, device))
        if kernel is not None:
            log.debug("kernel cache hit: %s", variant)
            return kernel
        with _compiling:
            if (variant, device) not in self._kernels:
                start = time.perf_counter()
                self._kernels[variant, device] = self.kernel(variant, device)
                log.debug("compiled or loaded in %.2f s: %s", time.perf_counter() - start, variant)
            return self._kernels[variant, device]


def _placed(launch: Launch, swapped: bool, offsets: list[int]) -> Launch:
    """The launch, taking the caller's operands instead of those of the space."""
    if not any(offsets):
        if not swapped:
            return launch
        return lambda stream, a, x, y, alpha, beta, out: launch(stream, a, y, x, alpha, beta, out)

    def moved(stream: int, a: int, x: int, y: int, alpha: Any, beta: Any, out: int) -> None:
        operands = (a, y, x, alpha, beta, out) if swapped else (a, x, y, alpha, beta, out)
        launch(stream, *(value + offset for value, offset in zip(operands, offsets, strict=True)))

    return moved


@functools.cache
def _source_digest(package: Path) -> str:
    """Changes with the backend's kernels and with the analysis that feeds them."""
    files = sorted(f for root in (package, Path(__file__).parent) for f in root.glob("*.*") if f.is_file())
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
