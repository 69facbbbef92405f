"""The choices that core makes for all the kernel backends."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import geru
from geru._api.plan import Request
from geru._schedule.families import schedule_of
from geru._schedule.space import DIVIDEND_LIMIT, divisor
from geru.toolkit import Target, _backend
from tests.recorder import Recorder
from tests.variants import TRITON, array, launches, layer, scan, step, update


@settings(derandomize=True)
@given(st.integers(1, DIVIDEND_LIMIT), st.integers(0, DIVIDEND_LIMIT - 1))
def test_division_by_multiplication_is_exact_and_fits_an_int32(size, number):
    _, multiplier, shift = divisor(size)
    assert multiplier < 2**31
    for n in (number, DIVIDEND_LIMIT - 1, max(0, number // size * size - 1)):
        assert n * multiplier >> shift == n // size


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
def test_a_thousand_sizes_need_at_most_twenty_kernels(dtype):
    sizes = np.exp(np.random.default_rng(0).uniform(0, 9, (1000, 2))).astype(int).tolist()
    assert len({variant for m, n in sizes for variant in update(array(m, n, dtype=dtype))}) <= 20


def test_neither_a_batch_size_nor_an_operands_value_makes_a_new_kernel():
    assert len({variant for batch in (1, 2, 7, 300) for variant in step(array(batch, 4, 32, 64))}) == 1
    chains = [geru.Epilogue().scale(v).clamp(low, None) for v, low in [(0.0, None), (1, 2.0), (0.3, -1)]]
    assert len({variant for chain in chains for variant in update(array(64, 64), epilogue=chain)}) == 1


@pytest.mark.parametrize(
    ("matrix", "walk"),
    [
        (array(2048, 2048), "tiles"),
        (array(2048, 2048)[1:, 1:], "tiles"),
        (array(4, (1 << 20) + 1), "tiles"),
        (array(2047, 2049), "flat"),
        (array(1 << 16, 7), "flat"),
        (array(1 << 12, 8, 8), "flat"),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_hard_shapes_still_move_16_bytes_at_a_time(matrix, walk):
    for view in (matrix, matrix.mT, matrix[..., ::-1]):
        (variant,) = update(view)
        assert (variant.walk, variant.slots[0].alignment, variant.slots[variant.out].alignment) == (walk, 16, 16)


def test_only_a_few_long_rows_get_a_finishing_launch():
    def count(m, n):
        return len(
            launches(geru.geru, array(m, n), array(m), array(n), epilogue=geru.Epilogue().reduce("sum", array(m)))
        )

    assert [count(2, 1 << 22), count(8192, 2048), count(1 << 20, 1)] == [2, 1, 1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
def test_an_operand_that_lies_the_other_way_gets_square_tiles(dtype):
    (variant,) = update(array(2048, 2048, dtype=dtype).T, out=array(2048, 2048, dtype=dtype))
    width, height = variant.across * variant.vector, variant.down * variant.unroll
    assert [k for k, slot in enumerate(variant.slots) if slot.crosswise_pitch] == [0]
    assert height <= width <= 2 * height
    assert width < variant.slots[0].crosswise_pitch


def test_a_narrow_view_moves_as_many_bytes_at_a_time_as_its_rows_allow():
    (variant,) = update(array(4096, 100, dtype="bfloat16")[:, :96])
    assert variant.slots[0].alignment == 8


def test_small_matrices_are_stacked_if_the_backend_can():
    (plain,), (stacked,) = step(array(999, 8, 8)), step(array(999, 8, 8), target=TRITON)
    assert plain.stack == 1
    assert stacked.stack * array(8, 8).nbytes >= 4096


def test_long_rows_of_a_step_are_cut_with_two_launches_for_each_pass():
    state = array(1, 4, 1 << 18)
    assert [len(step(state)), len(layer(state))] == [4, 6]


@pytest.mark.parametrize("matrix", [(8, 8), (4, 1 << 16)], ids=["stacked", "cut"])
def test_no_batch_size_changes_how_a_step_divides_a_row(matrix):
    def divisions(batch):
        state, x, y = array(batch, *matrix), array(batch, matrix[0]), array(batch, matrix[1])
        found = launches(geru.step, state, x, y, probe=y, query=y, target=TRITON)
        return [(variant.across, variant.vector, geometry.bounds[2]) for variant, geometry in found]

    assert divisions(1) == divisions(3) == divisions(70)


def test_a_scattered_vector_is_copied_first_only_for_a_large_matrix():
    def alignments_of_y(size, stride):
        found = launches(geru.geru, array(size, size), array(size), array(size, stride)[:, 0])
        return [variant.slots[2].alignment for variant, _ in found]

    assert [alignments_of_y(2048, 1), alignments_of_y(256, 5), alignments_of_y(2048, 5)] == [[16], [0], [0, 16]]


@pytest.mark.parametrize(
    ("card", "architecture", "prefetches"),
    [("NVIDIA H200", "sm_90", True), ("NVIDIA H200 MIG 1g.18gb", "sm_90", False), ("NVIDIA A10", "sm_86", False)],
)
def test_only_a_large_l2_is_prefetched_into(card, architecture, prefetches):
    assert bool(Recorder().describe_target(architecture, card).prefetch_bytes) == prefetches


def test_the_limits_of_a_target_hold():
    def schedule(op, *args, **limits):
        problem, found = Request(op, args, {}).problem, []
        schedule_of(problem, Target(**limits)).launch(problem.shape, 1, None, lambda *launch: found.append(launch))
        return found

    update, step = (array(64, 64), array(64), array(64)), (array(9, 1024, 64).mT, array(64), array(1024))
    assert [geometry.bounds for _, geometry in schedule(geru.geru, *update, max_offset=2048)] == [(2048,)] * 2
    assert [v.threads for most in (256, 512) for v, _ in schedule(geru.step, *step, max_threads=most)] == [256, 512]
    assert schedule(geru.geru, array(64, 256), array(64), array(256), warp=64)[0][0].across == 64
    with pytest.raises(geru.Unsupported, match="a grid cannot hold"):
        schedule(geru.step, *step, max_blocks=8)


def test_the_features_of_a_kernel_backend_follow_from_its_walks():
    class WithProducts(Recorder):
        walks = Recorder.walks | {"product"}

    assert WithProducts().features - Recorder().features == {"rank-k"}
    assert "scan" not in WithProducts().features


@pytest.mark.parametrize(
    ("architecture", "dtype", "oldest"), [("sm_75", "int8", "sm_80"), ("sm_86", "float8_e5m2", "sm_89")]
)
def test_an_old_card_is_refused(monkeypatch, architecture, dtype, oldest):
    monkeypatch.setattr(_backend, "_describe", lambda *device: (architecture, "an old card"))
    rest = {"out": array(4, 4, dtype=dtype), "epilogue": geru.Epilogue().quantize()}
    with pytest.raises(geru.Unsupported, match=f"needs {oldest} or later"):
        Recorder().configs(Request(geru.geru, (array(4, 4), array(4), array(4)), rest).problem)


@pytest.mark.parametrize(
    ("change", "walk"),
    [
        (lambda key: {}, "windows"),
        (lambda key: {"probe": -geru.lazy(key).l2norm() * 0.5}, "windows"),
        (lambda key: {"probe": geru.lazy(key).silu()}, "tokens"),
        (lambda key: {"probe": geru.lazy(key) * key}, "tokens"),
        (lambda key: {"probe": geru.lazy(key) * array(1)}, "tokens"),
        (lambda key: {"probe": (geru.lazy(key) * 2).l2norm()}, "tokens"),
        (lambda key: {"query": array(128)}, "tokens"),
        (lambda key: {"decay": array(1, 128)}, "tokens"),
    ],
)
def test_which_scans_take_tensor_cores_at_any_batch(change, walk):
    for batch in (1, 300):
        options = change(array(128, dtype="bfloat16"))
        (variant,) = scan(array(batch, 128, 128), target=Target(window_warps=4), **options)
        assert variant.walk == walk


@pytest.mark.parametrize(("dtype", "n"), [("float32", 8), ("float32", 1025), ("float64", 8), ("complex64", 8)])
def test_a_packed_scan_and_one_with_no_batch_are_scheduled_as_a_batched_one_is(dtype, n):
    def choices(S, x, **options):
        problem = Request(geru.scan, (S, x, array(n)), {"query": array(n), **options}).problem
        schedule = schedule_of(problem, Target())
        return schedule.configs(problem.shape), schedule.reason(problem.shape)

    pool = array(2, 6, n, dtype=dtype)
    batched = choices(pool, array(5, 2, 6))
    assert choices(pool, array(5, 6), offsets=array(3, dtype="int32")) == batched
    assert choices(pool[0], array(5, 6)) == batched
