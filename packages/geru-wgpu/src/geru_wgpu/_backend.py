"""The `wgpu` backend. Importing this does not import wgpu."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import geru
from geru.plugin import Compiled, Config, Problem
from geru.toolkit import DeviceInfo, GerSpec, Kernel, KernelBackend, KernelSpec, RankKSpec, RecurrentSpec
from geru_wgpu import _device, _drivers
from geru_wgpu._memory import OFFSET_BITS
from geru_wgpu._queue import Work

#: A thread has more to do before its first load than in CUDA, so it takes more vectors. This is reasoned, not measured.
_BLOCK = {"threads": 128, "rows_per_thread": 4}
#: The positions of the matrix and of `out` among a launch's operands.
_A, _OUT = 0, 5


class WgpuBackend(KernelBackend):
    api_version = 2
    priority = 25
    devices = frozenset({"wgpu"})
    libraries = frozenset({"geru_wgpu"})
    families = frozenset({"ger", "recurrent", "rank_k"})
    promises = frozenset({"batch-invariance"})
    needs = "wgpu 0.33, and a Vulkan, Metal or Direct3D 12 driver"

    def __init__(self) -> None:
        super().__init__()
        self.features -= {"engine-slots"}  # its recurrent kernel has no null slot, and no tables of slots

    def hardware(self) -> Sequence[str]:
        if not (names := _drivers.adapter_names()):
            raise geru.BackendUnavailable(_drivers.NO_DRIVER)
        return names

    def toolchain(self) -> str:
        return f"wgpu {importlib.metadata.version('wgpu')}"

    def device_info(self, architecture: str, card: str) -> DeviceInfo:
        """Every WebGPU device allows workgroups of 256 threads, with 16 KiB of memory.

        Core gives the factors of a product a quarter of `shared_bytes`, and their padding takes up to 2 KiB more.
        """
        return DeviceInfo(max_threads=256, shared_bytes=4 * (14 << 10))

    def supports(self, config: Config, architecture: str) -> bool:
        """Its tiles must be powers of two, which those of `static_n` are not."""
        return super().supports(config, architecture) and not config.get("static_n")

    def configs(self, problem: Problem) -> Sequence[Config]:
        gpu = _device.gpus[problem.device.ordinal]
        wide = {operand.dtype for operand in problem.operands if operand} & {"float64", "complex128"}
        if wide and not gpu.has_float64:
            raise geru.Unsupported(f"{min(wide)} needs a device with the features shader-f64 and shader-int64")
        configs = super().configs(problem)
        if configs[0]["family"] == "ger":  # the scalar kernel has only one block, and so keeps it
            best = {**configs[0], **_BLOCK}
            configs = sorted(configs, key=lambda config: config != best)
        return _for_software(configs) if gpu.is_software else configs

    def kernel(self, spec: KernelSpec, architecture: str) -> Kernel:
        from geru_wgpu._ger import GerKernel
        from geru_wgpu._rank_k import RankKKernel
        from geru_wgpu._recurrent import RecurrentKernel
        from geru_wgpu._scan import ScanKernel

        gpu = _device.current.get()
        if isinstance(spec, GerSpec):
            return GerKernel(gpu, spec)
        if isinstance(spec, RankKSpec):
            return RankKKernel(gpu, spec)
        assert isinstance(spec, RecurrentSpec)
        return ScanKernel(gpu, spec) if spec.tokens else RecurrentKernel(gpu, spec)

    def compile(self, problem: Problem, config: Config) -> Compiled:
        compiled, queue = super().compile(problem, config), _device.gpus[problem.device.ordinal].queue
        gather = compiled.launch
        gather(None, *_stand_ins(problem, compiled.workspace > 0))  # with no list for its work, it only compiles

        def launch(stream: int, *operands: Any) -> None:
            """Nothing is queued until all of the call is ready."""
            work: Work = []
            gather(work, *operands)
            queue.add(work)

        return replace(compiled, launch=launch)


def _for_software(configs: Sequence[Config]) -> list[Config]:
    """For each kernel the blocks with two rows for each thread, smallest first, and then the first of the others.

    A software driver gains nothing from loads in flight, and takes seconds to compile a thread with many elements.
    """
    found: list[Config] = []
    for kernel in dict.fromkeys(config.get("kernel") for config in configs):
        own = [config for config in configs if config.get("kernel") == kernel]
        small = sorted((config for config in own if config.get("rows_per_thread") == 2), key=itemgetter("threads"))
        found += small + [config for config in own if config not in small][:1]
    return found


def _stand_ins(problem: Problem, has_workspace: bool) -> list[Any]:
    """The arguments of the usual call, in which each array is in the middle of a buffer of its own."""
    addresses = [(2 * k + 1) << (OFFSET_BITS - 1) for k in range(len(problem.operands) + 1)]
    found = [address + o.misalignment if o else 0.0 for address, o in zip(addresses, problem.operands, strict=False)]
    if "out" not in problem.features:
        found[_OUT] = found[_A]
    return found + addresses[-1:] * has_workspace
