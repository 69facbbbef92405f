"""torch.func and autograd, against the same formulas in plain torch operations."""

import itertools

import pytest
import torch
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import geru
from tests.sample import sample


def random(device, *shapes, dtype=torch.float64, **options):
    return [torch.randn(shape, dtype=dtype, device=device, **options) for shape in shapes]


def update(A, x, y, alpha):
    return geru.geru(A * alpha, x, y, alpha, beta=0.5).sin().sum()


def plain_update(A, x, y, alpha):
    return (0.5 * A * alpha + alpha * x[:, None] * y).sin().sum()


def rank_k(A, x, y, alpha):
    X, Y = torch.stack([x, x.cos()], -1), torch.stack([y * alpha, y.exp()], -1)
    return geru.rank_k(A * alpha, X, Y, alpha, beta=0.5).sin().sum()


def plain_rank_k(A, x, y, alpha):
    return (0.5 * A * alpha + alpha * (x[:, None] * y * alpha + x.cos()[:, None] * y.exp())).sin().sum()


def symmetric(A, x, y, alpha):
    T = geru.syr2(A[:, 1:] * alpha, x, y[1:], alpha, beta=0.5)
    return geru.syr(T, x, alpha, query=y[:3], backend="torch").sin().sum()


def plain_symmetric(A, x, y, alpha):
    T = alpha * (0.5 * A[:, 1:] + x[:, None] * y[1:] + y[1:, None] * x + x[:, None] * x)
    return (T @ y[:3]).sin().sum()


def step(A, x, y, alpha):
    return geru.step(A * alpha, x, y, alpha, probe=y, query=y, backend="torch").sin().sum()


def plain_step(A, x, y, alpha):
    return ((A * alpha + alpha * (x - alpha * A @ y)[:, None] * y) @ y).sin().sum()


def lazy_step(A, x, y, alpha):
    key, gate = geru.lazy(y).l2norm(0.5), geru.lazy(alpha).softplus()
    rest = {"probe": key, "query": key, "skip": geru.lazy(x).exp(), "gate": alpha, "store": False, "backend": "torch"}
    return geru.step(A * alpha, geru.lazy(x) * gate, key, decay=gate.sigmoid(), **rest).sin().sum()


def plain_lazy_step(A, x, y, alpha):
    key, gate = y / (y @ y + 0.5).sqrt(), alpha.exp().log1p()
    T = A * alpha * gate.sigmoid()
    return (((T + (x * gate - T @ key)[:, None] * key) @ key + x.exp()) * alpha).sin().sum()


def scan(A, x, y, alpha):
    tokens = torch.stack([x, x.cos()])
    return geru.scan(A * alpha, tokens, y, alpha, decay=alpha, query=y, backend="torch").sin().sum()


def plain_scan(A, x, y, alpha):
    first = A * alpha * alpha + alpha * x[:, None] * y
    return (first @ y).sin().sum() + ((first * alpha + alpha * x.cos()[:, None] * y) @ y).sin().sum()


def mapped(f):
    return lambda *arguments: vmap(f)(*(torch.stack([a, a * 2, -a]) for a in arguments))


def tangent(f):
    return lambda *arguments: jvp(f, arguments, tuple(a.cos() for a in arguments))[1]


def gradient(f):
    return grad(f, (0, 1, 2, 3))


TRANSFORMS = {
    "vmap": mapped,
    "grad": gradient,
    "jvp": tangent,
    "vmap of vmap": lambda f: mapped(mapped(f)),
    "vmap of grad": lambda f: mapped(gradient(f)),
    "grad of vmap": lambda f: gradient(lambda *a: mapped(f)(*a).sum()),
    "grad of grad": lambda f: gradient(lambda *a: grad(f, 1)(*a).square().sum()),
    "jvp of grad": lambda f: tangent(gradient(f)),
    "grad of jvp": lambda f: gradient(tangent(f)),
    "vmap of jvp": lambda f: mapped(tangent(f)),
}
EAGER_ONLY = {
    "jacfwd": lambda f: jacfwd(f, (1, 2)),
    "jacrev": lambda f: jacrev(f, (1, 2)),
    "hessian": lambda f: hessian(f, 2),
    "functionalize of grad": lambda f: functionalize(gradient(f)),
    "grad of functionalize": lambda f: gradient(functionalize(f)),
    "jvp of functionalize": lambda f: tangent(functionalize(f)),
    "functionalize of vmap": lambda f: functionalize(mapped(f)),
    "vmap of functionalize": lambda f: mapped(functionalize(f)),
    "make_fx of grad": lambda f: lambda *a: make_fx(gradient(f))(*(v * 2 for v in a))(*a),
}
PAIRS = {
    "update": (update, plain_update),
    "rank k": (rank_k, plain_rank_k),
    "symmetric": (symmetric, plain_symmetric),
    "step": (step, plain_step),
    "lazy": (lazy_step, plain_lazy_step),
}


