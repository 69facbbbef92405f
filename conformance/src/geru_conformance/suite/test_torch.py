"""Life inside torch: lazy bits, version counters, autograd and torch.compile."""

import shutil

import numpy as np
import pytest
from pytest import mark

import geru

pytestmark = mark.clause("torch")


@pytest.fixture
def torch(rig):
    rig.only(rig.place.library == "torch", "torch")
    return rig.place.torch


def test_known_result_with_a_lazy_conjugate(rig, torch):
    for op, expected in [(geru.geru, 1 - 2j), (geru.gerc, 1 + 2j)]:
        A, x, y = (rig.array(values, "complex64") for values in ([[0]], [1], [1 + 2j]))
        rig.call(op, A, x, y.native.conj())
        assert A.read() == expected


@mark.parametrize("bit", ["conj", "_neg_view"])
@mark.parametrize("lazy", ["A", "x", "y", "alpha", "out"])
def test_lazy_bits_on_each_operand(rig, torch, lazy, bit):
    A, x, y = rig.operands((2, 5, 6), "complex64")
    arrays = {"A": A, "x": x, "y": y, "alpha": rig.random(2, "complex64"), "out": rig.output((2, 5, 6), "complex64")}
    tensors = {name: array.native for name, array in arrays.items() if name != "out" or lazy == "out"}
    tensors[lazy] = getattr(tensors[lazy], bit)()
    expected = geru.reference.gerc(*(rig.place.download(tensors[name]) for name in ("A", "x", "y", "alpha")))
    np.testing.assert_allclose(rig.place.download(rig.call(geru.gerc, **tensors)), expected, atol=1e-5)


@mark.required
def test_a_saved_tensor_that_was_updated_makes_backward_raise(rig, torch):
    A, x, y = rig.operands((2, 3))
    weight = torch.ones_like(A.native, requires_grad=True)
    loss = (weight * A.native).sum()
    rig.call(geru.geru, A, x, y)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_the_versions_of_the_outputs_alone_are_bumped(rig, torch):
    A, x, y = (array.native for array in rig.operands((2, 3)))
    out, totals, o = rig.output((2, 3)).native, rig.output(2).native, rig.output(2).native
    tensors = A, x, y, out, totals, o

    def bumped(op, **rest):
        before = [tensor._version for tensor in tensors]
        rig.call(op, A, x, y, **rest)
        return [k for k, tensor in enumerate(tensors) if tensor._version > before[k]]

    assert bumped(geru.geru, out=out, epilogue=geru.Epilogue().reduce("sum", totals)) == [3, 4]
    assert bumped(geru.step, query=y, out=o) == [0, 5]


@mark.required
def test_parameters_under_no_grad_and_inference_tensors(rig, torch):
    A, x, y = rig.operands((4, 8))
    A.native = torch.nn.Parameter(A.native)
    with torch.no_grad():
        rig.update(A, x, y)
    with torch.inference_mode():
        rig.update(*rig.operands((4, 8)))


@mark.clause("errors")
@mark.required
@mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@mark.parametrize("freed", ["A", "x", "y"])
@mark.parametrize("kept", ["nothing", "all but one element"])
def test_a_tensor_whose_storage_was_freed(rig, torch, kept, freed, warm):
    shapes = {"A": (2, 7 + warm, 9), "x": (2, 7 + warm), "y": (2, 9)}
    tensors = {name: torch.ones(shape, device=rig.place.kind)[1] for name, shape in shapes.items()}
    for _ in range(3 * warm):
        rig.call(geru.geru, **tensors, alpha=0.0)
    storage = tensors[freed].untyped_storage()
    storage.resize_(0 if kept == "nothing" else storage.nbytes() - 4)
    with pytest.raises(ValueError, match=f"^{freed} has no memory"):
        rig.call(geru.geru, **tensors)
    assert freed == "A" or (tensors["A"] == 1).all()


