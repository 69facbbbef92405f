"""The machine's GPUs, found without starting CUDA, which would break every process forked later."""

import functools
import os

GPU_KINDS = frozenset({"cuda", "hip"})


@functools.cache
def nvidia_cards() -> tuple[str, ...]:
    """The model of each card that the driver manages."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return tuple(map(pynvml.nvmlDeviceGetName, handles))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return ()


def missing_gpu(kinds: frozenset[str] | None) -> str | None:
    """Why the machine has no device of these kinds, or None if it has one."""
    if kinds is None or kinds - GPU_KINDS or ("hip" in kinds and os.path.exists("/dev/kfd")):
        return None
    if not nvidia_cards():
        return "no GPU was found; it needs an NVIDIA card whose driver answers `nvidia-smi`"
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return "no GPU is visible; unset CUDA_VISIBLE_DEVICES"
    return None
