"""The choices that core makes for rows that are not whole vectors."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import geru
from geru._api.plan import Request
from geru._schedule.families import schedule_of
from geru.toolkit import Target
from tests.variants import FITTED, FITTING, OPTED_IN, array, launches, scan, update

ORDERS = {"row": (0, 1, 2), "column": (0, 2, 1), "batch": (1, 2, 0)}


def states(entries, m, n, dtype="float32", order="row", padding=0):
    shape, axes = (entries, m, n), ORDERS[order]
    *outer, finest = (shape[axis] for axis in axes)
    return array(*outer, finest + padding, dtype=dtype)[..., :finest].transpose(np.argsort(axes))


def step_of(S, target=FITTING, **options):
    entries, m, n = S.shape
    x, y = array(entries, m, dtype=S.dtype), array(entries, n, dtype=S.dtype)
    found = launches(geru.step, S, x, y, probe=y, query=y, target=target, **options)
    (writing,) = (variant for variant, _ in found if variant.out is not None)
    return writing


def staged(variant):
    return [k for k, slot in enumerate(variant.slots) if slot.staged]


@settings(derandomize=True, deadline=None)
@given(
    st.integers(2, 1024),
    st.integers(2, 1024),
    st.sampled_from(["bfloat16", "float32", "float64", "complex128"]),
    st.sampled_from(list(ORDERS)),
    st.sampled_from([0, 3]),
)
def test_a_large_batch_sums_as_one_entry_does_and_fits_a_card(m, n, dtype, order, padding):
    S = states(2 + (8 << 20) // (m * n), m, n, dtype, order, padding)
    many, one = step_of(S), step_of(S[:1])

    def order_of_sums(v):
        return v.reduced, v.down if v.reduced else v.across, v.packed and v.vector

    assert order_of_sums(many) == order_of_sums(one)
    sharers, along = (many.down, many.unroll) if many.reduced else (many.across, many.vector)
    has_odd_16_bit_columns = (dtype, order) == ("bfloat16", "column") and (m + padding) % 2 == 1
    would_spill = (dtype, order) == ("complex128", "column") and n > 512
    assert many.looped == (would_spill or (has_odd_16_bit_columns and m >= 48 and n > 256))
    assert many.looped or sharers * along >= n
    assert not many.snug or sharers * (along - 1) < n
    assert many.threads % 32 == 0
    assert many.threads <= FITTING.max_threads
    assert not staged(many) or many.threads * many.unroll * many.vector * S.itemsize <= 32 << 10


def test_only_a_backend_that_opts_in_gets_tiles_of_any_size():
    S = states(9999, 45, 83)
    for target in (Target(), OPTED_IN):
        variant = step_of(S, target)
        assert (variant.unroll * variant.vector).bit_count() == 1
        assert not staged(variant)
    assert (step_of(S).unroll * step_of(S).vector).bit_count() > 1


def test_small_calls_share_their_kernels():
    assert len({step_of(states(2, 200, n)) for n in range(163, 256, 2)}) == 1


@pytest.mark.parametrize(
    ("S", "options", "is_staged"),
    [
        (states(99_999, 7, 9), {}, True),
        (states(99_999, 7, 9, order="column"), {}, True),
        (states(99_999, 7, 9, padding=1), {}, False),
        (states(199_999, 7, 9)[::2], {}, False),
        (states(99_999, 7, 9), {"index": array(99_999, dtype="int32")}, False),
        (states(999, 701, 9), {"index": array(999, dtype="int32")}, True),
        (states(999, 701, 9)[:, ::-1], {}, False),
        (states(999, 701, 9, order="column"), {}, False),
    ],
    ids=[
        "dense",
        "column-major",
        "padded",
        "strided batch",
        "stack in a pool",
        "band in a pool",
        "reversed",
        "band across",
    ],
)
def test_only_one_run_of_memory_is_staged(S, options, is_staged):
    assert staged(step_of(S, **options)) == [0, 5] * is_staged


def test_a_dense_matrix_is_staged_however_many_lines_a_thread_could_hold():
    assert all(staged(step_of(states(9999, 240, n, dtype))) for n in range(3, 120, 2) for dtype in ("f2", "f4", "f8"))


@pytest.mark.parametrize("orders", [("row", "column"), ("column", "row")], ids=str)
def test_a_tile_that_loops_is_never_staged(orders):
    """Crosswise tiles loop even along short rows, and the stage has room for just one tile."""
    A, out = (states(999, 64, 256, order=order) for order in orders)
    (variant,) = update(A, out=out, epilogue=geru.Epilogue().reduce("sum", array(999, 64)), target=FITTING)
    assert variant.looped
    assert not staged(variant)


def test_a_misaligned_state_is_staged_and_sums_as_an_aligned_one_does():
    aligned, shifted = (array(99_999 * 144 + 1)[start:][: 99_999 * 144].reshape(-1, 9, 16) for start in (0, 1))
    one, other = step_of(aligned), step_of(shifted)
    assert (staged(one), staged(other)) == ([], [0, 5])
    assert (one.across, one.vector, one.packed) == (other.across, other.vector, other.packed)


@pytest.mark.parametrize(
    ("S", "target", "is_looped"),
    [
        (states(2, 9, 6001), FITTING, False),
        (states(2, 9, 6001), OPTED_IN, True),
        (states(2, 9, 8301), FITTING, True),
        (states(2, 9, 6001, "bfloat16"), FITTING, True),
        (states(2, 9, 1100, order="column"), FITTING, True),
    ],
)
def test_which_long_rows_are_read_just_once_in_spite_of_a_probe(S, target, is_looped):
    assert step_of(S, target).looped == is_looped


def test_a_loop_prefetches_only_if_it_makes_one_pass():
    target, S = replace(FITTING, prefetch_bytes=1 << 20), states(2, 9, 8301)
    ((once, _),) = launches(geru.step, S, array(2, 9), array(2, 8301), target=target)
    assert (once.ahead, step_of(S, target).ahead) == (1, 0)


def test_only_scans_along_memory_halve_their_lines():
    def halves(S, target=FITTING):
        return scan(S, dtype="float32", target=target)[0].halving

    S = array(4, 128, 128)
    assert (halves(S), halves(S.mT), halves(S, OPTED_IN), step_of(S).halving) == (True, False, False, False)


def test_a_scan_that_cannot_fill_the_card_takes_more_blocks_and_sums_in_the_same_order():
    target = replace(FITTING, processors=132)
    (few,), (many,) = (scan(array(entries, 32, 128, 128), dtype="float32", target=target) for entries in (1, 16))
    assert (few.unroll, many.unroll) == (8, 16)
    assert (few.across, few.vector) == (many.across, many.vector)


def test_neighbouring_threads_take_neighbouring_rows_of_a_padded_column_major_matrix():
    assert step_of(states(99_999, 7, 7, "bfloat16", "column", padding=3)).across == 8


def test_threads_interleave_only_if_the_batch_is_innermost():
    assert [step_of(states(99_999, 7, 9, order=order)).interleaved for order in ORDERS] == [False, False, True]


def test_scans_are_stacked_unless_their_tokens_are_packed():
    for matrix in [(3, 5), (4, 4)]:
        stacks = [scan(array(999, *matrix), is_packed, "float32", target=FITTING)[0].stack for is_packed in (0, 1)]
        assert stacks[0] > stacks[1] == 1


def test_the_examples_that_the_backends_compile_use_what_they_are_named_for():
    assert [bool(staged(FITTED[name][0])) for name in ("staged layer", "staged stack")] == [True, True]
    assert FITTED["staged stack"][0].stack > 1
    assert FITTED["interleaved"][0].interleaved
    assert FITTED["peeled sums"][0].peeled
    assert FITTED["halving scan"][0].halving
    assert FITTED["rotated"][0].rotated


def test_tiles_are_rotated_only_if_rows_start_within_cache_lines_and_out_lies_alike():
    def is_rotated(stride, **options):
        return update(array(2048, stride)[:, :2048], target=FITTING, **options)[0].rotated

    assert [is_rotated(stride) for stride in (2048, 2049, 2052, 2080)] == [False, True, True, False]
    assert not is_rotated(2052, out=array(2048, 2048))


def test_very_long_rows_share_their_vectors_within_a_tile():
    def rows_of_a_tile(length):
        S, x, y = array(32, length), array(32), array(length)
        return launches(geru.step, S, x, y, probe=y, target=FITTING)[-1][0].unroll

    assert (rows_of_a_tile(20_001), rows_of_a_tile(1_000_001)) == (1, 4)


def test_a_wide_odd_16_bit_state_is_summed_down_its_columns_in_a_loop():
    def is_looped(m, n, dtype="bfloat16"):
        return step_of(states(999, m, n, dtype, "column")).looped

    assert is_looped(127, 395)
    assert not any([is_looped(127, 255), is_looped(15, 395), is_looped(128, 395), is_looped(127, 395, "float32")])


@pytest.mark.parametrize(("dtype", "longest"), [("float32", 1024), ("float64", 256), ("complex128", 256)])
def test_one_pass_down_long_columns_of_wide_elements_is_a_loop(dtype, longest):
    def is_looped(n):
        x, y = array(99, 45, dtype=dtype), array(99, n, dtype=dtype)
        return launches(geru.step, states(99, 45, n, dtype, "column"), x, y, query=y, target=FITTING)[0][0].looped

    assert (is_looped(longest), is_looped(longest + 1)) == (False, True)


def test_a_block_of_long_columns_leaves_room_for_another_on_its_multiprocessor():
    assert [step_of(states(999, 177, n, order="column")).threads for n in (147, 433)] == [256, 256]


def test_terms_are_interleaved_if_a_warp_can_take_neighbouring_matrices():
    def is_interleaved(entries, m, k):
        x = array(entries, m, k)
        return launches(geru.rank_k, states(entries, m, m, order="batch"), x, x, target=FITTING)[-1][0].interleaved

    assert all([is_interleaved(40_000, 9, k=2), is_interleaved(999, 77, k=4)])
    assert not any([is_interleaved(40_000, 9, k=1), is_interleaved(8, 777, k=4), is_interleaved(1000, 77, k=2)])


@pytest.mark.parametrize(("side", "order", "copies"), [(24, "batch", 6), (23, "batch", 0), (24, "row", 0)])
def test_the_columns_of_factors_are_copied_if_the_batch_is_innermost_and_they_are_used_often(side, order, copies):
    x = array(9000, side, 3)
    assert len(launches(geru.rank_k, states(9000, side, side, order=order), x, x, target=FITTING)) == copies + 1


def test_a_scan_that_stores_every_state_has_more_registers():
    S, x, slots = array(256, 32, 128, 128), array(4, 64, 32, 128), array(4, 64, dtype="int32")
    found = [
        launches(geru.scan, S, x, x, query=x, index=slots[0], target=FITTING, **options)[0][0]
        for options in ({}, {"store": slots})
    ]
    assert [(variant.unroll, variant.resident_blocks) for variant in found] == [(16, 16), (16, 12)]


def test_elements_of_16_bytes_are_not_staged():
    assert [bool(staged(step_of(states(999, 45, 83, dtype)))) for dtype in ("complex64", "complex128")] == [True, False]


def test_a_thin_product_is_taken_apart_if_the_batch_is_innermost():
    x, y = array(99, 300, 3), array(99, 300, 3)
    walks = [
        launches(geru.rank_k, states(99, 300, 300, order=order), x, y, target=OPTED_IN)[0][0].walk for order in ORDERS
    ]
    assert [walk == "product" for walk in walks] == [True, True, False]


def test_only_large_calls_are_peeled():
    assert [update(array(n, n).T, out=array(n, n))[0].peeled for n in (511, 2047)] == [False, True]


@pytest.mark.parametrize(
    ("shape", "k", "target", "is_apart"),
    [
        ((99_999, 7, 9), 3, OPTED_IN, True),
        ((99_999, 7, 9), 9, OPTED_IN, False),
        ((99_999, 7, 9), 3, Target(), False),
        ((99, 7, 9), 3, OPTED_IN, False),
        ((4096, 4096), 3, OPTED_IN, False),
    ],
)
def test_which_products_are_taken_apart(shape, k, target, is_apart):
    *batch, m, n = shape
    ((variant, _),) = launches(geru.rank_k, array(*shape), array(*batch, m, k), array(*batch, n, k), target=target)
    assert (variant.walk != "product") == is_apart


@pytest.mark.parametrize(("n", "k", "is_apart"), [(4097, 2, True), (4096, 2, False), (4097, 3, False)])
def test_two_terms_are_taken_apart_on_ragged_16_bit_rows(n, k, is_apart):
    A, x, y = (array(*shape, dtype="float16") for shape in [(4096, n), (4096, k), (n, k)])
    ((variant, _),) = launches(geru.rank_k, A, x, y, target=OPTED_IN)
    assert (variant.walk != "product") == is_apart


def test_a_config_that_was_tuned_at_one_size_serves_every_other():
    problem = Request(geru.rank_k, (array(99_999, 7, 9), array(99_999, 7, 3), array(99_999, 9, 3)), {}).problem
    schedule, shapes = schedule_of(problem, FITTING), [(99_999, 7, 9), (99, 7, 9)]
    for tuned, used in (shapes, shapes[::-1]):
        for config in schedule.configs(tuned):
            found = []
            schedule.launch(used, used[0], config, lambda *launch, found=found: found.append(launch))
            ((variant, geometry),) = found
            assert variant.walk == config["walk"]
            assert geometry.blocks * variant.threads * variant.unroll * variant.vector >= math.prod(used)
