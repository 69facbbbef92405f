"""What must hold of the kernels for rows that are not whole vectors, whichever tiles core picks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import geru
from geru_cute._backend import CuteBackend
from geru_triton._backend import TritonBackend
from tests.kernels import array, of_call, scan

ORDERS = {"row": (0, 1, 2), "column": (0, 2, 1), "batch": (1, 2, 0)}


def states(entries, m, n, dtype="float32", order="row", padding=0):
    shape, axes = (entries, m, n), ORDERS[order]
    *outer, finest = (shape[axis] for axis in axes)
    return array(*outer, finest + padding, dtype=dtype)[..., :finest].transpose(np.argsort(axes))


def step_of(S, backend=CuteBackend):
    entries, m, n = S.shape
    x, y = array(entries, m, dtype=S.dtype), array(entries, n, dtype=S.dtype)
    found = of_call(geru.step, S, x, y, probe=y, query=y, on=(backend(), "sm_90"))
    (writing,) = (spec for spec in found if spec.out is not None)
    return writing


def order_of_sums(spec):
    tile = spec.tile
    return spec.reduced_axis, tile.threads_m if spec.reduced_axis else tile.threads_n, tile.vectorized and tile.vector


@pytest.mark.parametrize("backend", [CuteBackend, TritonBackend])
@settings(derandomize=True, deadline=None)
@given(
    st.integers(2, 1024),
    st.integers(2, 1024),
    st.sampled_from(["bfloat16", "float32", "float64", "complex128"]),
    st.sampled_from(list(ORDERS)),
    st.sampled_from([0, 3]),
)
def test_a_large_batch_sums_as_one_entry_does_and_fits_a_card(backend, m, n, dtype, order, padding):
    S = states(2 + (8 << 20) // (m * n), m, n, dtype, order, padding)
    many, one = step_of(S, backend), step_of(S[:1], backend)
    assert order_of_sums(many) == order_of_sums(one)
    tile = many.tile
    threads, elements = (tile.threads_m, tile.rows_per_thread) if many.reduced_axis else (tile.threads_n, tile.vector)
    assert many.looped or threads * elements >= n
    assert not many.static_n or threads * (elements - 1) < n
    assert many.threads % 32 == 0
    assert many.threads <= 512
    assert backend is CuteBackend or (tile.n * tile.m).bit_count() == 1


def test_small_calls_share_their_kernels():
    assert len({step_of(states(2, 200, n)) for n in range(163, 256, 2)}) == 1


def test_a_misaligned_state_sums_as_an_aligned_one_does():
    aligned, shifted = (array(99_999 * 144 + 1)[start:][: 99_999 * 144].reshape(-1, 9, 16) for start in (0, 1))
    assert order_of_sums(step_of(aligned)) == order_of_sums(step_of(shifted))


def test_a_scan_that_cannot_fill_the_card_takes_more_blocks_and_sums_in_the_same_order():
    (few,), (many,) = (scan(array(entries, 32, 128, 128), dtype="float32") for entries in (1, 16))
    assert few.tile.rows_per_thread < many.tile.rows_per_thread
    assert order_of_sums(few) == order_of_sums(many)


def test_scans_share_a_block_unless_their_tokens_are_packed():
    """Packed entries differ in their counts of tokens, and so cannot keep in step."""
    for matrix in [(3, 5), (4, 4)]:
        groups = [scan(array(999, *matrix), is_packed, "float32")[0].groups_per_block for is_packed in (0, 1)]
        assert groups[0] > groups[1] == 1


@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize(("m", "n"), [(192, 96), (128, 192), (64, 48)])
def test_16_bit_rows_of_three_times_a_power_of_two_fill_their_vectors(m, n, order):
    S = states(4096, m, n, "bfloat16", order)
    many, one = step_of(S), step_of(S[:1])
    assert many.even
    assert many.tile.run == (4 if order == "row" else 8)
    assert order_of_sums(many) == order_of_sums(one)
