import cutlass
import pytest

import geru
from geru._runtime import registry
from geru_cute import _kernel, _stored
from geru_cute._backend import CuteBackend
from geru_cute._compile import ptx
from tests.kernels import (
    CHUNKS_ON_NVIDIA,
    DECODING,
    DEFERRED,
    NVIDIA,
    PRODUCTS_ON_NVIDIA,
    check_chunk,
    check_deferred,
    check_it_waits,
    check_product,
    check_ptx,
    decoding,
    product,
    specs,
)
from tests.sample import features_of_kernel, sample

(SPEC,) = specs("float32", CuteBackend())
FAST_FLOAT64 = ("sm_90", "sm_100")


@pytest.mark.parametrize(("name", "architecture"), sample(NVIDIA, "cute", features_of_kernel))
def test_with_no_gpu_and_16_byte_accesses(name, architecture):
    check_ptx(name, architecture, CuteBackend(), ptx)


@pytest.mark.parametrize(("name", "architecture"), PRODUCTS_ON_NVIDIA)
def test_products(name, architecture):
    spec = product(name, CuteBackend(), architecture)
    is_fast = spec.real == "float32" or architecture in FAST_FLOAT64
    assert spec.tensor_cores == (is_fast and name != "small k")
    check_product(spec, architecture, ptx(spec, architecture))


@pytest.mark.parametrize("name", DEFERRED)
def test_deferred_updates(name):
    check_deferred(name, "sm_90", CuteBackend(), ptx)


@pytest.mark.parametrize("call", DECODING)
def test_deferred_decoding(call):
    check_it_waits(ptx(decoding(call, CuteBackend()), "sm_90"), "sm_90")


@pytest.mark.parametrize(("name", "architecture"), CHUNKS_ON_NVIDIA)
def test_chunks(name, architecture):
    check_chunk(name, architecture, CuteBackend(), ptx)


@pytest.mark.skipif(not hasattr(cutlass, "__version__"), reason="DSL 4.3 loads nothing without a driver")
def test_with_no_c_compiler_the_second_time_comes_from_disk(monkeypatch):
    monkeypatch.setenv("PATH", "")
    _stored.stored_function(SPEC, "sm_90", "toolchain")
    monkeypatch.setattr(_stored, "compile_kernel", lambda *what: pytest.fail("it compiled again"))
    with pytest.raises(TypeError, match="Expects 8 parameters"):  # this is the loaded code speaking
        _stored.stored_function(SPEC, "sm_90", "toolchain")()


@pytest.mark.skipif(not hasattr(cutlass, "__version__"), reason="DSL 4.3 loads nothing without a driver")
@pytest.mark.skipif(geru.backends()["cute"].available, reason="needs a machine with no driver")
def test_an_insufficient_driver_shows_while_compiling_and_is_remembered(monkeypatch):
    backend = CuteBackend()
    for spec in (SPEC, *specs("float64", backend)):
        with pytest.raises(RuntimeError, match="InsufficientDriver"):
            backend.kernel(spec, "sm_90")
        monkeypatch.setattr(_stored, "compile_kernel", lambda *what: pytest.fail("it compiled in vain"))


@pytest.mark.parametrize("change", ["compiler", "setting", "occupancy hint"])
def test_whatever_changes_the_binary_changes_the_key(monkeypatch, change):
    (spec,) = specs("transposed step", CuteBackend())
    before = _stored.key_of(spec, "sm_90", "toolchain")
    if change == "compiler":
        monkeypatch.setattr(cutlass, "CUDA_VERSION", "another", raising=False)
    elif change == "setting":
        monkeypatch.setenv("CUTE_DSL_ENABLE_ASSERTIONS", "1")
    else:
        opposite = not geru.backends()["cute"].available
        monkeypatch.setattr(_kernel, "_has_card", lambda: opposite)
    assert _stored.key_of(spec, "sm_90", "toolchain") != before


@pytest.mark.parametrize("missing", [None, "no GPU was found"])
def test_the_occupancy_hint_follows_the_card_and_waits_for_no_other_backend(monkeypatch, missing):
    (spec,), asked = specs("transposed step", CuteBackend()), []
    monkeypatch.setattr(registry, "missing_gpu", lambda kinds: missing)
    for installed in registry.working():
        monkeypatch.setattr(installed.backend, "hardware", lambda name=installed.name: asked.append(name))
    assert spec.min_blocks_per_sm > 1
    assert _kernel.occupancy_hint(spec) == (1 if missing else spec.min_blocks_per_sm)
    assert set(asked) == {"cute"}
