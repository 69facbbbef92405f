import re
from contextlib import closing
from types import SimpleNamespace

import pytest

import geru
from geru._base.symbolic import Trace, example
from geru.toolkit import LaunchArgs
from geru_triton import _launch, _stored
from geru_triton._backend import TritonBackend
from geru_triton._compile import compile_kernel
from tests.kernels import (
    DECODING,
    DEFERRED,
    FLOAT8,
    NVIDIA,
    OTHERS,
    PRODUCTS,
    PRODUCTS_ON_NVIDIA,
    WIDE,
    array,
    check_deferred,
    check_it_waits,
    check_product,
    check_ptx,
    decoding,
    deferred_step,
    product,
    scan,
    specs,
)
from tests.plugins import python
from tests.sample import features_of_kernel, sample

(SPEC,) = specs("float32", TritonBackend())


def binary():
    return _stored.stored_kernel(SPEC, "sm_90", "toolchain").kernel


@pytest.mark.parametrize(("name", "architecture"), sample(NVIDIA, "triton", features_of_kernel))
def test_with_no_gpu_and_16_byte_accesses(name, architecture):
    check_ptx(name, architecture, TritonBackend(), lambda *what: compile_kernel(*what).asm["ptx"])


@pytest.mark.parametrize("name", DEFERRED)
def test_deferred_updates(name):
    check_deferred(name, "sm_90", TritonBackend(), lambda *what: compile_kernel(*what).asm["ptx"])


@pytest.mark.parametrize("call", DECODING[1:])
def test_deferred_decoding(call):
    check_it_waits(compile_kernel(decoding(call, TritonBackend()), "sm_90").asm["ptx"], "sm_90")


def test_a_deferred_step_keeps_its_state_in_one_layout_and_prefetches():
    spec = decoding(deferred_step, TritonBackend())
    code = compile_kernel(spec, "sm_90").asm
    check_it_waits(code["ptx"], "sm_90")
    assert "prefetch.global.L2" in code["ptx"]
    assert code["ptx"].count("shfl.sync") < 3 * spec.tile.m
    assert not re.search(r"convert_layout \S+ : tensor<\d+x128x", code["ttgir"])


@pytest.mark.parametrize(("name", "architecture"), PRODUCTS_ON_NVIDIA + [(name, "gfx942") for name in PRODUCTS])
def test_products_fit_in_shared_memory(name, architecture):
    spec = product(name, TritonBackend(), architecture)
    kernel = compile_kernel(spec, architecture)
    assert kernel.metadata.shared <= spec.shared_bytes
    if architecture.startswith("sm"):
        check_product(spec, architecture, kernel.asm["ptx"])


def test_so_does_one_with_many_full_size_operands():
    chain = geru.Epilogue()
    for _ in range(8):
        chain = chain.residual(array(4096, 4096))
    spec = product("float32", TritonBackend(), "sm_90", epilogue=chain)
    assert compile_kernel(spec, "sm_90").metadata.shared <= spec.shared_bytes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_scan_keeps_its_state_in_one_layout_and_shuffles_little(dtype):
    """A plain `tl.sum` would take ten shuffles for each row, and a change of layout would move the whole state."""
    (spec,) = scan(array(128, 32, 128, 128, dtype=dtype), on=(TritonBackend(), "sm_90"))
    code = compile_kernel(spec, "sm_90").asm
    assert spec.family == "recurrent"
    assert code["ptx"].count("shfl.sync") < 3 * spec.tile.m
    assert not re.search(r"convert_layout \S+ : tensor<\d+x128x", code["ttgir"])


@pytest.mark.parametrize("name", ["step", "layer", "packed scan"])
def test_each_thread_works_on_its_own_part_of_a_state(name):
    """If each held the whole tile, it would have over a hundred instructions for each element that is its own."""
    (spec,) = specs(name, TritonBackend())
    arithmetic = re.findall(r"\b(fma|mul|add)\.rn\.f32", compile_kernel(spec, "sm_90").asm["ptx"])
    assert 2 < len(arithmetic) / (spec.tile.rows_per_thread * spec.tile.vector) < 16


