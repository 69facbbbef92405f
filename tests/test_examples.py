from contextlib import nullcontext
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
import torch
from blocked_lu import blocked_lu
from continuous_batching import by_plain_steps, random_request, serve
from decode import PADDING, decode, requests
from gptq import BITS, MODEL, gptq, output_error, real_layer, round_to_nearest
from least_squares import fit, solve
from lora import merge_, merged_in_float8
from lu import lu
from monte_carlo import greens_function, hopping_on_a_torus, sweep
from sherman_morrison import replace_row

from geru._runtime.registry import adapter_named
from tests.plugins import output_of


@pytest.mark.parametrize(
    ("name", "bound"),
    [("lu", 1e-11), ("blocked_lu", 1e-11), ("least_squares", 1e-3), ("sherman_morrison", 1e-7), ("monte_carlo", 1e-9)],
)
def test_those_that_need_no_gpu_run_without_torch(shared_kernels, name, bound):
    script = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_module({name!r}, run_name='__main__')"
    printed = output_of(Path("examples").resolve(), "-B", "-c", script)
    assert max(float(line.split()[-1]) for line in printed.splitlines()) < bound


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("lu", [lu, lambda A: blocked_lu(A, 10)], ids=["unblocked", "blocked"])
def test_lu_agrees_with_scipy_and_copies_nothing(device, lu, dtype, monkeypatch):
    monkeypatch.setattr(adapter_named("torch"), "copy", lambda array: pytest.fail("a view was copied"))
    A = torch.randn(24, 24, dtype=dtype, device=device)
    P, L, U = scipy.linalg.lu(A.cpu().numpy())
    order = lu(A)
    assert order.tolist() == P.argmax(0).tolist()
    np.testing.assert_allclose(A.cpu(), L - np.eye(24) + U, atol=1e-11)


def test_a_merged_lora_is_the_exact_sum_rounded_once(device):
    """Small whole numbers make every sum exact, so each result has one right value."""
    weights, up, down = (torch.randint(-9, 10, shape).bfloat16() for shape in [(48, 80), (48, 16), (16, 80)])
    scales = 2.0 ** torch.randint(-2, 3, (48, 1))
    exact = weights.double().numpy() + 0.5 * up.double().numpy() @ down.double().numpy()
    weights, up, down = (tensor.to(device) for tensor in (weights, up, down))
    copy = merged_in_float8(weights, up, down, 0.5, scales.to(device))
    expected = (exact / scales.numpy()).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(copy.float().cpu(), expected.astype("float32"))
    merge_(weights, up, down, 0.5)
    np.testing.assert_array_equal(weights.float().cpu(), exact.astype(ml_dtypes.bfloat16).astype("float32"))


@pytest.mark.parametrize(("samples", "forgetting"), [(30, 1.0), (30, 0.9), (1000, 0.95)])
def test_least_squares_agrees_with_the_normal_equations(device, samples, forgetting):
    inputs, targets = torch.randn(samples, 5, 6).double(), torch.randn(samples, 5).double()
    expected = solve(inputs.numpy(), targets.numpy(), 0.1, forgetting)
    got = fit(inputs.to(device), targets.to(device), 0.1, forgetting)
    np.testing.assert_allclose(got.cpu(), expected, atol=1e-7)


def test_decode_agrees_with_a_plain_loop(device):
    pool, *arguments = requests(9, 2, 16, device)
    outputs = decode(pool, *arguments)
    slots, q, k, v, g, beta = (tensor.cpu().numpy() for tensor in arguments)
    states, expected = np.zeros(pool.shape), np.zeros(v.shape)
    for at in np.ndindex(g.shape):
        if (slot := slots[at[:2]]) != PADDING:
            S = states[slot, at[2]]
            S *= np.exp(g[at])
            S += beta[at] * np.outer(v[at] - S @ k[at], k[at])
            expected[at] = S @ q[at]
    np.testing.assert_allclose(outputs.cpu(), expected, atol=1e-6)
    np.testing.assert_allclose(pool.cpu(), states, atol=1e-6)


def test_continuous_batching_agrees_with_plain_steps(device):
    """Requests wait for a place, reuse slots, and are long enough for their buffers to be folded."""
    prompts_and_answers = [(5, 20), (3, 1), (9, 7), (2, 11), (4, 3)]
    batch = [random_request(*lengths, 2, 32, device) for lengths in prompts_and_answers]
    for request, served in zip(batch, serve(batch, places=3), strict=True):
        torch.testing.assert_close(served, by_plain_steps(request), rtol=0, atol=1e-6)


def test_sherman_morrison_agrees_with_a_fresh_inverse(device):
    old = torch.randn(20, 20, dtype=torch.complex128)
    new, inverse = old.clone(), old.inverse().to(device)
    new[7] = torch.randn_like(new[7])
    ratio = replace_row(inverse, 7, new[7].to(device))
    np.testing.assert_allclose(inverse.cpu(), new.inverse(), atol=1e-10)
    np.testing.assert_allclose(ratio.cpu(), new.det() / old.det())


def test_monte_carlo_agrees_with_fresh_determinants_and_a_fresh_inverse(device):
    hopping = torch.from_numpy(hopping_on_a_torus(5))
    start, uniforms = torch.randn(4, 25).sign().double(), torch.rand(4, 25).double()
    expected = start.clone()
    for at in np.ndindex(start.shape):
        proposal = expected.clone()
        proposal[at] *= -1
        old, new = (1 / greens_function(hopping, own).det().prod() for own in (expected, proposal))
        expected = proposal if uniforms[at] < new / old else expected
    assert 0.2 < (expected != start).double().mean() < 0.9

    hopping, field = hopping.to(device), start.to(device, copy=True)
    G = greens_function(hopping, field)
    sweep(G, hopping, field, uniforms.to(device))
    assert field.tolist() == expected.tolist()
    np.testing.assert_allclose(G.cpu(), greens_function(hopping.cpu(), expected), atol=1e-11)


def check_gptq(weights, calibration, held_out):
    rounded, nearest = gptq(weights, calibration), round_to_nearest(weights)
    assert torch.equal(rounded, gptq(weights, calibration, nullcontext))
    assert max(len(row.unique()) for row in rounded.cpu()) <= 2**BITS
    for inputs in (calibration, held_out):
        assert output_error(rounded, weights, inputs) < output_error(nearest, weights, inputs)


def test_gptq_agrees_with_immediate_updates_and_beats_rounding_to_nearest(device):
    weights, mixing, inputs = (torch.randn(rows, 70, device=device).double() for rows in (48, 70, 600))
    check_gptq(weights, *(inputs @ mixing).chunk(2))


def test_gptq_on_a_real_layer(device):
    hub = pytest.importorskip("huggingface_hub")
    try:  # once, where a download would try again and again
        hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, "config.json"), timeout=5)
    except Exception as error:
        pytest.skip(f"needs {MODEL}, and the Hugging Face Hub is out of reach: {error!r}")
    check_gptq(*real_layer(device))
