"""Running part of a test in a process of its own."""

import subprocess
import sys

from geru_conformance._rig import Rig


def in_a_new_process(rig: Rig, before: str, after: str, *flags: str) -> str:
    """Runs `before`, then defines `rig` and a small call's `A`, `x` and `y`, then runs `after`. Returns the output."""
    script = f"""
import os, numpy as np, geru
from geru_conformance._places import place_named
from geru_conformance._rig import Rig
{before}
rig = Rig({rig.backend!r}, place_named({rig.place.name!r}), False)
A, x, y = rig.array(np.zeros((2, 3))), rig.array([1, 2]), rig.array([3, 4, 5])
{after}
"""
    done = subprocess.run([sys.executable, *flags, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
