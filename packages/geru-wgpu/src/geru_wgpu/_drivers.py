"""The machine's WebGPU adapters. Run as a script, this prints a line for each."""

import contextlib
import functools
import subprocess
import sys
from typing import Any

NO_DRIVER = (
    "no WebGPU adapter was found; install your GPU's Vulkan driver. On Debian and Ubuntu, "
    "`apt install mesa-vulkan-drivers` brings those for AMD and Intel, and one in software"
)
_SECONDS_TO_ANSWER = 60


def adapters() -> list[Any]:
    """The best first. This starts their drivers, which do not survive a `fork`."""
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    with contextlib.suppress(RuntimeError):  # the program has started wgpu already
        set_instance_extras(backends=["Primary"])  # which leaves out OpenGL
    ranks = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
    return sorted(wgpu.gpu.enumerate_adapters_sync(), key=lambda adapter: ranks.get(adapter.info["adapter_type"], 2))


def is_software(adapter: Any) -> bool:
    return adapter.info["adapter_type"] == "CPU"


def name_of(adapter: Any) -> str:
    software = ", software only" if is_software(adapter) else ""
    return f"{adapter.info['device']} through {adapter.info['backend_type']}{software}"


@functools.cache
def adapter_names() -> list[str]:
    """Another process asks the drivers, so that this one may still fork."""
    done = subprocess.run([sys.executable, "-P", __file__], capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER)
    if done.returncode:
        raise RuntimeError(f"wgpu ended with status {done.returncode}: {done.stderr.strip()[-300:]}")
    return done.stdout.splitlines()


if __name__ == "__main__":
    for found in adapters():
        print(f"{name_of(found)} ({found.info['description']})")
