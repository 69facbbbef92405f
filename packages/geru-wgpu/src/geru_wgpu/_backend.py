"""The `wgpu` backend. Importing this does not import wgpu."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import geru
from geru.plugin import Compiled, Config, Problem
from geru.toolkit import DeviceInfo, Kernel, KernelBackend, KernelSpec
from geru_wgpu import _device, _drivers
from geru_wgpu._memory import OFFSET_BITS
from geru_wgpu._queue import Work

#: A thread has more to do before its first load than in CUDA, so it takes more vectors. This is reasoned, not measured.
_BLOCK = {"threads": 128, "unroll": 4}
#: With one vector to a thread, a longer row that runs down a tile could need more threads than a group has.
_SHORT_ROW = 256
#: The positions of the matrix and of `out` among a launch's operands.
_A, _OUT = 0, 5


class WgpuBackend(KernelBackend):
    api_version = 2
    priority = 25
    devices = frozenset({"wgpu"})
    libraries = frozenset({"geru_wgpu"})
    walks = frozenset({"tiles", "flat", "lines"})
    promises = frozenset({"batch-invariance"})
    needs = "wgpu 0.33, and a Vulkan, Metal or Direct3D 12 driver"

    def hardware(self) -> Sequence[str]:
        if not (names := _drivers.adapter_names()):
            raise geru.BackendUnavailable(_drivers.NO_DRIVER)
        return names

    def toolchain(self) -> str:
        return f"wgpu {importlib.metadata.version('wgpu')}"

    def device_info(self, architecture: str, card: str) -> DeviceInfo:
        """Every WebGPU device allows groups of 256 threads."""
        return DeviceInfo(max_threads=256)

    def configs(self, problem: Problem) -> Sequence[Config]:
        gpu = _device.gpus[problem.device.ordinal]
        wide = {operand.dtype for operand in problem.operands if operand} & {"float64", "complex128"}
        if wide and not gpu.has_float64:
            raise geru.Unsupported(f"{min(wide)} needs a device with the features shader-f64 and shader-int64")
        configs = super().configs(problem)
        best = configs[0] if configs[0]["walk"] == "lines" else {**configs[0], **_BLOCK}
        configs = sorted(configs, key=lambda config: config != best)
        return _for_software(configs, problem) if gpu.is_software else configs

    def kernel(self, spec: KernelSpec, architecture: str) -> Kernel:
        from geru_wgpu._kernel import WgpuKernel

        return WgpuKernel(_device.current.get(), spec)

    def compile(self, problem: Problem, config: Config) -> Compiled:
        compiled, queue = super().compile(problem, config), _device.gpus[problem.device.ordinal].queue
        gather = compiled.launch
        gather(None, *_stand_ins(problem, compiled.workspace > 0))  # with no list for its work, it only compiles

        def launch(stream: int, *operands: Any) -> None:
            """Nothing is queued until all of the call is ready."""
            work: Work = []
            gather(work, *operands)
            queue.add(work)

        return replace(compiled, launch=launch, resize=None)  # its configs and its bindings depend on the sizes


def _for_software(configs: Sequence[Config], problem: Problem) -> list[Config]:
    """For each walk two small blocks, and then the first that a GPU would try.

    A software driver gains nothing from loads in flight, and takes seconds to compile a thread with many elements.
    """
    found: list[Config] = []
    for walk in dict.fromkeys(config["walk"] for config in configs):
        unroll = 2 if walk == "lines" and problem.shape[-1] > _SHORT_ROW else 1
        found += [{"walk": walk, "threads": threads, "unroll": unroll} for threads in (128, 256)]
        found.append(next(config for config in configs if config["walk"] == walk and config not in found))
    return found


def _stand_ins(problem: Problem, has_workspace: bool) -> list[Any]:
    """The arguments of the usual call, in which each array is in the middle of a buffer of its own."""
    addresses = [(2 * k + 1) << (OFFSET_BITS - 1) for k in range(len(problem.operands) + 1)]
    found = [address + o.misalignment if o else 0.0 for address, o in zip(addresses, problem.operands, strict=False)]
    if "out" not in problem.features:
        found[_OUT] = found[_A]
    return found + addresses[-1:] * has_workspace
