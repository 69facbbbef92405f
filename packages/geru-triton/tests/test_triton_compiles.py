import pytest

from geru_triton import _launch
from tests.variants import FLOAT8, NVIDIA, OTHERS, WIDE, check_ptx


@pytest.mark.parametrize(("name", "architecture"), NVIDIA)
def test_with_no_gpu_and_16_byte_accesses(name, architecture):
    check_ptx(name, architecture, lambda *what: _launch.compile_variant(*what).asm["ptx"])


@pytest.mark.parametrize("name", WIDE | OTHERS | FLOAT8)
def test_for_amd(name):
    for variant in (WIDE | OTHERS | FLOAT8)[name]:
        assembly = _launch.compile_variant(variant, "gfx942").asm["amdgcn"]
        assert "gfx942" in assembly
        assert name not in WIDE or ("load_dwordx4" in assembly and "store_dwordx4" in assembly)


def test_the_second_time_comes_from_disk(monkeypatch):
    first = _launch.cached_kernel(WIDE["float32"][0], "sm_90", "toolchain")
    monkeypatch.setattr(_launch, "compile_variant", lambda *what: pytest.fail("it compiled again"))
    assert _launch.cached_kernel(WIDE["float32"][0], "sm_90", "toolchain").kernel == first.kernel
