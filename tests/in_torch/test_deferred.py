"""A deferred matrix under torch.compile gives the eager result, with graph breaks or without."""

import pytest
import torch
from pytest import mark

import geru

SIZE, CAPACITY = 6, 4


def sweep(G, alpha):
    """`G` is a matrix or a deferred one. The function is compiled around its reads and updates."""
    seen = 0
    for i in range(SIZE):
        column, row = 2 * G[:, i], G[i, :] / 2
        geru.geru(G, column, row, alpha / (1 + G[i, i] ** 2), beta=0.9)
        seen = seen + G @ row + column @ G
    return seen


def inputs(device):
    G = torch.randn(SIZE, SIZE, dtype=torch.float64, device=device) / SIZE
    return G, G.clone()


@mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_sweep_on_one_made_outside(backend, device, compiler):
    (G, plain), compiled = inputs(device), torch.compile(sweep, backend=compiler)
    with geru.Deferred(G, CAPACITY) as D:
        for alpha in (0.5, -0.25, 0.125):
            torch.testing.assert_close(compiled(D, alpha), sweep(plain, alpha))
            torch.testing.assert_close(D[1], plain[1])
    torch.testing.assert_close(G, plain)


def in_a_with_block(G, alpha):
    G *= 2
    with geru.Deferred(G, CAPACITY) as D:
        seen = sweep(D, alpha)
    return seen + G.sum()


def with_a_flush(G, alpha):
    D = geru.Deferred(G.mul_(2), CAPACITY)
    return sweep(D, alpha) + D.flush().sum()


def dropped(G, alpha):
    D = geru.Deferred(G.mul_(2), CAPACITY)
    seen = sweep(D, alpha)
    del D
    return seen + G.sum()


@mark.parametrize("function", [in_a_with_block, with_a_flush, dropped])
def test_a_sweep_on_one_made_inside(backend, device, function):
    """The graph writes the matrix before the sweep, and reads it afterwards."""
    compiled = torch.compile(function, backend="aot_eager")
    for alpha in (0.5, -0.25):
        G, plain = inputs(device)
        expected = sweep(plain.mul_(2), alpha) + plain.sum()
        torch.testing.assert_close((compiled(G, alpha), G), (expected, plain))


def test_slots_of_a_deferred_pool(backend, device):
    def work(S, x, slots):
        geru.geru(S, x, x)
        S[slots] = x[:, None] + x
        geru.geru(S, x, S[0, 1], beta=0.5)
        return geru.step(S, x.expand(3, -1), x, query=x) + S[:, 0]

    S, x = (torch.randn(shape, dtype=torch.float64, device=device) for shape in [(3, 4, 4), (4,)])
    slots = torch.tensor([2], device=device)
    plain, compiled = S.clone(), torch.compile(work, backend="aot_eager")
    with geru.Deferred(S, CAPACITY) as D:
        for _ in range(2):
            torch.testing.assert_close(compiled(D, x, slots), work(plain, x, slots))
    torch.testing.assert_close(S, plain)


def test_bad_input_gets_the_eager_error_and_changes_nothing(backend, device):
    G, x = torch.zeros(2, 2, device=device), torch.ones(2, device=device)
    D = geru.geru(geru.Deferred(G, CAPACITY), x, x)
    with pytest.raises(ValueError, match=r"^y has shape"):
        torch.compile(lambda: geru.geru(D, x, x.repeat(2)), backend="aot_eager")()
    assert not G.any()
    assert D.flush().tolist() == [[1, 1], [1, 1]]
