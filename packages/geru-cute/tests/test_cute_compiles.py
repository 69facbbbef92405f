import pytest

from geru_cute._compile import ptx
from geru_cute._launch import shared_library
from tests.variants import NVIDIA, WIDE, check_ptx


@pytest.mark.parametrize(("name", "architecture"), NVIDIA)
def test_with_no_gpu_and_16_byte_accesses(name, architecture):
    check_ptx(name, architecture, ptx)


def test_what_goes_to_disk_is_a_library_with_a_tvm_ffi_entry():
    library = shared_library(WIDE["float32"][0], "sm_90")
    assert library.startswith(b"\x7fELF")
    assert b"__tvm_ffi_run" in library
