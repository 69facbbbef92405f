"""The choices that core makes for all the kernel backends."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import geru
from geru._api.plan import Request
from geru._kernels.sizes import DIVIDEND_BITS, divisors
from geru.toolkit import DeviceInfo, _backend
from tests.kernels import array, launches, layer, of_call, scan, schedule_of, step, update
from tests.recorder import Recorder

DIVIDEND_LIMIT = 1 << DIVIDEND_BITS


@settings(derandomize=True)
@given(st.integers(1, DIVIDEND_LIMIT), st.integers(0, DIVIDEND_LIMIT - 1))
def test_division_by_multiplication_is_exact_and_fits_an_int32(size, number):
    (_, multiplier, shift), _ = divisors([size, 1])
    assert multiplier < 2**31
    for n in (number, DIVIDEND_LIMIT - 1, max(0, number // size * size - 1)):
        assert n * multiplier >> shift == n // size


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
def test_a_thousand_sizes_need_at_most_twenty_kernels(dtype):
    sizes = np.exp(np.random.default_rng(0).uniform(0, 9, (1000, 2))).astype(int).tolist()
    assert len({spec for m, n in sizes for spec in update(array(m, n, dtype=dtype))}) <= 20


def test_neither_a_batch_size_nor_an_operands_value_makes_a_new_kernel():
    assert len({spec for batch in (1, 2, 7, 300) for spec in step(array(batch, 4, 32, 64))}) == 1
    chains = [geru.Epilogue().scale(v).clamp(low, None) for v, low in [(0.0, None), (1, 2.0), (0.3, -1)]]
    assert len({spec for chain in chains for spec in update(array(64, 64), epilogue=chain)}) == 1


@pytest.mark.parametrize(
    ("matrix", "kernel"),
    [
        (array(2048, 2048), "tiled"),
        (array(2048, 2048)[1:, 1:], "tiled"),
        (array(4, (1 << 20) + 1), "tiled"),
        (array(2047, 2049), "flat"),
        (array(1 << 16, 7), "flat"),
        (array(1 << 14, 8, 8), "flat"),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_hard_shapes_still_move_16_bytes_at_a_time(matrix, kernel):
    for view in (matrix, matrix.mT, matrix[..., ::-1]):
        (spec,) = update(view)
        assert (spec.flat, spec.tensors[0].alignment, spec.tensors[spec.out].alignment) == (kernel == "flat", 16, 16)


def test_only_a_few_long_rows_get_a_finishing_launch():
    def count(m, n):
        return len(
            launches(geru.geru, array(m, n), array(m), array(n), epilogue=geru.Epilogue().reduce("sum", array(m)))
        )

    assert [count(2, 1 << 22), count(8192, 2048), count(1 << 20, 1)] == [2, 1, 1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
def test_an_operand_that_lies_the_other_way_gets_square_tiles(dtype):
    (spec,) = update(array(2048, 2048, dtype=dtype).T, out=array(2048, 2048, dtype=dtype))
    width, height = spec.tile.n, spec.tile.m
    assert [k for k, tensor in enumerate(spec.tensors) if tensor.shared_pitch] == [0]
    assert height <= width <= 2 * height
    assert width < spec.tensors[0].shared_pitch


def test_a_narrow_view_moves_as_many_bytes_at_a_time_as_its_rows_allow():
    (spec,) = update(array(4096, 100, dtype="bfloat16")[:, :96])
    assert spec.tensors[0].alignment == 8


def test_small_matrices_share_a_block():
    (spec,) = step(array(999, 8, 8))
    assert spec.groups_per_block * array(8, 8).nbytes >= 4096


def test_long_rows_of_a_step_are_split_with_two_launches_for_each_pass():
    state = array(1, 4, 1 << 18)
    assert [len(step(state)), len(layer(state))] == [4, 6]


@pytest.mark.parametrize("matrix", [(8, 8), (4, 1 << 16)], ids=["grouped", "split"])
def test_no_batch_size_changes_how_a_step_divides_a_row(matrix):
    def divisions(batch):
        state, x, y = array(batch, *matrix), array(batch, matrix[0]), array(batch, matrix[1])
        found = launches(geru.step, state, x, y, probe=y, query=y)
        return [(spec.tile.threads_n, spec.tile.vector, args.bounds[2]) for spec, args, _ in found]

    assert divisions(1) == divisions(3) == divisions(70)


def test_a_strided_vector_is_copied_first_only_for_a_large_matrix():
    def alignments_of_y(size, stride):
        found = of_call(geru.geru, array(size, size), array(size), array(size, stride)[:, 0])
        return [spec.tensors[2].alignment for spec in found]

    assert [alignments_of_y(2048, 1), alignments_of_y(256, 5), alignments_of_y(2048, 5)] == [[16], [0], [0, 16]]


@pytest.mark.parametrize(
    ("card", "architecture", "prefetches"),
    [("NVIDIA H200", "sm_90", True), ("NVIDIA H200 MIG 1g.18gb", "sm_90", False), ("NVIDIA A10", "sm_86", False)],
)
def test_only_a_large_l2_is_prefetched_into(card, architecture, prefetches):
    assert bool(Recorder().device_info(architecture, card).prefetch_bytes) == prefetches


def test_the_limits_of_a_device_hold():
    def within(op, *args, **limits):
        return launches(op, *args, device=DeviceInfo(**limits))

    update, step = (array(64, 64), array(64), array(64)), (array(9, 1024, 64).mT, array(64), array(1024))
    assert [launch.args.bounds for launch in within(geru.geru, *update, max_offset=2048)] == [(2048,)] * 2
    assert [within(geru.step, *step, max_threads=most)[0].spec.threads for most in (256, 512)] == [256, 512]
    assert within(geru.geru, array(4096, 256), array(4096), array(256), warp=64)[0].spec.tile.threads_n == 64
    with pytest.raises(geru.Unsupported, match="a grid cannot hold"):
        within(geru.step, *step, max_blocks=8)


def test_a_kernel_backend_is_offered_only_its_own_families():
    class Basic(Recorder):
        families = frozenset({"ger", "recurrent"})

    assert Recorder().features - Basic().features == {"rank-k"}
    specs = [scan(array(2, 128, 128), on=(backend, "sm_90"))[0] for backend in (Recorder(), Basic())]
    assert [spec.family for spec in specs] == ["chunk", "recurrent"]


@pytest.mark.parametrize(
    ("architecture", "dtype", "oldest"), [("sm_75", "int8", "sm_80"), ("sm_86", "float8_e5m2", "sm_89")]
)
def test_an_old_card_is_refused(monkeypatch, architecture, dtype, oldest):
    monkeypatch.setattr(_backend, "_describe", lambda *device: (architecture, "an old card", 0))
    rest = {"out": array(4, 4, dtype=dtype), "epilogue": geru.Epilogue().quantize()}
    with pytest.raises(geru.Unsupported, match=f"needs {oldest} or later"):
        Recorder().configs(Request(geru.geru, (array(4, 4), array(4), array(4)), rest).problem)


@pytest.mark.parametrize(
    ("change", "family"),
    [
        (lambda key: {}, "chunk"),
        (lambda key: {"probe": -geru.lazy(key).l2norm() * 0.5}, "chunk"),
        (lambda key: {"probe": geru.lazy(key).silu()}, "recurrent"),
        (lambda key: {"probe": geru.lazy(key) * key}, "recurrent"),
        (lambda key: {"probe": geru.lazy(key) * array(1)}, "recurrent"),
        (lambda key: {"probe": (geru.lazy(key) * 2).l2norm()}, "recurrent"),
        (lambda key: {"query": array(128)}, "recurrent"),
        (lambda key: {"decay": array(1, 128)}, "recurrent"),
    ],
)
def test_which_scans_take_tensor_cores_at_any_batch(change, family):
    for batch in (1, 300):
        options = change(array(128, dtype="bfloat16"))
        (spec,) = scan(array(batch, 128, 128), **options)
        assert spec.family == family


@pytest.mark.parametrize(("dtype", "n"), [("float32", 8), ("float32", 1025), ("float64", 8), ("complex64", 8)])
def test_a_packed_scan_and_one_with_no_batch_are_scheduled_as_a_batched_one_is(dtype, n):
    def choices(S, x, **options):
        return schedule_of(geru.scan, S, x, array(n), query=array(n), **options).configs

    pool = array(2, 6, n, dtype=dtype)
    batched = choices(pool, array(5, 2, 6))
    assert choices(pool, array(5, 6), offsets=array(3, dtype="int32")) == batched
    assert choices(pool[0], array(5, 6)) == batched
