import importlib.util

import pytest
from cupy_backends.cuda.libs import nvrtc

from geru_cupy._backend import CupyBackend
from geru_cupy._source import OPTIONS, source
from tests.variants import NVIDIA, check_ptx


def ptx(variant, architecture):
    program = nvrtc.createProgram(source(variant, architecture), "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, "-ftz=true", f"-arch={architecture}"])  # as CuPy does
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc.getPTX(program).decode()


@pytest.mark.parametrize(("name", "architecture"), NVIDIA)
def test_with_no_gpu_and_16_byte_accesses(name, architecture):
    check_ptx(name, architecture, ptx)


def test_without_cupy_it_says_which_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert all(extra in CupyBackend().unavailable() for extra in ("[cu12]", "[cu13]"))