def compiled_cases():
    """Without a GPU, each transform is compiled once, and each operation meets `vmap`, `grad` and `jvp`."""
    cases = list(itertools.product(TRANSFORMS, PAIRS))
    if torch.cuda.is_available():
        return cases
    return sample(cases, "transforms", lambda case: [case[0], *((case[1], part) for part in case[0].split(" of "))])


@pytest.mark.parametrize(("ours", "plain"), PAIRS.values(), ids=list(PAIRS))
@pytest.mark.parametrize("name", TRANSFORMS | EAGER_ONLY)
def test_transforms(backend, device, name, ours, plain):
    transform, arguments = (TRANSFORMS | EAGER_ONLY)[name], random(device, (3, 4), 3, 4, ())
    torch.testing.assert_close(transform(ours)(*arguments), transform(plain)(*arguments))


@pytest.mark.parametrize(("name", "pair"), compiled_cases())
def test_compiled_transforms(backend, device, name, pair):
    ours, plain = PAIRS[pair]
    arguments, compiler = random(device, (3, 4), 3, 4, ()), "aot_eager" if " " in name else "inductor"
    compiled = torch.compile(TRANSFORMS[name](ours), fullgraph=True, backend=compiler)
    torch.testing.assert_close(compiled(*arguments), TRANSFORMS[name](plain)(*arguments))


@pytest.mark.parametrize("name", ["vmap of vmap", "vmap of grad", "jvp of grad"])
def test_transforms_of_a_scan(device, name):
    transform, arguments = TRANSFORMS[name], random(device, (3, 4), 3, 4, ())
    torch.testing.assert_close(transform(scan)(*arguments), transform(plain_scan)(*arguments))


@pytest.mark.parametrize("of_offsets", [0, None])
def test_vmap_over_packed_sequences(backend, device, of_offsets):
    S, x, y = random(device, (2, 3, 4, 5), (2, 6, 4), 5)
    expected, offsets = S.clone(), torch.tensor([[0, 2, 2, 6], [1, 2, 4, 5]], device=device)

    def function(S, x, offsets):
        return geru.scan(S, x, y, decay=x[0, 0], query=y, gate=x[0], offsets=offsets)

    o = vmap(function, (0, 0, of_offsets))(S, x, offsets if of_offsets == 0 else offsets[0])
    loop = [function(expected[k], x[k], offsets[k if of_offsets == 0 else 0]) for k in range(2)]
    torch.testing.assert_close((S, o), (expected, torch.stack(loop)))


@pytest.mark.parametrize("in_dims", [(0, 0, 0), (2, None, 1), (1, 0, None)], ids=str)
def test_vmap_is_one_launch(backend, device, launches, in_dims):
    tensors = random(device, (5, 2, 3, 4), (5, 3), (5, 2, 4))
    given = [t[0] if axis is None else t.movedim(0, axis) for t, axis in zip(tensors, in_dims, strict=True)]
    A, x, y = (t[:1] if axis is None else t for t, axis in zip(tensors, in_dims, strict=True))
    expected = A + x[:, None, :, None] * y[:, :, None]
    vmap(geru.geru, in_dims)(*given)
    torch.testing.assert_close(A, expected)
    assert [(name, problem.shape) for name, problem in launches] == [(backend, (5, 2, 3, 4))]


