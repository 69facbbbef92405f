"""The first call on GPU hosts that lack something: `nox -s gpu-tests`. Each test has empty caches of its own."""

import re
from pathlib import Path

import pytest
import torch

from tests.plugins import python

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

UPDATE = """
import sys, torch, geru
A, x = torch.zeros(64, 64, device="cuda"), torch.ones(64, device="cuda")
plan = geru.plan(A, x, x, backend=sys.argv[1] or None)
print(plan.backend, plan(A, x, x).sum().item())
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name in ("CC", "TRITON_CACHE_DIR", "TRITON_HOME", "CUPY_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, **env):
        done = python(tmp_path, *arguments, **{"HOME": str(tmp_path), "GERU_LOG": "debug"} | env)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_the_readme_with_no_compiler_runs_on_cute_and_then_from_disk(run):
    example = "\n".join(re.findall(r"^```python\n(.*?)^```", Path("README.md").read_text(), re.M | re.S))
    first, second = run("-c", example, PATH=""), run("-c", example, PATH="")
    assert "chose cute" in first.stderr
    assert "Warning" not in first.stderr
    assert "disk cache hit" in second.stderr
    assert "disk cache miss" not in second.stderr


def test_geru_run_with_no_compiler(run):
    said = run("-m", "geru", "run", PATH="").stdout
    print(said)
    assert "backend: cute" in said
    assert float(re.search(r"reference: (\S+)", said)[1]) < 1e-6


def test_cute_with_a_compiler_that_cannot_link(run, tmp_path):
    (tmp_path / "cc").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "cc").chmod(0o755)
    assert run("-c", UPDATE, "cute", PATH=str(tmp_path)).stdout == "cute 4096.0\n"


def test_with_no_writable_home(run, tmp_path, kernel_backend):
    (tmp_path / "file").touch()
    assert run("-c", UPDATE, kernel_backend, HOME=str(tmp_path / "file")).stdout == f"{kernel_backend} 4096.0\n"


def test_a_damaged_kernel_is_compiled_again(run, tmp_path, kernel_backend):
    run("-c", UPDATE, kernel_backend, GERU_CACHE_DIR=str(tmp_path / "geru"))
    (file,) = (tmp_path / "geru").rglob("*.bin")
    file.write_bytes(file.read_bytes()[:-1])
    done = run("-c", UPDATE, kernel_backend, GERU_CACHE_DIR=str(tmp_path / "geru"))
    assert (done.stdout, "disk cache miss" in done.stderr) == (f"{kernel_backend} 4096.0\n", True)


def test_automatic_choice_moves_past_each_toolchain_that_fails(run):
    """The DSL and NVRTC have lost a name, and Triton has no compiler."""
    broken = "import cutlass.cute, cupy; del cutlass.cute.compile, cupy.cuda.nvrtc.createProgram"
    done = run("-c", broken + UPDATE, "", PATH="")
    assert done.stdout == "torch 4096.0\n"
    assert all(f"It needs {name}" in done.stderr for name in ("CuTe DSL 4.3.5", "CuPy 14", "Triton 3.6"))


def test_a_card_before_sm_80_gets_the_torch_backend(run):
    older = "from geru_torch._adapter import TorchAdapter; TorchAdapter.architecture = lambda *what: 'sm_75'"
    assert run("-c", older + UPDATE, "").stdout == "torch 4096.0\n"


def test_cupy_on_a_card_that_is_newer_than_nvrtc(run):
    older = "import cupy; cupy.cuda.nvrtc.getSupportedArchs = lambda: (80,)"
    assert run("-c", older + UPDATE, "cupy").stdout == "cupy 4096.0\n"
