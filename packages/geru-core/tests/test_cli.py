import re

import pytest

import geru
from geru._api.cli import main
from tests.plugins import python


@pytest.mark.parametrize("options", ["300X200", "3x40x50 --dtype bfloat16 --column-major", "9,9 --backend torch"])
def test_run(capsys, options):
    assert main(["run", *options.split()]) == 0
    out = capsys.readouterr().out
    assert 0 < float(re.search(r"reference: (\S+)", out)[1]) < (1e-2 if "bfloat16" in options else 1e-6)
    assert re.search(r"backend: \w+\n.*\nspeed: [\d.]+ GB/s, [\d.]+ of the roof", out)


def test_version(tmp_path):
    assert python(tmp_path, "-m", "geru", "--version").stdout == f"geru {geru.__version__}\n"
    assert geru.__version__ == geru.backends()["numpy"].version


def test_info(capsys):
    main(["info"])
    assert re.search(r"numpy +\S+ +available", capsys.readouterr().out)


def test_tune_then_show_then_clear(capsys, tmp_path):
    assert main(["tune", "64x64", "--backend", "numpy"]) == 0
    assert "1x64x64" in python(tmp_path, "-m", "geru", "cache", "clear", "--only", "kernels").stdout
    assert "tuning: 0 files" in python(tmp_path, "-m", "geru", "cache", "clear").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("run 64", "not a shape"), ("tune --backend fortran", "unknown backend"), ("run 1x1x1x1x1x2x2", "batch axes")],
)
def test_bad_input_gets_a_message_and_no_traceback(tmp_path, arguments, message):
    done = python(tmp_path, "-m", "geru", *arguments.split())
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_the_debug_log(tmp_path):
    assert (
        "geru: chose numpy" in python(tmp_path, "-m", "geru", "run", "8x8", "--backend=numpy", GERU_LOG="debug").stderr
    )


def test_no_gpu_library_is_imported_until_its_arrays_come(shared_kernels, tmp_path):
    script = """
import sys, numpy as np, geru
geru.backends(), geru.geru(np.zeros((1, 1)), np.ones(1), np.ones(1))
print({"torch", "triton", "cupy", "cutlass", "tvm_ffi", "wgpu"} & set(sys.modules))
import torch
geru.geru(torch.zeros(1, 1), torch.ones(1), torch.ones(1))
print("torch._dynamo" in sys.modules)
"""
    assert python(tmp_path, "-c", script).stdout.split() == ["set()", "False"]
