"""A compiled function gives the eager result wherever its inputs lie in memory from one call to the next."""

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

import geru

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")


def update(A, x, y):
    geru.geru(A, x, y)
    return x * 2


def read_afterwards(A, B, y):
    """`B` is no operand, and Dynamo meets it only after the call."""
    geru.geru(A, y, y)
    return B * 2


def step(S, x, out):
    geru.step(S, x, x, query=x, out=out)
    return x * 2


def mapped(A, x, y):
    torch.func.vmap(lambda A: geru.geru(A, y, y))(A[None])
    return x * 2


def assert_like_eager(function, compiled, calls, device):
    """Each of the calls makes its arguments from two buffers."""
    for arguments_in in calls:
        ours = [torch.randn(3, 4, 4, device=device), torch.randn(3, 4, 4, device=device)]
        theirs = [buffer.clone() for buffer in ours]
        got, expected = compiled(*arguments_in(*ours)), function(*arguments_in(*theirs))
        torch.testing.assert_close((got, ours), (expected, theirs))


def column(i, layer=0):
    return lambda P, Q: (P[layer], P[layer, :, i], Q[0, 0])


def apart(P, Q):
    return P[0], Q[1, :, 0], Q[0, 0]


def in_a_smaller_base(P, Q):
    return (G := P[:1].detach())[0], G[0, :, 0], Q[0, 0]


def shrinking(k):
    return lambda P, Q: (P[1, k:, k:], P[1, k:, k - 1], P[1, k - 1, k:])


def out_in_row(i):
    return lambda P, Q: (P[0], Q[0, 1], Q[0, i])


SEQUENCES = {
    "other offsets": (update, [column(0), column(1), column(1, layer=2), apart, column(0)]),
    "apart at first": (update, [apart, column(1), column(0)]),
    "another base": (update, [column(0), in_a_smaller_base]),
    "no operand": (read_afterwards, [apart, column(1), column(2)]),
    "another output": (step, [out_in_row(0), out_in_row(1), out_in_row(2)]),
    "other sizes": (update, [shrinking(1), shrinking(2)]),
    "vmap": (mapped, [apart, column(1), column(2)]),
}
WAYS = {
    "inductor": ({}, torch.enable_grad),
    "aot_eager": ({"backend": "aot_eager"}, torch.enable_grad),
    "dynamic": ({"dynamic": True, "backend": "aot_eager"}, torch.enable_grad),
    "inference": ({"backend": "aot_eager"}, torch.inference_mode),
}


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, "aot_eager") for name in SEQUENCES),
        ("other offsets", "inductor"),
        ("other offsets", "dynamic"),
        ("apart at first", "inference"),
        ("other sizes", "inference"),
    ],
)
def test_inputs_that_share_memory(backend, device, name, way):
    (function, calls), (options, mode) = SEQUENCES[name], WAYS[way]
    with mode():
        assert_like_eager(function, torch.compile(function, fullgraph=True, **options), calls, device)


def test_a_graph_that_holds_the_operator(device):
    graph = make_fx(update)(*apart(*torch.ones(2, 3, 4, 4, device=device)))
    assert_like_eager(update, torch.compile(graph, backend="aot_eager"), [column(0), column(1)], device)


def test_buffers_of_a_module(device):
    class Layer(torch.nn.Module):
        def forward(self, y):
            return update(self.A, self.x, y)

    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")

    def with_buffers(A, x, y):
        layer.register_buffer("A", A)
        layer.register_buffer("x", x)
        return compiled(y)

    assert_like_eager(update, with_buffers, [apart, column(0), column(1)], device)


def test_the_caches_on_disk_tell_offsets_apart(device):
    def function(A, x, y):
        geru.geru(A, x, y)

    counters.clear()
    with torch._inductor.config.patch(fx_graph_cache=True), torch._functorch.config.patch(enable_autograd_cache=True):
        for call in (column(0), column(1), column(0)):
            torch.compiler.reset()
            assert_like_eager(function, torch.compile(function, fullgraph=True), [call], device)
    assert counters["aot_autograd"]["autograd_cache_hit"] >= 1


def test_overlapping_views_of_a_detached_part_are_refused(device):
    P = torch.ones(3, 4, 4, device=device)
    with pytest.raises(Exception, match="make the views inside the function"):
        torch.compile(update)(*column(0)(P[1:].detach(), P.clone()))
    assert (P == 1).all()


def test_an_input_whose_storage_has_shrunk_is_refused(backend, device):
    A, x, y = (torch.ones(shape, device=device) for shape in [(4, 4), 4, 4])
    compiled = torch.compile(lambda A, x, y: geru.geru(A, x, y), fullgraph=True)
    compiled(A, x, y)
    x.untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="x has no memory"):
        compiled(A, x, y)
    assert (A == 2).all()


def test_more_offsets_than_dynamo_will_compile_for(device):
    with torch._dynamo.config.patch(recompile_limit=2):
        assert_like_eager(update, torch.compile(update, backend="aot_eager"), map(column, range(4)), device)


def test_inputs_that_do_not_overlap_need_one_graph(device):
    """Nor does it matter how inputs overlap that are only read."""
    compiler = CompileCounterWithBackend("aot_eager")
    calls = [lambda P, Q, k=k: (P[k], P[k - 1, k], P[k - 2, 0]) for k in range(3)]
    reading = [lambda P, Q, k=k: (P[0], Q.neg_()[0, 0], Q[0].flatten()[k : k + 4]) for k in (1, 2)]
    assert_like_eager(update, torch.compile(update, fullgraph=True, backend=compiler), reading + calls, device)
    assert compiler.frame_count == 1


@needs_a_gpu
@pytest.mark.parametrize("is_static", [False, True])
def test_cuda_graphs_write_an_input_whose_alignment_changes(backend, is_static):
    def at(start):
        def arguments_in(P, Q):
            A = P.flatten()[start : start + 16].view(4, 4)
            if is_static:
                torch._dynamo.mark_static_address(A, guard=False)
            return A, Q[0, 0], Q[0, 1]

        return arguments_in

    compiled = torch.compile(update, fullgraph=True, mode="reduce-overhead")
    assert_like_eager(update, compiled, map(at, (0, 0, 0, 1, 1, 1, 4, 2)), "cuda")


@needs_a_gpu
def test_cuda_graphs_refuse_a_misaligned_storage(backend):
    def arguments_in(P, Q):
        return torch.from_dlpack(P.flatten()[1:17].view(4, 4)), Q[0, 0], Q[0, 1]

    assert_like_eager(update, torch.compile(update, fullgraph=True), [arguments_in], "cuda")
    with pytest.raises(Exception, match="does not start on a 16-byte boundary"):
        assert_like_eager(update, torch.compile(update, mode="reduce-overhead"), [arguments_in], "cuda")
