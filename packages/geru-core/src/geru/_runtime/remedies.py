"""Install commands for error messages. geru is on no package index, so they point to where core came from."""

import json
import shlex
from pathlib import Path
from urllib.parse import urlparse

from geru._base.locks import preparing

#: For each of the project's backends, the packages to install.
PACKAGES = {
    "cupy": ("geru-cupy[cu12]",),
    "cute": ("geru-torch", "geru-cute"),
    "numba": ("geru-numba",),
    "torch": ("geru-torch",),
    "triton": ("geru-torch", "geru-triton"),
    "wgpu": ("geru-wgpu",),
}


def install_command(backend: str) -> str:
    with preparing:
        from importlib.metadata import distribution
        from urllib.request import url2pathname

    # pip records the folder or URL of whatever it did not find by name (PEP 610).
    origin = json.loads(distribution("geru-core").read_text("direct_url.json") or "{}")
    packages, where = PACKAGES[backend], ""
    if "vcs_info" in origin:
        url = f"git+{origin['url']}@{origin['vcs_info']['commit_id']}"
        wanted = [f"{name} @ {url}#subdirectory=packages/{name.partition('[')[0]}" for name in packages]
    else:
        folder = Path(url2pathname(urlparse(origin.get("url", "")).path)).parent
        if "dir_info" in origin and (folder / "geru-torch").is_dir():
            wanted = [str(folder / name) for name in packages]
        else:
            wanted, where = [f"./packages/{name}" for name in packages], "in a clone of geru, "
    return f"{where}pip install {shlex.join(wanted)}" + " (or [cu13], for CUDA 13)" * (backend == "cupy")
