"""What must hold of the kernels for rows that are not whole vectors, whichever tiles the scheduler picks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import geru
from tests.variants import CUTE, TRITON, array, launches, scan

ORDERS = {"row": (0, 1, 2), "column": (0, 2, 1), "batch": (1, 2, 0)}


def states(entries, m, n, dtype="float32", order="row", padding=0):
    shape, axes = (entries, m, n), ORDERS[order]
    *outer, finest = (shape[axis] for axis in axes)
    return array(*outer, finest + padding, dtype=dtype)[..., :finest].transpose(np.argsort(axes))


def step_of(S, target=CUTE):
    entries, m, n = S.shape
    x, y = array(entries, m, dtype=S.dtype), array(entries, n, dtype=S.dtype)
    found = launches(geru.step, S, x, y, probe=y, query=y, target=target)
    (writing,) = (variant for variant, _ in found if variant.out is not None)
    return writing


def order_of_sums(v):
    return v.reduced, v.down if v.reduced else v.across, v.packed and v.vector


@pytest.mark.parametrize("target", [CUTE, TRITON], ids=["cute", "triton"])
@settings(derandomize=True, deadline=None)
@given(
    st.integers(2, 1024),
    st.integers(2, 1024),
    st.sampled_from(["bfloat16", "float32", "float64", "complex128"]),
    st.sampled_from(list(ORDERS)),
    st.sampled_from([0, 3]),
)
def test_a_large_batch_sums_as_one_entry_does_and_fits_a_card(target, m, n, dtype, order, padding):
    S = states(2 + (8 << 20) // (m * n), m, n, dtype, order, padding)
    many, one = step_of(S, target), step_of(S[:1], target)
    assert order_of_sums(many) == order_of_sums(one)
    sharers, along = (many.down, many.unroll) if many.reduced else (many.across, many.vector)
    assert many.looped or sharers * along >= n
    assert not many.snug or sharers * (along - 1) < n
    assert many.threads % 32 == 0
    assert many.threads <= target.max_threads
    assert target.fits_tiles or (many.unroll * many.vector).bit_count() == 1


def test_small_calls_share_their_kernels():
    assert len({step_of(states(2, 200, n)) for n in range(163, 256, 2)}) == 1


def test_a_misaligned_state_sums_as_an_aligned_one_does():
    aligned, shifted = (array(99_999 * 144 + 1)[start:][: 99_999 * 144].reshape(-1, 9, 16) for start in (0, 1))
    assert order_of_sums(step_of(aligned)) == order_of_sums(step_of(shifted))


def test_a_scan_that_cannot_fill_the_card_takes_more_blocks_and_sums_in_the_same_order():
    (few,), (many,) = (scan(array(entries, 32, 128, 128), dtype="float32", target=CUTE) for entries in (1, 16))
    assert few.unroll < many.unroll
    assert order_of_sums(few) == order_of_sums(many)


def test_scans_are_stacked_unless_their_tokens_are_packed():
    """Packed entries differ in their counts of tokens, and so cannot keep in step."""
    for matrix in [(3, 5), (4, 4)]:
        stacks = [scan(array(999, *matrix), is_packed, "float32", target=CUTE)[0].stack for is_packed in (0, 1)]
        assert stacks[0] > stacks[1] == 1