@pytest.mark.parametrize("of_pool", [0, 1])
@pytest.mark.parametrize("of_index", [0, None])
@pytest.mark.parametrize("store", [None, [-1, 2, 1]], ids=["in place", "elsewhere"])
def test_vmap_over_pools(backend, device, launches, store, of_index, of_pool):
    S, x, y, decay = random(device, (2, 4, 3, 5), (2, 3, 3), 5, (2, 1, 5))
    S, index = S.movedim(0, of_pool).contiguous(), torch.tensor([[3, -1, 0], [4, 1, 2]], device=device)
    expected, store = S.clone(), store and torch.tensor(store, device=device)
    if store is not None:  # no entry may read a slot that another writes
        index[1] = torch.tensor([4, 0, 3])

    def function(S, x, decay, index):
        skip = geru.lazy(x[0])[..., None, :]
        return geru.step(S, x, y, decay=decay, query=y, skip=skip, gate=x[0, 0], index=index, store=store)

    o = vmap(function, (of_pool, 0, 0, of_index))(S, x, decay, index if of_index == 0 else index[0])
    assert len(launches) == 1
    loop = [function(expected.select(of_pool, k), x[k], decay[k], index[k if of_index == 0 else 0]) for k in range(2)]
    torch.testing.assert_close((S, o), (expected, torch.stack(loop)))


def test_errors_under_transforms(backend, device):
    A, x, y = random(device, (3, 4), (3, 3), 4)
    before = A.clone()
    with pytest.raises(RuntimeError, match="A is written in place, so it must be mapped"):
        vmap(lambda x: geru.geru(A, x, y))(x)
    with pytest.raises(RuntimeError, match="captured"):
        grad(lambda x: geru.geru(A, x, y).sum())(x[0])
    with pytest.raises(ValueError, match=r"^decay has shape \(4,\)"):
        vmap(lambda S, decay: geru.step(S, x[0], y, decay=decay))(A.repeat(3, 1, 1), A)
    assert torch.equal(A, before)


