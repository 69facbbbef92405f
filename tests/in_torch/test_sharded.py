"""DTensor in real processes: with gloo on loopback, and with NCCL on one card."""

import os
import re
import subprocess
import sys

import pytest
import torch

import geru


@pytest.fixture(autouse=True)
def compiled_driver(shared_kernels):
    """Otherwise each rank would compile numba's driver for itself."""
    geru.geru(torch.zeros(2, 2), torch.ones(2), torch.ones(2))


def torchrun(ranks, *arguments, **env):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, *arguments], env=os.environ | loopback | env, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-8000:]
    return done.stdout


def test_four_ranks_with_gloo():
    assert torchrun(4, "tests/in_torch/sharded.py", "cpu", CUDA_VISIBLE_DEVICES="").count("all passed") == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_rank_with_nccl(backend):
    assert "all passed" in torchrun(1, "tests/in_torch/sharded.py", "cuda")


def test_the_example():
    ranks = 1 if torch.cuda.is_available() else 2
    errors = re.findall(r"largest error is (\d\.\de[+-]\d\d)", torchrun(ranks, "examples/sharded_pool.py"))
    assert [float(error) < 1e-6 for error in errors] == [True] * ranks
