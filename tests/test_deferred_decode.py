"""`geru_torch.decode` on a `geru.Deferred`, against the same calls on a plain state."""

import pytest
import torch
from pytest import mark

import geru
from geru_torch.decode import gated_delta_rule_, kda_, selective_state_update_

B, H, HV, K, V, CAPACITY = 3, 2, 4, 32, 24, 4
RAW = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


@pytest.fixture(params=["torch", "cute", "triton", "cupy"], autouse=True)
def on_each_backend(request, own_caches, shared_kernels, monkeypatch):
    """`torch` runs on the CPU. The backend is named in the environment, which a compiled graph reads when it runs."""
    info = geru.backends()[request.param]
    if not info.available:
        pytest.skip(info.reason)
    monkeypatch.setenv("GERU_BACKEND", request.param)
    torch.manual_seed(0)
    with torch.device("cpu" if request.param == "torch" else "cuda"):
        yield


def tokens(function, count=1, batch=B):
    """The arguments that a layer has for each token. Its keys and queries are bfloat16, and its outputs float32."""
    gate = (HV, K) if function is kda_ else (HV,)
    narrow = {name: torch.randn(batch, count, H, K).bfloat16() for name in "qk"}
    shapes = {"v": (HV, V), "g": gate, "beta": (HV,)}
    return narrow | {name: torch.randn(batch, count, *shape) for name, shape in shapes.items()}


def decode(function, state, given, **options):
    o, returned = function(
        **given, **RAW, **options, A_log=-torch.ones(HV), initial_state=state, output_final_state=True
    )
    assert returned is state
    return o


def states(*shape):
    """A state, a `Deferred` of it, and a plain copy."""
    S = torch.randn(shape)
    return S, geru.Deferred(S, CAPACITY), S.clone()


def assert_close(got, expected):
    """Tensor cores keep about 15 bits."""
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-4 * expected.abs().max().item())


@mark.parametrize("state_v_first", [False, True])
@mark.parametrize("function", [gated_delta_rule_, kda_])
def test_a_delta_rule_writes_its_state_once_for_many_tokens(function, state_v_first):
    S, D, plain = states(B, HV, *((V, K) if state_v_first else (K, V)))
    for count in range(1, 2 * CAPACITY + 2):
        given, before = tokens(function), S.clone()
        assert_close(*(decode(function, state, given, state_v_first=state_v_first) for state in (D, plain)))
        assert torch.equal(S, before) == bool(count % CAPACITY)
        assert_close(D[..., 1], plain[..., 1])
    assert_close(D.flush(), plain)


def test_packed_sequences_fold_by_their_own_counts():
    (S, D, plain), cu_seqlens = states(B, HV, K, V), torch.tensor([0, 3, 3, 3 + CAPACITY])
    given, before = tokens(gated_delta_rule_, 3 + CAPACITY, batch=1), S.clone()
    assert_close(*(decode(gated_delta_rule_, state, given, cu_seqlens=cu_seqlens) for state in (D, plain)))
    assert S.eq(before).flatten(1).all(1).tolist() == [True, True, False]
    assert_close(D.flush(), plain)


def test_a_beta_for_each_row_flushes():
    S, D, plain = states(B, HV, K, V)
    for beta in ({}, {"beta": torch.randn(B, 1, HV, V)}):
        given = tokens(gated_delta_rule_) | beta
        assert_close(*(decode(gated_delta_rule_, state, given) for state in (D, plain)))
    assert_close(S, plain)


def test_mamba_2_on_a_pool():
    """Its values for each head are expanded, and are still one decay for each matrix."""
    (S, D, plain), index = states(B + 1, HV, V, K), torch.tensor([3, -1, 0])
    A, skip = (-torch.rand(HV, 1, 1)).expand(HV, V, K), torch.randn(HV, 1).expand(HV, V)
    for count in range(1, CAPACITY + 2):
        x, z, dt = torch.randn(B, HV, V), torch.randn(B, HV, V), torch.randn(B, HV, 1).expand(B, HV, V)
        given, before = (x, dt, A, *torch.randn(2, B, H, K).bfloat16(), skip, z), S.clone()
        options = {"dt_softplus": True, "state_batch_indices": index}
        assert_close(*(selective_state_update_(state, *given, **options) for state in (D, plain)))
        assert torch.equal(S, before) == bool(count % CAPACITY)
    assert_close(D.flush(), plain)


def test_mamba_1_has_a_decay_for_each_element_and_is_right():
    _, D, plain = states(B, V, K)
    given = torch.randn(B, V), torch.rand(B, V), -torch.rand(V, K), *torch.randn(2, B, K)
    assert_close(*(selective_state_update_(state, *given) for state in (D, plain)))
    assert_close(D.flush(), plain)


def test_a_bad_argument_leaves_the_tokens_pending():
    (S, D, plain), given = states(B, HV, K, V), tokens(gated_delta_rule_)
    before = S.clone()
    for state in (D, plain):
        decode(gated_delta_rule_, state, given)
    with pytest.raises(ValueError, match=r"^initial_state has shape"):
        decode(gated_delta_rule_, D, given, state_v_first=True)
    assert torch.equal(S, before)
    assert_close(D.flush(), plain)


def speculate(D, given, x, y, counts):
    """One token through a layer, and then three drafts."""
    o = decode(gated_delta_rule_, D, given, state_v_first=True)
    of_drafts = geru.scan(D, 2 * x, y, decay=0.5, query=y, store=False)
    D.accept(counts - 1)
    return o[:, 0] + of_drafts


@mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_layer_between_drafts(is_compiled):
    torch.compiler.reset()
    (_, D, plain), run = (
        states(B, HV, V, K),
        torch.compile(speculate, backend="aot_eager") if is_compiled else speculate,
    )
    for counts in [[1, 0, 3], [3, 2, 0], [2, 2, 2]]:
        given, x, y = tokens(gated_delta_rule_), torch.randn(3, B, HV, V), torch.randn(3, B, HV, K)
        o = decode(gated_delta_rule_, plain, given, state_v_first=True)
        expected = o[:, 0] + geru.scan(plain, 2 * x, y, decay=0.5, query=y, store=False)
        for b, count in enumerate(counts):
            geru.scan(plain[b], 2 * x[:count, b], y[:count, b], decay=0.5)
        assert_close(run(D, given, x, y, torch.tensor(counts) + 1), expected)
    assert_close(D.flush(), plain)
