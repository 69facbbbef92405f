"""The one virtual environment that the nox sessions share.

It borrows the packages of the Python that runs nox and downloads only what that lacks, so sessions also
work on a GPU host with no network. `nox -s install` is what proves the declared dependencies.
"""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import nox
from filelock import FileLock

from asv_bench.borrow import OFFLINE, lend_packages

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / ".nox" / f"shared-{sys.version_info.major}.{sys.version_info.minor}"
PYTHON = str(FOLDER / "bin" / "python")
PACKAGES = {f.parent.name: f.parent for f in sorted(ROOT.glob("packages/*/pyproject.toml"))}
PACKAGES["geru-conformance"] = ROOT / "conformance"
#: What development installs where a package allows a range. ml_dtypes 0.7.0 takes seconds to import, and the tests
#: start a hundred processes that need it, so it is left to `nox -s install` to try the newest.
TESTED = {"torch": "torch==2.13.0", "ml-dtypes": "ml_dtypes==0.6.0"}

_LIST = "import importlib.metadata as m, json; print(json.dumps([d.name for d in m.distributions()]))"


def cuda_version() -> int | None:
    """The major version that the driver supports, or None without a GPU."""
    if not shutil.which("nvidia-smi"):
        return None
    found = re.search(
        r"CUDA (?:UMD )?Version\s*: (\d+)", subprocess.run(["nvidia-smi"], capture_output=True, text=True).stdout
    )
    return int(found[1]) if found else None


def _cuda_for_cupy(present: set[str]) -> int:
    """CuPy shares its CUDA libraries with torch, so it must be built for the same version."""
    ask = "import torch; print(int(float(torch.version.cuda or 0)))"
    of_torch = int(subprocess.check_output([PYTHON, "-c", ask])) if "torch" in present else 0
    return of_torch or cuda_version() or 13


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def _closure(wanted: list[str], present: set[str]) -> list[str]:
    """With the dependencies of the project's own packages."""
    found = dict.fromkeys(wanted)
    for name in (name for name in map(_name, wanted) if name in PACKAGES):
        project = tomllib.loads((PACKAGES[name] / "pyproject.toml").read_text())["project"]
        needs = project["dependencies"]
        if name == "geru-cupy" and not any(other.startswith("cupy") for other in present):
            needs = needs + project["optional-dependencies"][f"cu{_cuda_for_cupy(present)}"]
        if name == "geru-triton":
            needs = needs + project["optional-dependencies"]["triton"]
        found |= dict.fromkeys(_closure(needs, present))
    return list(found)


def provide(session: nox.Session, *wanted: str) -> None:
    """Make sure of these requirements. The project's own packages are installed as editable."""
    FOLDER.parent.mkdir(exist_ok=True)
    with FileLock(f"{FOLDER}.lock"):  # sessions may run side by side
        _provide(session, *wanted)


def _provide(session: nox.Session, *wanted: str) -> None:
    if not Path(PYTHON).exists():
        venv.create(FOLDER, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
    lend_packages(FOLDER)
    present = set(map(_name, filter(None, json.loads(subprocess.check_output([PYTHON, "-c", _LIST])))))
    needed = _closure(["hatchling", *wanted], present)
    # Most modules of the large packages are never imported, and `python` below keeps the bytecode of the others.
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    if missing := [TESTED.get(_name(r), r) for r in needed if _name(r) not in present | PACKAGES.keys()]:
        session.run(*pip, *dict.fromkeys(missing), silent=True)
    if stale := [name for name in sorted(PACKAGES.keys() & map(_name, needed)) if not _is_installed(name)]:
        session.run(*pip, *OFFLINE, *(f"--editable={PACKAGES[name]}" for name in stale), silent=True)
    for name in stale:
        shutil.copyfile(PACKAGES[name] / "pyproject.toml", FOLDER / f"{name}.installed")


def _is_installed(name: str) -> bool:
    """Whether one of the project's own packages was installed with its present settings."""
    stamp = FOLDER / f"{name}.installed"
    return stamp.exists() and stamp.read_text() == (PACKAGES[name] / "pyproject.toml").read_text()


def python(session: nox.Session, *arguments: str, silent: bool = False, **env: str) -> None:
    """Bytecode is always kept, because the tests start hundreds of processes that import the same modules."""
    session.run(PYTHON, *arguments, env={"PYTHONDONTWRITEBYTECODE": "", **env}, silent=silent)
