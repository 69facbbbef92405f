"""The `numpy` backend works in the matrix itself, but only where nothing else needs the old values."""

import tracemalloc

import numpy as np
import pytest

import geru


@pytest.fixture(autouse=True)
def on_numpy():
    with geru.use("numpy"):
        yield


def operands(batch=3, m=20, n=24):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape) for shape in [(batch, m, n), (batch, m), (batch, n)]]


def test_a_residual_that_is_the_matrix_is_not_scaled_by_beta():
    A, x, y = operands()
    expected = geru.reference.geru(A, x, y, beta=0.25) + A
    geru.geru(A, x, y, beta=0.25, epilogue=geru.Epilogue().residual(A))
    np.testing.assert_allclose(A, expected, atol=1e-12)


def test_a_decay_that_is_the_state_keeps_its_values_for_every_token():
    S, x, y = operands()
    expected = S
    for _ in range(2):
        expected, _ = geru.reference.step(expected, x, y, decay=S, query=y)
    geru.scan(S, np.stack([x, x]), y, decay=S, query=y)
    np.testing.assert_allclose(S, expected, atol=1e-12)


def test_a_lazy_leaf_may_be_a_state_of_one_row_under_fewer_axes():
    S, x, y = (operand[0] for operand in operands(m=1))
    expected, decay = S, 0.5 * S
    for _ in range(2):
        expected, _ = geru.reference.step(expected, x, y, decay=decay, query=y)
    geru.scan(S, np.stack([x, x]), y, decay=geru.lazy(S[0]) * np.full((1, 1), 0.5), query=y)
    np.testing.assert_allclose(S, expected, atol=1e-12)


def test_a_matrix_that_is_only_read_is_unchanged():
    A, x, y = operands()
    before = A.copy()
    geru.geru(A, x, y, beta=np.full(3, 0.5), out=np.empty_like(A))
    geru.step(A, x, y, decay=0.5, query=y, store=False)
    geru.scan(A, x[None], y, decay=0.5, query=y, store=False)
    assert (before == A).all()


def test_rows_that_are_cut_decay_once():
    S, x, y = operands(1, 2, 40_000)
    expected, _ = geru.reference.step(S, x, y, decay=0.5, probe=y, query=y)
    geru.plan(S, x, y, decay=0.5, probe=y, op=geru.step, config={"block": 1 << 14})(S, x, y, probe=y)
    np.testing.assert_allclose(S, expected, atol=1e-9)


def test_a_step_needs_one_temporary_whichever_size_came_first():
    S, x, y = operands(200, 64, 64)
    for batch, most in [(100, 100), (200, 32), (120, 120), (40, 40), (190, 32)]:  # in states; a block has 32
        arguments = S[:batch], x[:batch], y[:batch], 0.01
        expected, _ = geru.reference.step(*arguments, decay=0.5, probe=y[:batch], query=y[:batch])
        geru.plan(*arguments, decay=0.5, probe=y[:batch], op=geru.step)  # so that imports are not counted
        tracemalloc.start()
        geru.step(*arguments, decay=0.5, probe=y[:batch])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_allclose(S[:batch], expected, atol=1e-9)
        assert most < peak / S[0].nbytes < 1.5 * most
