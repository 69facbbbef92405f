"""An asv environment with one commit of geru in it, and all else borrowed from the Python that runs asv.

No toolchain is downloaded, and every commit meets the same ones. It overrides private hooks, so asv is pinned.
"""

import tomllib
from pathlib import Path
from typing import Any

from asv.machine import Machine, MachineCollection
from asv.plugins.virtualenv import Virtualenv

from .borrow import OFFLINE, lend_packages


def setup() -> None:
    """asv calls this on loading the plugin. Without a machine file it would stop to ask questions."""
    name = Machine.get_unique_machine_name()
    try:
        MachineCollection.load(name)
    except Exception:  # a missing file and a missing entry raise different errors
        MachineCollection.save(name, Machine.get_defaults())


class Overlay(Virtualenv):
    tool_name = "overlay"

    def create(self) -> None:
        super().create()
        lend_packages(Path(self._path))  # again, as a reused environment may have another launcher

    def _install_requirements(self) -> None:
        """What core needs, which pip finds among the borrowed packages if they have it."""
        lend_packages(Path(self._path))
        core = tomllib.loads((Path(__file__).parent.parent / "packages/geru-core/pyproject.toml").read_text())
        self._run_pip(["install", *core["build-system"]["requires"], *core["project"]["dependencies"]])

    def _install_project(self, repo: Any, commit_hash: str, build_dir: str) -> None:
        self._run_pip(
            ["install", *OFFLINE, *(str(f.parent) for f in Path(build_dir).glob("packages/*/pyproject.toml"))]
        )
