"""The conformance suite, on all that can run without a GPU. It runs in parts, so that workers can share it."""

import pytest

from tests.plugins import python

# Each program of a grid takes the interpreter milliseconds, so it gets the small cases.
INTERPRETED = [
    ["update", "out", "batches", "types", "scalars", "precision", "zeros", "symmetric"],
    ["layouts"],
    ["epilogue", "reduce"],
    ["step", "index", "batch-invariance"],
]
TOO_LARGE = ["every_config", "blas", "20000", "8192", "2048", "9001", "reductions_of_each", "reductions_repeat"]
TOO_LARGE += ["layouts_of_the_matrix and not float16"]


def conforms(folder, *arguments, **env):
    done = python(folder, "-m", "geru_conformance", *arguments, **env)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("clauses", INTERPRETED, ids=lambda clauses: clauses[0])
def test_triton_in_its_interpreter(tmp_path, clauses):
    options = ["--on=numpy", "--quick", "--no-strict", "-k", f"not ({' or '.join(TOO_LARGE)})"]
    conforms(tmp_path, "triton", *options, *(f"--clause={name}" for name in clauses), TRITON_INTERPRET="1")


@pytest.mark.parametrize("backend", ["numpy", "torch", "triton"])
def test_a_short_fuzz(tmp_path, backend):
    options = ["--on=numpy", "--no-strict", "--fuzz=10"] if backend == "triton" else ["--fuzz=40"]
    conforms(tmp_path, backend, *options, "--seed=0", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(("backend", "place"), [("numpy", "numpy"), ("torch", "torch-cpu")])
def test_on_the_cpu(tmp_path, backend, place):
    conforms(tmp_path, backend, f"--on={place}", "-k", "not more_than_2_to_the_31")