def test_lazy_bits_on_a_pool(rig, torch):
    S, x, y = rig.operands((3, 5, 6), "complex64")
    pool, index = S.native.conj()._neg_view(), rig.array([2, -1, 0], "int32")
    expected, _ = geru.reference.step(rig.place.download(pool), x.host, y.host, index=index.host)
    rig.call(geru.step, pool, x, y, index=index)
    np.testing.assert_allclose(rig.place.download(pool), expected, atol=1e-5)


@mark.clause("autograd")
@mark.refusable
@mark.parametrize("kind", ["a row from iterating", "a leaf", "a view of a leaf"])
def test_an_output_that_autograd_may_not_write_leaves_the_others_alone(rig, torch, kind):
    S, x, y = rig.operands((4, 6))
    x, rows = x.native.requires_grad_(), rig.output((2, 4)).native
    rig.call(geru.plan, S, x, y, op=geru.step, query=y)
    out = {
        "a row from iterating": lambda: next(iter(rows)),
        "a leaf": lambda: rows[0].clone().requires_grad_(),
        "a view of a leaf": lambda: rows.requires_grad_()[0],
    }[kind]()
    with rig.raises(RuntimeError, "in-place|inplace", S):
        rig.call(geru.step, S, x, y, query=y, out=out)
    with rig.raises(RuntimeError, "in-place|inplace", S):
        rig.call(geru.geru, S, x, y, epilogue=geru.Epilogue().reduce("sum", out))
    assert not S.native.requires_grad


@mark.clause("autograd")
@mark.parametrize("op", ["geru", "gerc", *(pytest.param(op, marks=mark.refusable) for op in ("step", "epilogue"))])
@mark.parametrize("dtype", ["float64", "complex128"])
def test_gradients(rig, torch, dtype, op):
    rig.only(op != "epilogue" or dtype == "float64", "a real type")
    index = rig.array([1, -1], "int64").native

    def function(A, x, y, alpha):
        A = A.clone()
        if op == "step":
            return A, rig.call(geru.step, A, x, y, alpha, decay=alpha[..., None, None], probe=y, query=y, index=index)
        if op == "epilogue":
            totals = torch.zeros_like(x)
            epilogue = geru.Epilogue().bias(y[0]).gelu().silu().tanh().reduce("mean", totals).gelu("tanh")
            return rig.call(geru.geru, A, x, y, alpha, epilogue=epilogue), totals
        return rig.call(getattr(geru, op), A, x, y, alpha, beta=alpha.flip(0))

    arrays = [*rig.operands((2, 2, 3), dtype), rig.array([0, 0.7], dtype)]
    assert torch.autograd.gradcheck(function, [array.native.clone().requires_grad_() for array in arrays])


@mark.clause("autograd")
@mark.refusable
@mark.parametrize("case", ["step", "scan", "packed", "packed and indexed"])
def test_padding_adds_nothing_to_any_gradient(rig, torch, case):
    """The second entry or token is unused and full of NaN. So the gradients are those of the first one alone."""
    S, x, y = (array.native for array in rig.operands((2, 4, 4), "float64"))
    x[1], y[1] = np.nan, np.inf
    slots, bounds = rig.array([0, -1], "int64").native, rig.array([0, 1, 1 + ("indexed" in case)], "int64").native

    def gradients(count, **rest):
        leaves = [tensor.clone().requires_grad_() for tensor in (S, x, y, S[0, 0], x[0, 0], x[0, 1])]
        state, value, key, shared, decay, alpha = leaves
        state, value, key = state.clone(), value[:count], geru.lazy(key[:count]).l2norm(0.0)
        op, value = (geru.step, value) if case == "step" else (geru.scan, value[None] if case == "scan" else value)
        o = rig.call(op, state, value, key, alpha, decay=decay, probe=key, query=shared, gate=shared, **rest)
        return torch.autograd.grad(o.sum() + state.sum(), leaves)

    padded = {"offsets": bounds} if case == "packed" else {"index": slots}
    padded |= {"offsets": bounds} if case == "packed and indexed" else {}
    alone = {"index": slots[:1]} | ({"offsets": bounds[:2]} if "packed" in case else {})
    torch.testing.assert_close(gradients(2, **padded), gradients(1, **alone))


