"""Release 02a34b2's plugins, suite and tuning files, against the present core: `nox -s compatibility`.

The archive is `git archive 02a34b2 conformance/src examples/geru-scipy/src packages/geru-triton/src`. Its Triton
backend stands for a third party's `KernelBackend`.
"""

import dataclasses
import json
import os
import platform
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import geru
from geru._runtime import tuned
from tests.plugins import install, python, with_plugins

HERE = Path(__file__).parent
#: Each program of a grid takes the interpreter milliseconds, so it gets the small cases.
SMALL = "known or each_type or scalars_as_arrays or zero_scalar or each_part or slots_and_padding or nan_propagates"
#: The refusals that it expects, and that have become features: a decay with one value for each element.
NOW_ALLOWED = "test_step and full and decay"


@pytest.fixture
def released(tmp_path):
    """Runs Python with the released packages ahead of the present ones."""
    with tarfile.open(HERE / "02a34b2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    install(tmp_path, "released_scipy", "from geru_scipy import ScipyBackend", scipy="ScipyBackend")
    path = os.pathsep.join(map(str, [tmp_path, *tmp_path.rglob("src")]))

    def run(*arguments):
        done = python(tmp_path, *arguments, PYTHONPATH=path, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    where = run("-c", "import geru_conformance, geru_triton; print(geru_conformance.__file__, geru_triton.__file__)")
    assert where.count(str(tmp_path)) == 2
    return run


@pytest.mark.parametrize("backend", ["numpy", "torch", "scipy", "triton"])
def test_its_suite_passes(released, backend, tmp_path):
    interpreted = ["--on=numpy", "--no-strict", "-k", SMALL, *with_plugins(tmp_path, "quick_interpreter")]
    options = interpreted if backend == "triton" else ["-k", f"not ({NOW_ALLOWED})"]
    released("-m", "geru_conformance", backend, "--quick", *options, *with_plugins(tmp_path, "sample"))


def test_its_kernel_backend_takes_new_sizes_and_is_offered_nothing_new(released):
    script = """
import numpy as np, geru
A, v = np.zeros((8, 8)), np.ones(8)
for n in (7, 5, 3):
    geru.geru(A[:n, :n], v[:n], v[:n], backend="triton")
print(A.sum())
for backend in ("triton", "scipy"):
    try: geru.syr(A, v, backend=backend)
    except geru.Unsupported as refusal: print("does not support symmetric" in str(refusal))
for new in [{"decay": A + 1}, {"query": geru.lazy(v)}, {"query": v, "gate": 2}, {"store": False}]:
    try: geru.step(A, v, v, **new, backend="triton")
    except geru.Unsupported as refusal: print("does not support" in str(refusal))
"""
    assert released("-c", script).split() == ["83.0", *["True"] * 6]


def test_its_tuning_files_open_whole_and_are_used(monkeypatch):
    shutil.copytree(HERE / "tuning-v1", tuned.folder())
    stored = [json.loads(path.read_text()) for path in sorted(tuned.folder().iterdir())]
    opened = [record for versions in tuned.records(tuned.folder()).values() for record in versions.values()]
    assert [{"format": 1} | dataclasses.asdict(record) for record in opened] == stored

    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(np, "__version__", "2.4.6")
    # A result holds for the version that was timed, as it does for that version's NumPy.
    fingerprint = tuned._fingerprint
    monkeypatch.setattr(
        tuned, "_fingerprint", lambda backend: fingerprint(dataclasses.replace(backend, version="0.1.0"))
    )
    A, v = np.zeros((32, 64, 64), np.complex64).mT, np.ones((32, 64), np.complex64)
    assert geru.plan(A, v, v, backend="numpy").config == {"block": 16384}
