"""Compiling a kernel with NVRTC. It needs no GPU, and no folder of CuPy's."""

from typing import Literal

from cupy.cuda import nvrtc

from geru.toolkit import KernelSpec
from geru_cupy._source import source

# The last is what CuPy adds to every kernel, so the same source also works in a `cupy.RawKernel`.
OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "-ftz=true")


def compile_kernel(spec: KernelSpec, architecture: str, output: Literal["cubin", "ptx"] = "cubin") -> bytes:
    program = nvrtc.createProgram(source(spec, architecture), "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"-arch={architecture}"])
        return nvrtc.getCUBIN(program) if output == "cubin" else nvrtc.getPTX(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def newest_known(architecture: str) -> str:
    """The architecture itself; or, for a card that is newer than NVRTC, one whose PTX the driver can translate."""
    number = int(architecture.removeprefix("sm_"))
    return f"sm_{max(known for known in nvrtc.getSupportedArchs() if known <= number)}"
