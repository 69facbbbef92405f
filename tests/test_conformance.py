"""The conformance suite, on all that can run without a GPU. It runs in parts, so that workers can share it."""

import pytest

from tests.plugins import python

# Each program of a grid takes the interpreter milliseconds, so it gets the clauses whose cases are small.
INTERPRETED = [
    ["update", "out", "batches", "types", "scalars", "precision", "zeros"],
    ["layouts"],
    ["epilogue", "reduce"],
    ["step", "index", "batch-invariance"],
]


def conforms(folder, *arguments, **env):
    done = python(folder, "-m", "geru_conformance", *arguments, **env)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("clauses", INTERPRETED, ids=lambda clauses: clauses[0])
def test_triton_in_its_interpreter(tmp_path, clauses):
    options = ["--on=numpy", "--quick", "--no-strict", "-k", "not every_config and not blas"]
    conforms(tmp_path, "triton", *options, *(f"--clause={name}" for name in clauses), TRITON_INTERPRET="1")


@pytest.mark.parametrize(("backend", "place"), [("numpy", "numpy"), ("torch", "torch-cpu")])
def test_on_the_cpu(tmp_path, backend, place):
    conforms(tmp_path, backend, f"--on={place}", "-k", "not more_than_2_to_the_31")