@mark.clause("autograd")
@mark.refusable
@mark.parametrize(("tokens", "entries", "is_packed"), [(0, 2, False), (0, 2, True), (3, 0, True), (3, 0, False)])
def test_a_scan_that_uses_no_token_has_zero_gradients(rig, torch, tokens, entries, is_packed):
    S, y = rig.random((entries, 4, 6)).native, rig.random(6).native.requires_grad_()
    x = rig.random((tokens, 4) if is_packed else (tokens, entries, 4)).native.requires_grad_()
    state, offsets = S.clone(), rig.array([0] * (entries + 1), "int32") if is_packed else None
    o = rig.call(geru.scan, state, x, y, query=y, offsets=offsets)
    assert torch.equal(state, S)
    for output in (o, state):
        assert not any(gradient.any() for gradient in torch.autograd.grad(output.sum(), [x, y], retain_graph=True))


def compiled(rig, torch, function, **options):
    """The function under torch.compile, and a counter of its compilations."""
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor" if rig.place.kind == "cuda" or shutil.which("g++") else "aot_eager")
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter


@mark.clause("compile")
@mark.slow
@mark.parametrize(("dtype", "dynamic"), [("float32", None), ("float64", True), ("complex64", None)])
def test_compiled_update(rig, torch, dtype, dynamic):
    rig.call(geru.plan, *rig.operands((2, 8, 12), dtype), rig.random(()), beta=rig.random(()))

    def function(A, x, y, alpha, beta, out, epilogue):
        return geru.gerc(A, x, y, alpha, beta=beta, backend=rig.backend)

    function, counter = compiled(rig, torch, function, dynamic=dynamic)
    for k, alpha in enumerate([0.1, 0.3, 1.0, 0.0, -0.7]):
        rig.update(*rig.operands((8 + k * bool(dynamic), 12), dtype), alpha, beta=alpha, op="gerc", via=function)
    assert counter.frame_count <= 2, "a new value of a number compiled again"


@mark.clause("compile")
@mark.slow
def test_compiled_epilogue_and_step(rig, torch):
    A, x, y = rig.operands((2, 8, 16))
    largest, out, index = rig.output((2, 8)), rig.output((2, 8, 16), "int8"), rig.array([1, -1], "int32")
    rig.call(geru.plan, A, x, y, epilogue=geru.Epilogue().relu())
    rig.call(geru.plan, A, x, y, op=geru.step)

    def fused(A, x, y, out, largest, scale):
        epilogue = geru.Epilogue().bias(y[0]).clamp(None, scale * 50).reduce("max", largest).quantize(scale)
        return geru.geru(A, x, y, out=out, epilogue=epilogue, backend=rig.backend)

    fused, counter = compiled(rig, torch, fused)
    for scale in (0.05, 0.03, 0.02, 0.04):
        steps = [("bias", y[0]), ("clamp", None, scale * 50), ("reduce", "max", largest), ("quantize", scale)]
        rig.update(
            A, x, y, steps=steps, out=out, via=lambda *a, s=scale, **k: fused(*a[:3], k["out"], largest.native, s)
        )
    assert counter.frame_count <= 2, "a new value of a number compiled again"

    step, _ = compiled(rig, torch, lambda *args, **kwargs: geru.step(*args, **kwargs, backend=rig.backend))
    rig.step(A, x, y, 0.5, decay=0.9, probe=y, query=y, index=index, via=step)


@mark.clause("compile")
@mark.slow
def test_reduce_overhead_mode(rig, torch):
    rig.needs("graphs")
    A, x, y = rig.operands((8, 12))
    torch._dynamo.reset()
    torch._dynamo.mark_static_address(A.native)
    function = torch.compile(
        lambda *args: geru.geru(*args, backend=rig.backend), fullgraph=True, mode="reduce-overhead"
    )
    for alpha in (0.5, 0.25, 2.0, -1.0, 0.75, 0.1):
        rig.update(A, x, y, alpha, via=lambda *args, **rest: function(*args))
