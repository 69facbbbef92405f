"""Install commands for error messages. geru is on no package index, so they point to where core came from."""

import importlib.util
import json
import runpy
import shlex
from pathlib import Path
from urllib.parse import urlparse

from geru._base.locks import preparing
from geru._runtime import cards

#: For each of the project's backends, the packages to install.
PACKAGES = {
    "cupy": ("geru-cupy",),
    "cute": ("geru-torch", "geru-cute"),
    "numba": ("geru-numba",),
    "torch": ("geru-torch",),
    "triton": ("geru-torch", "geru-triton"),
    "wgpu": ("geru-wgpu",),
}


def _cuda_version() -> int:
    """The CUDA that CuPy should be built for: 12 or 13. It shares its CUDA libraries with torch, so it must match that.

    Without a CUDA build of torch it is 13, as for the torch that pip would install, unless the driver is too old.
    """
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin:  # importing torch would take seconds
        built_for = runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]
        if built_for:
            return int(built_for.partition(".")[0])
    return 12 if 0 < cards.nvidia_driver().cuda < 13 else 13


def install_command(backend: str) -> str:
    """The pip command that installs one of geru's own backends, with what it needs on this machine."""
    with preparing:
        from importlib.metadata import distribution
        from urllib.request import url2pathname

    # pip records the folder or URL of whatever it did not find by name (PEP 610).
    origin = json.loads(distribution("geru-core").read_text("direct_url.json") or "{}")
    packages, where = PACKAGES[backend], ""
    if backend == "cupy":
        packages = (f"geru-cupy[cu{_cuda_version()}]",)
    if "vcs_info" in origin:
        url = f"git+{origin['url']}@{origin['vcs_info']['commit_id']}"
        wanted = [f"{name} @ {url}#subdirectory=packages/{name.partition('[')[0]}" for name in packages]
    else:
        folder = Path(url2pathname(urlparse(origin.get("url", "")).path)).parent
        if "dir_info" in origin and (folder / "geru-torch").is_dir():
            wanted = [str(folder / name) for name in packages]
        else:
            wanted, where = [f"./packages/{name}" for name in packages], "in a clone of geru, "
    return f"{where}pip install {shlex.join(wanted)}"