@pytest.mark.parametrize(
    "form", ["in place", "a view", "out", "aliased", "symmetric", "rank 2", "numbers", "real vectors"]
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_first_and_second_derivatives_on_the_backend(backend, device, launches, dtype, form):
    def function(A, x, y, alpha, beta):
        A = A.clone()
        if form == "a view":
            geru.gerc(A[1].T, y, x[0], alpha, beta=beta[0])
        elif form == "out":
            both = torch.stack([A, A * 2])
            geru.gerc(A, x, y, alpha, beta=beta, out=both[1])
            return both
        elif form == "aliased":
            geru.geru(A, A[..., 0], A[0, 1], A[:, 0, 0], beta=A[1, 1, 1])
        elif form == "symmetric":
            geru.her(geru.syr(A[..., :2], x, alpha, beta=beta), y[1:], alpha.real)
        elif form == "rank 2":
            geru.her2(geru.syr2(A[..., :2], x, y[1:], alpha, beta=beta), x, A[..., 0], alpha)
            return geru.her2(A[..., 1:], x, y[:2], 0.5j if dtype.is_complex else 0.5, out=x.new_zeros((2, 2, 2)))
        elif form == "numbers":
            geru.gerc(A, x, y, 0.5j if dtype.is_complex else 0.0, beta=-2)
        else:
            geru.gerc(A, *(v.real if form == "real vectors" else v for v in (x, y, alpha)), beta=beta)
        return A

    inputs = random(device, (2, 2, 3), (2, 2), 3, (), 2, dtype=dtype, requires_grad=True)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert {name for name, _ in launches} == {backend}


@pytest.mark.parametrize("scale", [0, 1])
def test_the_derivatives_of_a_complex_query(device, scale):
    def function(A, x, query, alpha):
        out = torch.zeros_like(A)
        return geru.her(A, x, alpha.real, beta=0.5, query=query, out=out), out

    *arrays, alpha = random(device, (2, 3, 3), (2, 3), 3, 2, dtype=torch.complex128)
    assert torch.autograd.gradcheck(function, [v.requires_grad_() for v in (*arrays, alpha * scale)], fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_gradients_of_narrow_types_under_autocast(backend, device, dtype):
    A, x, y = inputs = random(device, (8, 512), 8, 512, dtype=dtype, requires_grad=True)
    G, alpha = torch.full_like(A, 8000), 2.0**-12  # the products of G would overflow float16 before alpha scales them
    with torch.autocast(device, torch.bfloat16):
        got = torch.autograd.grad(geru.geru(A.clone(), x, y, alpha), inputs, G)
    expected = G, alpha * G.double() @ y.double(), alpha * G.double().T @ x.double()
    torch.testing.assert_close(got, tuple(e.to(dtype) for e in expected), rtol=8 * torch.finfo(dtype).eps, atol=1e-4)


def test_a_zero_alpha_keeps_nan_out_of_the_gradients(backend, device):
    x, y = torch.tensor([[torch.nan, 2], [3, 4]], device=device)
    for alpha in (0.0, torch.zeros((), device=device, requires_grad=True)):
        result = geru.geru(x.new_zeros(2, 2), x, y := y.detach().requires_grad_(), alpha)
        result.sum().backward()
        assert y.grad.tolist() == [0, 0]
    assert alpha.grad == 14


def test_a_failed_call_changes_neither_values_nor_history(backend, device):
    A, x, y = random(device, (3, 4), 3, 4, requires_grad=True)
    before, B = A.detach().clone(), A * 1
    with pytest.raises(RuntimeError, match="leaf"):
        geru.geru(A, x, y)
    with pytest.raises(TypeError, match="complex"):
        geru.geru(B, x, y, 1j)
    torch.testing.assert_close((A, B), (before, before), rtol=0, atol=0)
    assert B.grad_fn.name() == "MulBackward0"


@pytest.mark.parametrize("way", ["inductor", "export", "plan"])
def test_training_through_an_input_that_is_updated(backend, device, launches, way):
    class Layer(torch.nn.Module):
        def forward(self, A, x, y):
            return geru.geru(A, x, y, 0.5).square().sum()

    W, x, y = inputs = random(device, (3, 4), 3, 4, requires_grad=True)
    A, plan = W * 1, geru.plan(W * 1, x, y, 0.5)
    function = {
        "inductor": lambda: torch.compile(Layer(), fullgraph=True),
        "export": lambda: torch.export.export(Layer(), tuple(v.detach().clone() for v in inputs)).module(),
        "plan": lambda: lambda *arguments: plan(*arguments).square().sum(),
    }[way]()
    new = W.addr(x, y, alpha=0.5)
    losses = function(A, x, y) + A.sin().sum(), new.square().sum() + new.sin().sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))
    assert [name for name, _ in launches] == [backend]


class Dispatched(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


class Called(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [Dispatched, Called])
def test_a_mode_sees_a_call_that_was_warm(backend, device, mode):
    A, x = torch.zeros(2, 2, device=device), torch.ones(2, device=device)
    for _ in range(3):
        geru.geru(A, x, x)
    watcher = mode()
    watcher.seen = []
    with watcher:
        geru.geru(A, x, x)
    assert watcher.seen.count("geru.run_.default") == 1
    assert (A == 4).all()


def test_a_subclass_that_wraps_tensors(backend, device):
    A, B, x, y = random(device, (2, 3), (2, 3), 2, 3)
    expected = A.addr(x, y), B.addr(-x, y)
    o = geru.step(TwoTensor(A, B), TwoTensor(x, -x), y, query=y)
    torch.testing.assert_close((A, B, o.a, o.b), (*expected, *(matrix @ y for matrix in expected)))


def test_a_mapped_axis_does_not_make_a_decay_ambiguous(backend, device):
    """With the mapped axis, both the scan's batch and its decay have the shape (4, 3, 4)."""
    S, x, y, decay = (torch.randn(shape, device=device) for shape in [(4, 3, 3, 4), (4, 3, 3), 4, (4, 3, 4)])

    def function(S, decay):
        return geru.scan(S, x, y, decay=decay, query=y)

    expected = S.clone()
    loop = torch.stack([function(*each) for each in zip(expected, decay, strict=True)])
    torch.testing.assert_close((vmap(function)(S, decay), S), (loop, expected))
