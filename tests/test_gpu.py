"""What only a card can show, beyond conformance: `nox -s gpu-tests`."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

import geru
from geru._runtime.registry import adapter_named


def random(*shape):
    return torch.randn(shape, device="cuda")


@pytest.mark.parametrize("model", ["gated delta rule", "KDA", "GLA"])
def test_step_agrees_with_fla(kernel_backend, model):
    ops = pytest.importorskip("fla.ops")
    q, k, v = torch.nn.functional.normalize(random(3, 2, 6, 4, 64), dim=-1)  # (batch, tokens, heads, size)
    beta, g = (random(2, 6, 4).sigmoid(), random(2, 6, 4, 1 if model == "gated delta rule" else 64).sigmoid().log())
    state = random(2, 4, 64, 64)  # [K, V]
    common = {"scale": 1.0, "initial_state": state.clone(), "output_final_state": True}
    if model == "GLA":
        expected, final = ops.fused_recurrent_gla(q, k, v, gk=g, **common)
    elif model == "KDA":
        expected, final = ops.fused_recurrent_kda(q, k, v, g=g, beta=beta, **common)
    else:
        expected, final = ops.fused_recurrent_gated_delta_rule(q, k, v, g=g[..., 0], beta=beta, **common)
    for t in range(6):
        delta = {} if model == "GLA" else {"alpha": beta[:, t], "probe": k[:, t]}
        decay = g[:, t, :, None].exp()
        o = geru.step(state.mT, v[:, t], k[:, t], decay=decay, query=q[:, t], **delta, backend=kernel_backend)
        torch.testing.assert_close(o, expected[:, t], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(state, final, atol=1e-5, rtol=1e-4)


def test_nothing_of_the_size_of_a_is_allocated(kernel_backend):
    A, x, totals = random(4096, 4096), random(4096), random(4096)
    function = torch.compile(lambda A: geru.geru(A, x, x, backend=kernel_backend), fullgraph=True, backend="inductor")
    function(A)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(A)
    for matrix in (A, A.T):
        geru.geru(matrix, A[0], x, beta=0.5, backend=kernel_backend)
        geru.geru(matrix, x, x, epilogue=geru.Epilogue().gelu().reduce("max", totals), backend=kernel_backend)
        geru.step(matrix, x, x, probe=x, query=x, backend=kernel_backend)
    assert torch.cuda.max_memory_allocated() - before < A.nbytes / 32


def test_a_second_process_compiles_nothing(kernel_backend, tmp_path):
    script = (
        f"import torch, geru; A = torch.ones(8, 8).cuda(); geru.geru(A, A[0] + 1, A[0] + 2, backend={kernel_backend!r})"
    )
    env = os.environ | {"GERU_CACHE_DIR": str(tmp_path)}

    def files_after_a_run():
        subprocess.run([sys.executable, "-c", f"{script}; assert A.sum() == 64 * 7"], env=env, check=True)
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    first = files_after_a_run()
    assert first
    assert files_after_a_run() == first


def test_another_current_device_takes_the_way_that_switches(kernel_backend, monkeypatch):
    """With one card, all that can be shown is that the switch is asked for, and to the arrays' device."""
    adapter, asked = adapter_named("torch"), []
    on_device = adapter.on_device
    adapter.describe(torch.zeros(1, device="cuda"))  # the first such tensor sets `current_device`
    monkeypatch.setattr(adapter, "device_count", lambda: 2)
    monkeypatch.setattr(adapter, "current_device", lambda: 1)
    A, x = torch.zeros(3, 3, device="cuda"), torch.ones(3, device="cuda")
    plan = geru.plan(A, x, x, backend=kernel_backend)
    monkeypatch.setattr(adapter, "on_device", lambda device: asked.append(device) or on_device(device))
    for _ in range(3):
        plan(A, x, x)
    assert asked == [("cuda", 0)] * 3
    assert (A == 3).all()


def test_automatic_choice(kernel_backend):
    weight, x = torch.nn.Parameter(random(4, 4)), random(4)
    assert geru.plan(weight.clone(), x, x).backend == "cute"
    assert geru.plan(weight.clone(), x, x, op=geru.step).backend == "torch"
    with pytest.raises(geru.Unsupported, match="autograd"):
        geru.step(weight.clone(), x, x, backend=kernel_backend)
    with torch.no_grad():
        assert geru.plan(weight, x, x).backend == "cute"
    with torch.inference_mode():
        assert geru.plan(random(4, 4), x, x).backend == "cute"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (1, 300), (300, 1), (1, 1)], ids=str)
def test_the_torch_backend_adds_a_product_to_a_single_row_or_column(shape):
    """Such a matrix is both row-major and column-major, whatever its strides say."""
    m, n = shape
    for k, beta, dtype in itertools.product([2, 300], [1.0, 0.0, 0.5], [torch.float32, torch.float64]):
        X, Y, old = (torch.randint(-3, 4, size, dtype=dtype, device="cuda") for size in [(m, k), (n, k), (m, n)])
        for A in (old.new_empty(m, n), old.new_empty(n, m).T):
            geru.rank_k(A.copy_(old), X, Y, 2.0, beta=beta, backend="torch")
            assert A.equal(beta * old + 2 * (X[:, None] * Y).sum(-1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("op", ["geru", "step", "indexed step", "scan"])
def test_the_torch_backend_does_all_or_nothing_when_the_card_is_full(op):
    """Each call takes every element from 0 to 1. It is allowed a little more memory each time."""
    S, v = torch.zeros(24, 2048, 2048, device="cuda"), torch.ones(2048, device="cuda")
    index = torch.arange(24, device="cuda")
    call = {
        "geru": lambda: geru.geru(S, v, v, beta=-1.0),
        "step": lambda: geru.step(S, v, v, decay=-1.0, query=v),
        "indexed step": lambda: geru.step(S, v, v, decay=-1.0, query=v, index=index),
        "scan": lambda: geru.scan(S, v.expand(3, 24, -1), v, decay=-1.0, query=v, index=index),
    }[op]
    total, outcomes = torch.cuda.mem_get_info()[1], set()
    for spare in range(0, 1600 << 20, 8 << 20):
        S.zero_()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
        try:
            with geru.use("torch"):
                call()
            expected = 1
        except torch.OutOfMemoryError:
            expected = 0
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert expected == S.min() == S.max(), f"it was half done with {spare >> 20} MiB to spare"
        outcomes.add(expected)
    assert outcomes == {0, 1}
