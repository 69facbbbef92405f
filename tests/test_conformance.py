"""The conformance suite on core's own backend, and a short fuzz run. The other backends have sessions of their own."""

import os

import pytest

from tests.plugins import conforms


def test_on_the_cpu(tmp_path):
    conforms(tmp_path, "numpy", "--on=numpy", "-k", "not (more_than_2_to_the_31 or odd_and_large)")


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_short_fuzz(tmp_path, backend):
    count = 40 if os.environ.get("ALL_CASES") else 10
    conforms(tmp_path, backend, f"--fuzz={count}", "--seed=0", CUDA_VISIBLE_DEVICES="")
