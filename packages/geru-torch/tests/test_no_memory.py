"""A ZeroTensor, which some derivatives give, has no memory. It is read as zeros, and cannot be written."""

import pytest
import torch

import geru


def zero_like(tensor):
    a = torch.ones_like(tensor, requires_grad=True)
    (zero,) = torch.autograd.grad(torch.sgn(a).sum(), a)
    assert zero._is_zerotensor()
    return zero


def update(A, x, y, alpha, beta):
    return geru.geru(A, x, y, alpha, beta=beta, out=torch.empty(A.shape))


def step(S, x, y, alpha, decay):
    return geru.step(S, x, geru.lazy(y) + 1, alpha, decay=decay, query=y, store=False)


def planned(*operands):
    A, x, y = (torch.ones(operand.shape) for operand in operands[:3])
    plan = geru.plan(A, x, y, out=torch.empty(A.shape))
    return plan(*operands[:3], out=torch.empty(A.shape))


def operands():
    return [torch.randn(shape) for shape in [(2, 3), 2, 3, (), ()]]


@pytest.fixture(autouse=True)
def torch_backend(own_caches, monkeypatch):
    monkeypatch.setenv("GERU_BACKEND", "torch")


@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("function", [update, step, planned])
def test_it_is_read_as_zeros_by_a_cold_and_a_warm_call(function, position):
    given = operands()
    given[position] = zero_like(given[position])
    real = [torch.zeros(value.shape) if value is given[position] else value for value in given]
    cold, expected = function(*given), [function(*real) for _ in range(3)][-1]
    torch.testing.assert_close((cold, function(*given)), (expected, expected))


@pytest.mark.parametrize("function", [update, step])
def test_it_is_read_as_zeros_under_autograd(function):
    A, x, y, alpha, beta = operands()
    y.requires_grad_()
    results = [function(A, zeros, y, alpha, beta) for zeros in (zero_like(x), torch.zeros_like(x))]
    torch.testing.assert_close(*(torch.autograd.grad(r.square().sum(), y, retain_graph=True) for r in results))
    assert torch.autograd.grad(results[0].sgn().sum(), y)[0].tolist() == [0, 0, 0]


def test_the_operator_reads_it_as_zeros():
    """This is how a traced or compiled graph passes it."""
    import geru_torch.operators  # noqa: F401

    A, x, y, *_ = operands()
    expected = 2 * A
    torch.ops.geru.run_([A], [None, zero_like(x), y, None, None, None], [0], "geru", None, [1, 1, 1, 1, 2.0, 1])
    assert torch.equal(A, expected)


def test_a_bare_functional_tensor_is_read_through():
    """It too has a plain class and a null address."""
    A, x, y, *_ = operands()
    expected, wrapped = A.addr(x, y), torch._to_functional_tensor(A)
    geru.geru(wrapped, torch._to_functional_tensor(x), y)
    torch._sync(wrapped)
    torch.testing.assert_close(torch._from_functional_tensor(wrapped), expected)


@pytest.mark.parametrize("recorded", [False, True])
def test_it_cannot_be_written(recorded):
    A, x, y, *_ = operands()
    before = A.clone()
    with pytest.raises(ValueError, match="A is a ZeroTensor"):
        geru.geru(zero_like(A), x.requires_grad_(recorded), y)
    with pytest.raises(ValueError, match="out is a ZeroTensor"):
        geru.step(A, x, y, query=y, out=zero_like(x))
    assert torch.equal(A, before)
