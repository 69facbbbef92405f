"""Building the packages, and installing them as a user would: `nox -s build` and `nox -s install`."""

import os
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path
from urllib.parse import quote

import nox

from tools.environment import PACKAGES, ROOT, TESTED, cuda_version, python

DIST = ROOT / "dist"
SCIPY_PLUGIN = ROOT / "examples" / "geru-scipy"


def build(session: nox.Session) -> None:
    """Each wheel is built from its sdist, which shows that the sdist is whole."""
    shutil.rmtree(DIST, ignore_errors=True)
    for folder in [*PACKAGES.values(), SCIPY_PLUGIN]:
        python(session, "-m", "build", "--no-isolation", f"--outdir={DIST}", str(folder), silent=True)


class Clean:
    """A virtual environment outside the checkout that borrows nothing."""

    def __init__(self, session: nox.Session, folder: Path) -> None:
        self._session, self._folder = session, folder

    def run(self, *arguments: str) -> str:
        """Bytecode is kept, and the copies inherit it, so that torch is compiled only once."""
        command = str(self._folder / "bin" / "python"), "-m", *arguments
        with self._session.chdir(self._folder):
            return str(self._session.run(*command, env={"PYTHONDONTWRITEBYTECODE": ""}, silent=True))

    def install(self, *requirements: str) -> None:
        self.run("pip", "install", "--no-compile", f"--constraint={self._folder.parent / 'tested.txt'}", *requirements)

    def without_geru(self, name: str) -> "Clean":
        """A copy that keeps the third-party packages. It serves a package that needs all of those, and more."""
        copy = Clean(self._session, self._folder.with_name(name))
        shutil.copytree(self._folder, copy._folder, symlinks=True, copy_function=os.link)
        copy.run("pip", "uninstall", "--yes", *PACKAGES)
        return copy

    def check(self, backend: str) -> None:
        """The main job runs: on the backend if it can, and else on the CPU, saying why."""
        usable = backend in ("numpy", "numba", "torch", "wgpu") or cuda_version()
        said = self.run("geru", "run", "512x512", *[f"--backend={backend}"] * bool(usable))
        wanted = [f"backend: {backend}"] if usable else [f"{backend} is unavailable: no GPU", "backend: numpy"]
        if not all(text in said for text in [*wanted, "GB/s"]) or "Warning" in said:
            self._session.error(f"expected {wanted}, but it said:\n{said}")


def try_installs(session: nox.Session) -> None:
    if subprocess.check_output(["git", "status", "--porcelain", "packages"], cwd=ROOT):
        session.warn("the git URLs install the last commit, without the changes in packages/")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tested.txt").write_text(TESTED["torch"])
        venv.create(Path(folder, "empty"), symlinks=True, with_pip=True)
        made = {"empty": Clean(session, Path(folder, "empty"))}
        # Building from a URL is slow, so only the last package also takes its dependencies from git.
        installs: list[tuple[str, str, str, list[str]]] = [
            ("core", "", "empty", []),
            ("numba", "", "core", []),
            ("wgpu", "", "core", []),
            ("cupy", "[cu13]", "core", []),
            ("torch", "", "core", []),
            ("triton", "[triton]", "torch", []),
            ("cute", "", "torch", ["core", "torch"]),
        ]
        for name, extra, base, also_from_git in installs if os.environ.get("ALL_CASES") else installs[:1]:
            backend = "numpy" if name == "core" else name
            made[name] = clean = made[base].without_geru(name)
            clean.install(f"--find-links={DIST}", f"geru-{name}{extra}")
            clean.check(backend)

            url = f"git+file://localhost{quote(str(ROOT))}#subdirectory=packages/geru-"  # older pips need a host
            clean.run("pip", "uninstall", "--yes", *(f"geru-{n}" for n in [*also_from_git, name]))
            clean.install(*(f"geru-{n} @ {url}{n}" for n in also_from_git), f"geru-{name}{extra} @ {url}{name}")
            clean.check(backend)

        plugin = made["core"].without_geru("scipy")
        plugin.install(f"--find-links={DIST}", "geru-scipy", "geru-conformance")
        shutil.copy(ROOT / "tests" / "sample.py", Path(folder, "scipy"))
        print(plugin.run("geru_conformance", "scipy", "--quick", "-p", "sample").partition("scipy on numpy")[2])
        # These clauses rest on ml_dtypes, of which the shared environment has an older version.
        plugin.run("geru_conformance", "numpy", "--quick", "--clause=types", "--clause=precision", "--clause=quantize")
