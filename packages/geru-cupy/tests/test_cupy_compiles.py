import importlib.util

import cupy
import pytest

from geru.plugin import Device
from geru_cupy._adapter import CupyAdapter
from geru_cupy._backend import CupyBackend
from geru_cupy._compile import compile_kernel, newest_known
from tests.kernels import (
    DECODING,
    DEFERRED,
    NVIDIA,
    PRODUCTS,
    check_deferred,
    check_it_waits,
    check_product,
    check_ptx,
    decoding,
    product,
    specs,
)
from tests.plugins import python
from tests.sample import features_of_kernel, sample


@pytest.mark.parametrize(("name", "architecture"), sample(NVIDIA, "cupy", features_of_kernel))
def test_with_no_gpu_and_16_byte_accesses(name, architecture):
    check_ptx(name, architecture, CupyBackend(), lambda *what: compile_kernel(*what, "ptx").decode())


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    spec = product(name, CupyBackend(), "sm_90")
    check_product(spec, "sm_90", compile_kernel(spec, "sm_90", "ptx").decode())


@pytest.mark.parametrize("name", DEFERRED)
def test_deferred_updates(name):
    check_deferred(name, "sm_90", CupyBackend(), lambda *what: compile_kernel(*what, "ptx").decode())


@pytest.mark.parametrize("call", DECODING)
def test_deferred_decoding(call):
    check_it_waits(compile_kernel(decoding(call, CupyBackend()), "sm_90", "ptx").decode(), "sm_90")


def test_the_entry_function_has_the_name_of_its_family():
    backend = CupyBackend()
    for spec in [*specs("small", backend), *specs("step", backend), product("small k", backend, "sm_90")]:
        assert f".entry {spec.family}(" in compile_kernel(spec, "sm_90", "ptx").decode()


def test_a_card_that_is_newer_than_nvrtc_gets_an_older_architecture(monkeypatch):
    monkeypatch.setattr(cupy.cuda.nvrtc, "getSupportedArchs", lambda: (80, 90, 100))
    assert [newest_known("sm_90"), newest_known("sm_130")] == ["sm_90", "sm_100"]


def test_the_architecture_and_name_of_an_amd_card(monkeypatch):
    properties = {"gcnArchName": b"gfx942:sramecc+:xnack-", "name": b"MI300\xf8"}
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", lambda ordinal: properties)
    assert CupyAdapter().architecture(Device("hip")) == "gfx942"
    assert CupyAdapter().device_name(Device("hip")).startswith("MI300")


def test_without_cupy_it_says_which_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "geru-cupy[cu1" in CupyBackend().unavailable()


def test_the_toolchain_loads_with_no_writable_home(tmp_path, monkeypatch):
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    (tmp_path / "file").touch()
    script = "from geru_cupy._backend import CupyBackend; print(CupyBackend().toolchain())"
    done = python(tmp_path, "-c", script, HOME=str(tmp_path / "file"))
    assert "nvrtc" in done.stdout, done.stderr
