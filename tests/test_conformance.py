"""The conformance suite and a short fuzz run, on the backends that need no GPU."""

import pytest

from tests.plugins import conforms


@pytest.mark.parametrize(("backend", "place"), [("torch", "torch-cpu"), ("numpy", "numpy")])
def test_on_the_cpu(tmp_path, backend, place):
    conforms(tmp_path, backend, f"--on={place}", "-k", "not more_than_2_to_the_31")


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_short_fuzz(tmp_path, backend):
    conforms(tmp_path, backend, "--fuzz=40", "--seed=0", CUDA_VISIBLE_DEVICES="")
