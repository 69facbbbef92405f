"""`geru_torch.decode`, against the formulas of fla and mamba_ssm in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from geru_torch.decode import gated_delta_rule_, kda_, selective_state_update_

B, H, HV, K, V = 3, 2, 4, 16, 24
RAW = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


def slices(device, dtype, **shapes):
    """Each is `(B, 1, ...)`, and all are cut from one packed projection."""
    sizes = [torch.Size(shape).numel() for shape in shapes.values()]
    parts = torch.randn(B, 1, sum(sizes), device=device, dtype=dtype).split(sizes, -1)
    return {name: part.unflatten(-1, shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def layer(device, function, dtype=torch.float32):
    gate = (HV, K) if function is kda_ else (HV,)
    arguments = slices(device, dtype, q=(H, K), k=(H, K), v=(HV, V), g=gate, beta=(HV,))
    weights = {"A_log": torch.randn(HV, device=device), "dt_bias": torch.randn(gate, device=device).flatten()}
    return arguments | weights | {"initial_state": torch.randn(B, HV, K, V, device=device), "output_final_state": True}


def delta_rule(given):
    """The output, and the new state as `[K, V]`."""
    option = given.get
    t = {name: value.double() for name, value in given.items() if isinstance(value, torch.Tensor)}
    q, k = (t[name][:, 0].repeat_interleave(HV // H, 1) for name in "qk")
    if option("use_qk_l2norm_in_kernel"):
        q, k = (v / (v.square().sum(-1, keepdim=True) + 1e-6).sqrt() for v in (q, k))
    g = t["g"].reshape(B, HV, -1) if "g" in t else q.new_zeros(B, HV, 1)
    if option("use_gate_in_kernel"):
        g = g + t["dt_bias"].reshape(HV, -1) if "dt_bias" in t else g
        rate = t["A_log"].exp()[:, None] if "A_log" in t else 1 if option("lower_bound") else torch.e
        g = option("lower_bound") * (rate * g).sigmoid() if option("lower_bound") else -rate * F.softplus(g)
    beta = t["beta"].reshape(B, HV, -1) if "beta" in t else q.new_ones(B, HV, 1)
    if option("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if option("allow_neg_eigval") else 1)
    S = t.get("initial_state", q.new_zeros(B, HV, K, V))
    S = (S.mT if option("state_v_first") and "initial_state" in t else S) * g.exp()[..., None]
    S = S * t["gk"][:, 0, :, :, None].exp() if "gk" in t else S
    S = S * t["gv"][:, 0, :, None, :].exp() if "gv" in t else S
    error = t["v"][:, 0] - torch.einsum("bhkv,bhk->bhv", S, k)
    S = S + torch.einsum("bhk,bhv->bhkv", k, beta * error)
    return torch.einsum("bhkv,bhk->bhv", S, q * (option("scale") or K**-0.5))[:, None], S


def assert_close(got, expected):
    tolerance = 1e-2 if got.element_size() == 2 else 1e-4
    torch.testing.assert_close(got.double(), expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())


DELTA_RULE_OPTIONS = {
    "no options": {},
    "raw": RAW,
    "raw, no bias": RAW | {"dt_bias": None, "allow_neg_eigval": True, "scale": 0.5},
    "state [V, K]": RAW | {"state_v_first": True},
    "a new state": {"initial_state": None, "state_v_first": True},
}
CASES = [
    (function, name, options) for function in (gated_delta_rule_, kda_) for name, options in DELTA_RULE_OPTIONS.items()
]
CASES += [
    (gated_delta_rule_, "no decay and no beta", {"g": None, "beta": None}),
    (gated_delta_rule_, "every decay", {"gk": (B, 1, HV, K), "gv": (B, 1, HV, V)}),
    (gated_delta_rule_, "the sigmoid of no beta", RAW | {"beta": None, "allow_neg_eigval": True}),
    (gated_delta_rule_, "a beta for each row", {"beta": (B, 1, HV, V), "gk": (B, 1, HV, K), "gv": (B, 1, HV, V)}),
    (kda_, "a beta for each row", RAW | {"beta": (B, 1, HV, V), "state_v_first": True, "allow_neg_eigval": True}),
    (kda_, "a gate with no A_log", RAW | {"A_log": None}),
    (kda_, "a lower bound", RAW | {"lower_bound": -5.0}),
    (kda_, "a lower bound alone", RAW | {"lower_bound": -5.0, "A_log": None, "dt_bias": (HV,)}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("function", "name", "options"), CASES, ids=[f"{f.__name__}: {name}" for f, name, _ in CASES])
def test_delta_rules(device, function, name, options, dtype):
    for _ in range(3):  # a repeat takes another way, on new arrays
        given = layer(device, function, dtype)
        given |= {k: torch.randn(v, device=device) if isinstance(v, tuple) else v for k, v in options.items()}
        if options.get("state_v_first") and given["initial_state"] is not None:
            given["initial_state"] = given["initial_state"].mT.contiguous()
        expected = delta_rule(given)
        o, state = function(**given)
        assert given["initial_state"] is None or state is given["initial_state"]
        assert (o.dtype, state.dtype) == (dtype, torch.float32)
        assert_close(o, expected[0])
        assert_close(state.mT if options.get("state_v_first") else state, expected[1])


PER_TOKEN = ("q", "k", "v", "g", "beta")


@pytest.mark.parametrize("lengths", [None, [3, 0, 2]], ids=["side by side", "packed"])
@pytest.mark.parametrize(("function", "rows"), [(gated_delta_rule_, ()), (kda_, ()), (gated_delta_rule_, (V,))])
def test_several_tokens(device, function, rows, lengths):
    for _ in range(3):
        first, counts = layer(device, function) | RAW, torch.tensor(lengths or [3] * B, device=device)
        tokens = {name: torch.cat([layer(device, function)[name] for _ in range(3)], 1) for name in PER_TOKEN}
        if rows:
            tokens["beta"] = torch.randn(B, 3, HV, *rows, device=device)
        state, outputs = first["initial_state"].double(), []
        for t in range(3):
            o, new = delta_rule(
                first | {name: v[:, t : t + 1] for name, v in tokens.items()} | {"initial_state": state}
            )
            state, outputs = torch.where(counts[:, None, None, None] > t, new, state), [*outputs, o]
        expected = torch.cat(outputs, 1)
        if lengths:
            is_kept = torch.arange(3, device=device) < counts[:, None]
            tokens, expected = {name: v[is_kept][None] for name, v in tokens.items()}, expected[is_kept][None]
            tokens["cu_seqlens"] = F.pad(counts.cumsum(0), (1, 0))
        o, _ = function(**first | tokens)
        assert_close(o, expected)
        assert_close(first["initial_state"], state)


def test_the_state_is_updated_even_if_it_is_not_returned(device):
    given = layer(device, kda_) | {"output_final_state": False}
    _, expected = delta_rule(given)
    assert kda_(**given)[1] is None
    assert_close(given["initial_state"], expected)


def test_tracing_with_symbolic_sizes():
    given = mamba("cpu", ())
    expected, tensors = (
        selective_update(given),
        [given[name] for name in ("state", "x", "dt", "A", "B", "C", "D", "z", "dt_bias")],
    )
    graph = make_fx(lambda *tensors: selective_state_update_(*tensors, True), tracing_mode="symbolic")(*tensors)
    assert_close(graph(*tensors), expected[0])
    assert_close(given["state"], expected[1])


@pytest.mark.parametrize("form", ["usual", "a beta for each row", "a missing weight"])
@pytest.mark.parametrize("function", [gated_delta_rule_, kda_])
def test_they_agree_with_fla(kernel_backend, function, form, monkeypatch):
    ops = pytest.importorskip("fla.ops")
    monkeypatch.setenv("GERU_BACKEND", kernel_backend)
    given = layer("cuda", function, torch.bfloat16) | RAW
    if form == "a beta for each row":
        given["beta"] = torch.randn_like(given["v"])
    elif form == "a missing weight":
        given["A_log" if function is kda_ else "dt_bias"] = None
    theirs = (ops.fused_recurrent_kda if function is kda_ else ops.fused_recurrent_gated_delta_rule)(**given)
    for ours, expected in zip(function(**given), theirs, strict=True):
        assert_close(ours, expected.double())


def mamba(device, heads, dtype=torch.float32):
    """With heads it is Mamba-2, whose values for each head are expanded."""
    own, groups = ((*heads, V), (2, K)) if heads else ((V,), (K,))
    packed = slices(device, dtype, x=own, z=own, B=groups, C=groups, dt=(*heads, 1) if heads else own)
    given = {name: value[:, 0] for name, value in packed.items()}
    weights = {"A": (*own, K), "D": own, "dt_bias": own}
    for name, shape in weights.items():
        stored = (*heads, *[1] * (len(shape) - 1)) if heads else shape
        given[name] = (-torch.rand(stored, device=device)).expand(shape)
    return given | {
        "dt": given["dt"].expand(B, *own),
        "state": torch.randn(B, *own, K, device=device),
        "dt_softplus": True,
    }


def selective_update(given):
    t = {name: value.double() for name, value in given.items() if isinstance(value, torch.Tensor)}
    dt = t["dt"] + t.get("dt_bias", 0)
    dt = F.softplus(dt) if given["dt_softplus"] else dt
    b, c = (t[name].repeat_interleave(HV // 2, 1) if t["x"].ndim == 3 else t[name] for name in "BC")
    S = t["state"] * (dt[..., None] * t["A"]).exp() + (dt * t["x"])[..., None] * b[..., None, :]
    o = (S * c[..., None, :]).sum(-1) + t["x"] * t.get("D", 0)
    return o * F.silu(t["z"]) if "z" in t else o, S


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"D": None, "z": None, "dt_bias": None, "dt_softplus": False}], ids=["all", "few"]
)
@pytest.mark.parametrize("heads", [(), (HV,)], ids=["Mamba-1", "Mamba-2"])
def test_mamba(device, heads, options, dtype):
    for _ in range(3):
        given = mamba(device, heads, dtype) | options
        expected = selective_update(given)
        o = selective_state_update_(**given)
        assert o.dtype == dtype
        assert_close(o, expected[0])
        assert_close(given["state"], expected[1])


HEAD_AXES = {"state": 1, "x": 1, "dt": 1, "A": 0, "B": 1, "C": 1, "D": 0, "z": 1, "dt_bias": 0}


@pytest.mark.parametrize("names", [*HEAD_AXES, "B C", "state x dt A D z dt_bias"])
def test_each_argument_of_mamba_may_have_one_head_or_none(device, names):
    given = mamba(device, ())
    o, state = selective_update(given)
    with_heads = {name: given[name].unsqueeze(HEAD_AXES[name]) for name in names.split()}
    assert_close(selective_state_update_(**given | with_heads), o[:, None] if "state" in with_heads else o)
    assert_close(given["state"], state)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tokens", [1, 2])
def test_equal_sizes_do_not_make_a_decay_ambiguous(tokens):
    """The batch axes are (2, 2, 2), and so would fit the matrix too."""
    for beta in torch.ones(2, tokens, 4), torch.ones(2, tokens, 4, 2):
        k, v, state = torch.zeros(2, tokens, 2, 2), torch.ones(2, tokens, 4, 2), torch.ones(2, 4, 2, 2)
        g = torch.randn(2, tokens, 4)
        gated_delta_rule_(k, k, v, g, beta=beta, initial_state=state)
        assert_close(state, g.double().sum(1).exp()[..., None, None].expand_as(state))
    state, x, A, b = torch.ones(2, 4, 2, 2), torch.ones(2, 4, 2), torch.randn(4, 2, 2), torch.zeros(2, 2, 2)
    selective_state_update_(state, x, x, A, b, b, cu_seqlens=None if tokens == 1 else torch.arange(3))
    assert_close(state, A.double().exp().expand_as(state))


def test_mamba_on_a_pool(device):
    given, pool = mamba(device, (HV,)), torch.randn(5, HV, V, K, device=device)
    expected, slots = pool.double(), torch.tensor([4, -1, 1], device=device, dtype=torch.int32)
    o, new = selective_update(given | {"state": pool[slots]})
    o[1], expected[[4, 1]] = 0, new[[0, 2]]
    assert_close(selective_state_update_(**given | {"state": pool}, state_batch_indices=slots), o)
    assert_close(pool, expected)


@pytest.mark.parametrize("heads", [(), (HV,)], ids=["Mamba-1", "Mamba-2"])
def test_mamba_on_packed_sequences(device, heads):
    given = mamba(device, heads)
    states, outputs = given["state"][:2].double(), []
    for t, owner in enumerate([0, 0, 1]):
        o, new = selective_update(given | {"state": states[owner]})
        states[owner], outputs = new[t], [*outputs, o[t]]
    bounds = torch.tensor([0, 2, 3], device=device)
    assert_close(
        selective_state_update_(**given | {"state": given["state"][:2]}, cu_seqlens=bounds), torch.stack(outputs)
    )
    assert_close(given["state"][:2], states)


def test_gradients_reach_each_element_of_an_expanded_input(device):
    given = mamba(device, (HV,))
    A = given["A"].requires_grad_()
    (expected,) = torch.autograd.grad(selective_update(given)[0].sum(), A)
    assert_close(torch.autograd.grad(selective_state_update_(**given).sum(), A)[0], expected.double())


@pytest.mark.parametrize(
    ("function", "changes", "error", "words"),
    [
        (gated_delta_rule_, {"cu_seqlens": torch.tensor([0, 1])}, ValueError, "the tokens are packed"),
        (gated_delta_rule_, {"k": torch.ones(B, 2, H, K)}, ValueError, "q has shape"),
        (selective_state_update_, {"cu_seqlens": torch.tensor([0, B])}, ValueError, "state has shape"),
        (selective_state_update_, {"cu_seqlens": torch.ones(0)}, ValueError, "cu_seqlens is empty"),
        (gated_delta_rule_, {"head_first": True}, TypeError, "head_first"),
        (gated_delta_rule_, {"q": None}, TypeError, "q must be a torch tensor"),
        (gated_delta_rule_, {"v": [1.0]}, TypeError, "v must be a torch tensor"),
        (gated_delta_rule_, {"v": torch.ones(B, 1, 3, V)}, ValueError, "multiple"),
        (gated_delta_rule_, {"beta": torch.ones(B, 1, HV, K)}, ValueError, "beta has shape"),
        (gated_delta_rule_, {"state_v_first": True}, ValueError, r"initial_state has shape .*\(B, HV, V, K\)"),
        (gated_delta_rule_, {"use_gate_in_kernel": True, "A_log": None}, ValueError, "needs g and A_log"),
        (gated_delta_rule_, {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid"),
        (gated_delta_rule_, {"g": torch.ones(B, 1, HV, dtype=torch.int32)}, TypeError, "int32"),
        (kda_, {"g": torch.ones(B, 1, HV)}, ValueError, "g has shape"),
        (kda_, RAW | {"A_log": torch.ones(HV, device="meta")}, ValueError, "on meta"),
        (selective_state_update_, {"A": torch.ones(HV)}, ValueError, "A has shape"),
        (selective_state_update_, {"B": torch.ones(B, 3, K), "C": torch.ones(B, 3, K)}, ValueError, "3 groups"),
        (selective_state_update_, {"C": torch.ones(B, K)}, ValueError, "C has shape"),
        (selective_state_update_, {"D": torch.ones(V)}, ValueError, "D has shape"),
        (selective_state_update_, {"x": torch.ones(B, V)}, ValueError, "state has shape"),
        (selective_state_update_, {"state_batch_indices": torch.ones(B)}, TypeError, "indices has type torch.float32"),
    ],
)
def test_bad_arguments_leave_the_state_alone(function, changes, error, words):
    given = mamba("cpu", (HV,)) if function is selective_state_update_ else layer("cpu", function)
    state = given.get("state", given.get("initial_state"))
    before = state.clone()
    with pytest.raises(error, match=words):
        function(**given | changes)
    assert torch.equal(state, before)