@pytest.mark.parametrize("name", WIDE | OTHERS | FLOAT8)
def test_for_amd(name):
    for spec in specs(name, TritonBackend(), "gfx942"):
        assembly = compile_kernel(spec, "gfx942").asm["amdgcn"]
        assert "gfx942" in assembly
        assert name not in WIDE or ("load_dwordx4" in assembly and "store_dwordx4" in assembly)


def test_on_amd_float8_is_clamped_before_it_is_converted():
    code = compile_kernel(specs("e5m2", TritonBackend(), "gfx1201")[0], "gfx1201").asm["ttir"]
    (clamped,) = re.findall(r"(%\w+) = tt\.clampf .* propagateNan = all", code)
    assert f"tt.fp_to_fp {clamped}" in code


def test_a_traced_launch_calls_tritons_launcher_directly(monkeypatch):
    calls = []
    loaded = SimpleNamespace(run=lambda *arguments: calls.append(arguments), function=7, packed_metadata=(4, 1, 0))
    monkeypatch.setattr(_launch, "stored_kernel", lambda *what: loaded)
    kernel = _launch.CompiledKernel(SPEC, "sm_90", "toolchain")
    with closing(Trace()) as trace:
        stream, address, n = map(trace.parameter, (5, 4096, 100))
        kernel.bind(LaunchArgs(n, (n, 2), ((n, 0, 0),), ((1, n),)))(stream, address, 0.5)
        ((function, arguments),) = trace.effects
        assert function is loaded.run
        assert example(arguments[:9]) == (100, 1, 1, 5, 7, (4, 1, 0), None, None, None)
        assert example(arguments[9:]) == ((4096, 0.5), 2, 100, ((100, 0, 0),), ((100, 1),), None)
    assert [call[0] for call in calls] == [0], "only the warm-up, which has no blocks, has run"


def test_the_second_time_comes_from_disk(monkeypatch):
    first = binary()
    monkeypatch.setattr(_stored, "compile_kernel", lambda *what: pytest.fail("it compiled again"))
    assert binary() == first


def test_a_binary_made_under_a_setting_is_not_served_without_it(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DISABLE_PTXAS_OPT", "1")
        unoptimised = binary()
    assert binary() != unoptimised


def test_with_no_writable_home(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "file"))
    assert binary().startswith(b"\x7fELF")


def test_the_interpreter_refuses_what_it_misrounds(tmp_path):
    script = "import ml_dtypes, numpy, geru; v = numpy.ones(1, 'bfloat16'); geru.geru(v[None], v, v, backend='triton')"
    assert "Unsupported" in python(tmp_path, "-c", script, TRITON_INTERPRET="1").stderr


def test_a_triton_that_has_changed_gets_a_message_with_the_supported_versions(tmp_path):
    script = """
import numpy as np, triton.compiler, geru
del triton.compiler.ASTSource
try: geru.geru(np.zeros((1, 1)), np.ones(1), np.ones(1), backend="triton")
except geru.Error as error: print(error)
"""
    assert "It needs Triton 3.6 to" in python(tmp_path, "-c", script, TRITON_INTERPRET="1").stdout


def test_the_reduce_scatter_is_right_and_has_the_same_bits_for_every_tile(tmp_path):
    """The tiles have from 1 to 32 rows, on one warp or on several."""
    script = """
import numpy as np, geru
from geru._kernels.row_tiles import RowTiles
from geru._runtime.dispatch import forget_calls
random = np.random.default_rng(0)
for dtype, m, n in [("f", 1, 128), ("f", 37, 128), ("f", 19, 96), ("e", 33, 128), ("e", 5, 256)]:
    S, x = random.normal(size=(1, m, n)).astype(dtype), random.normal(size=(2, 1, m)).astype("f")
    y, query = random.normal(size=(2, 2, 1, n)).astype("f") / 16
    expected, found = geru.scan(S.copy(), x, y, probe=y, query=query, backend="numpy"), []
    for block in [(32, 4), (32, 8), (32, 16), (128, 8)]:
        RowTiles._best_blocks = lambda self: [block]
        forget_calls()
        found.append(geru.scan(S.copy(), x, y, probe=y, query=query, backend="triton"))
        np.testing.assert_allclose(found[-1], expected, atol=1e-5)
        np.testing.assert_array_equal(found[-1], found[0])
"""
    done = python(tmp_path, "-c", script, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr
