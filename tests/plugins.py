"""Installing a plugin for one test."""

import os
import shutil
import subprocess
import sys
from pathlib import Path


def install(folder, package, source, **backends):
    """`backends` maps each name to a class in `source`."""
    (folder / f"{package}.py").write_text(source)
    info = folder / f"{package}-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
    lines = (f"{name} = {package}:{cls}\n" for name, cls in backends.items())
    (info / "entry_points.txt").write_text("[geru.backends]\n" + "".join(lines))


def python(folder, *arguments, **env):
    """Run Python in the folder, where it finds those plugins."""
    env = os.environ | {"PYTHONPATH": str(folder)} | env
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)


def output_of(folder, *arguments, **env):
    """What `python` prints. It must succeed."""
    done = python(folder, *arguments, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def conforms(folder, *arguments, **env):
    output_of(folder, "-m", "geru_conformance", *arguments, **env)


def with_plugins(folder, *names):
    """The options that give these pytest plugins, which lie in `tests/`, to a suite that runs in the folder."""
    for name in names:
        shutil.copy(Path(__file__).with_name(f"{name}.py"), folder)
    return [word for name in names for word in ("-p", name)]
