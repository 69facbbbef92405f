"""The machine's GPUs, found without starting CUDA, which would break every process forked later."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from geru._base.locks import preparing
from geru._ops.problem import GPU_KINDS


class Driver(NamedTuple):
    #: The model of each card that this process may use.
    cards: tuple[str, ...] = ()
    #: Its own version, and the latest CUDA that it supports.
    version: str = ""
    #: The major version of that CUDA, or 0 if it is not known.
    cuda: int = 0


@functools.cache
def nvidia_driver() -> Driver:
    with preparing:
        import pynvml

        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return Driver()
        try:
            handles = [
                _answer(pynvml.nvmlDeviceGetHandleByIndex, k) for k in range(_answer(pynvml.nvmlDeviceGetCount) or 0)
            ]
            names = [_answer(pynvml.nvmlDeviceGetName, h) or "an NVIDIA card" for h in handles if h is not None]
            own, cuda = _answer(pynvml.nvmlSystemGetDriverVersion), _answer(pynvml.nvmlSystemGetCudaDriverVersion)
            if not (own and cuda):
                return Driver(tuple(names))
            return Driver(tuple(names), f"{own}, for CUDA {cuda // 1000}.{cuda % 1000 // 10}", cuda // 1000)
        finally:
            _answer(pynvml.nvmlShutdown)


def _answer(question: Callable[..., Any], *arguments: Any) -> Any:
    """NVML's answer, or None. A container may deny access to one card, and on WSL a name may not be UTF-8."""
    import pynvml

    try:
        return question(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def missing_gpu(kinds: frozenset[str] | None) -> str | None:
    """Why the machine has no device of these kinds, or None if it has one."""
    if kinds is None or kinds - GPU_KINDS or ("hip" in kinds and os.path.exists("/dev/kfd")):
        return None
    if not nvidia_driver().cards:
        return "no GPU was found; it needs an NVIDIA card whose driver answers `nvidia-smi`"
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return "no GPU is visible; unset CUDA_VISIBLE_DEVICES"
    return None
