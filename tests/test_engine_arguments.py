"""The serving engines' keywords in `geru_torch.decode`, against a plain loop and against vLLM's kernels."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import geru
from geru._api.views import CALLS_BEFORE_AN_ENTRY
from geru._kernels.families import Schedule
from geru._runtime.dispatch import forget_calls
from geru.plugin import EngineSlots
from geru_torch.decode import gated_delta_rule_, kda_, selective_state_update_
from tests.test_decode import assert_close

N, H, V, POOL = 6, 2, 24, 65
#: Each function, with the axes of heads that its state has.
MODELS = {
    "gated": (gated_delta_rule_, (H,)),
    "kda": (kda_, (H,)),
    "mamba-2": (selective_state_update_, (H,)),
    "mamba-1": (selective_state_update_, ()),
}
#: The first token and the last belong to no sequence. One sequence is empty.
BOUNDS = [1, 4, 4, 5, 7, 10, 12]
#: The count of tokens for each sequence or the bounds, the table's width or None for a vector, and the other keywords.
OF_DELTA_RULES = {
    "one token": (1, None, ""),
    "one token and a table": (1, 4, ""),
    "one token after drafts": (1, 4, "accepted"),
    "several tokens": (3, None, ""),
    "every state": (3, 4, ""),
    "drafts": (3, 4, "accepted"),
    "packed": (BOUNDS, None, ""),
    "packed drafts": (BOUNDS, 4, "accepted"),
}
OF_MAMBA = {
    "one token": (1, None, ""),
    "one token, elsewhere": (1, 4, "dst"),
    "one token after drafts": (1, 4, "accepted"),
    "packed": (BOUNDS, 4, ""),
    "packed, elsewhere": (BOUNDS, None, "dst"),
    "packed drafts": (BOUNDS, 4, "accepted"),
    "packed drafts, elsewhere": (BOUNDS, 4, "accepted dst"),
}
CASES = [("gated", form) for form in OF_DELTA_RULES] + [("mamba-2", form) for form in OF_MAMBA]
CASES += [(model, form) for model in ("kda", "mamba-1") for form in ("one token after drafts", "packed drafts")]


@pytest.fixture
def card(kernel_backend, monkeypatch):
    """The device, with calls going to each kernel backend in turn."""
    monkeypatch.setenv("GERU_BACKEND", kernel_backend)
    return "cuda"


class Case:
    """One call. Its tables have two rows too many, and a null slot both to start from and to store to."""

    def __init__(self, model, form, device, dtype=torch.float32, K=32):
        self.function, heads = MODELS[model]
        self.is_mamba = self.function is selective_state_update_
        tokens, width, others = (OF_MAMBA if self.is_mamba else OF_DELTA_RULES)[form]
        self.bounds = tokens if tokens is BOUNDS else list(range(0, N * tokens + 1, tokens))
        count = BOUNDS[-1] + 1 if tokens is BOUNDS else N * tokens
        self.lead = (count,) if self.is_mamba else (1, count) if tokens is BOUNDS else (N, tokens)

        def random(*shape):
            return torch.randn(*self.lead, *shape, device=device, dtype=dtype)

        if self.is_mamba:
            rate = -torch.rand((*heads, 1, 1) if heads else (V, K), device=device)
            dt = random(*heads, 1).abs().expand(-1, *heads, V)
            given = {"x": random(*heads, V), "dt": dt, "A": rate.expand(*heads, V, K), "B": random(K), "C": random(K)}
            given |= {"D": torch.randn(*heads, V, device=device)}
        else:
            gate = random(H, K) if self.function is kda_ else random(H)
            given = {"q": random(H, K), "k": random(H, K), "v": random(H, V), "g": -gate.abs()}
            given |= {"beta": random(H).sigmoid(), "state_v_first": True, "use_qk_l2norm_in_kernel": True}
        self.pool = torch.randn(POOL, *heads, V, K, device=device)
        read, written = (torch.randperm(POOL - 1, device=device) + 1).int().view(2, N + 2, 4)
        read[3], read[4, 1], written[0, 0] = 0, 0, 0
        given["state" if self.is_mamba else "initial_state"] = self.pool
        given["state_batch_indices" if self.is_mamba else "ssm_state_indices"] = read if width else read[:, 0]
        if "dst" in others:
            given["dst_state_batch_indices"] = written if width else written[:, 0]
        if "accepted" in others:
            given["num_accepted_tokens"] = torch.tensor([2, 1, 4, 1, 3, 1], device=device, dtype=torch.int32)
        if tokens is BOUNDS:
            given["cu_seqlens"] = torch.tensor(BOUNDS, device=device, dtype=torch.int32)
        self.given = given | {"null_block_id": 0}

    def __call__(self, function=None):
        result = (function or self.function)(**self.given)
        return result if self.is_mamba else result[0]

    def one_token(self, state, number):
        """The new state and the output, in float64."""

        def of(name):
            return self.given[name].flatten(0, len(self.lead) - 1)[number].double()

        if self.is_mamba:
            state = state * (of("dt")[..., None] * self.given["A"]).exp() + (of("dt") * of("x"))[..., None] * of("B")
            return state, state @ of("C") + self.given["D"] * of("x")
        q, k = (F.normalize(of(name), dim=-1)[..., None] for name in "qk")
        state = state * of("g").exp().reshape(H, 1, -1)
        state = state + of("beta")[:, None, None] * (of("v")[..., None] - state @ k) * k.mT
        return state, (state @ q)[..., 0] * k.shape[1] ** -0.5

    def expected(self):
        """The output, the new pool, and the numbers of the tokens that are not padding."""
        option, pool, used = self.given.get, self.pool.double(), []
        read, accepted = option("ssm_state_indices", option("state_batch_indices")), option("num_accepted_tokens")
        stores_each_token = accepted is not None or (read.ndim == 2 and not self.is_mamba)

        def slot_at(table, sequence, column):
            row = table[sequence].reshape(-1).tolist()
            is_real = column < len(row) and 0 <= row[column] < POOL and row[column] != option("null_block_id")
            return row[column] if is_real else None

        like = option("x", option("v"))
        outputs = torch.zeros_like(like, dtype=torch.float64).flatten(0, len(self.lead) - 1)
        for b, (first, end) in enumerate(itertools.pairwise(self.bounds)):
            start = slot_at(read, b, 0 if accepted is None else max(accepted[b].item() - 1, 0))
            if start is None:
                continue
            state = self.pool[start].double()
            for t in range(first, end):
                state, outputs[t] = self.one_token(state, t)
                target = slot_at(option("dst_state_batch_indices", read), b, t - first if stores_each_token else 0)
                if target is not None and (stores_each_token or t == end - 1):
                    pool[target] = state
                used.append(t)
        return outputs.view(like.shape), pool, used

    def check(self, function=None):
        before, (output, pool, _) = self.pool.clone(), self.expected()
        result = self(function)
        assert_close(result, output)
        assert_close(self.pool, pool)
        assert not result[output == 0].any()
        assert torch.equal(self.pool[pool == before], before[pool == before])
        return result


@pytest.mark.parametrize(("model", "form"), CASES)
def test_each_form(device, model, form):
    """On a card, the `torch` backend gets its slots as those of the host do."""
    with geru.use("torch"):
        Case(model, form, device).check()


@pytest.mark.parametrize(("model", "form"), CASES)
def test_each_form_is_one_launch(card, model, form, monkeypatch):
    schedules, launches = [], Schedule.launches
    monkeypatch.setattr(Schedule, "launches", lambda *args: schedules.append(launches(*args)) or schedules[-1])
    forget_calls()
    Case(model, form, card).check()
    ((launch,), _), *others = schedules
    assert not others
    assert (launch.spec.tokens is None) == (form.startswith("one token") and "drafts" not in form)

    case = Case(model, form, card)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        case()
    operators = {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}
    views = "alias as_strided mT select slice squeeze transpose unflatten unsqueeze view"
    assert operators <= {*views.split(), "empty", "new_empty"}


@pytest.mark.parametrize(("dtype", "K"), [(torch.bfloat16, 32), (torch.float32, 1100)], ids=["16 bits", "long rows"])
@pytest.mark.parametrize(
    ("model", "form"), [("gated", "drafts"), ("gated", "packed drafts"), ("mamba-2", "packed, elsewhere")]
)
def test_the_other_kernels_of_a_scan(card, model, form, dtype, K):
    Case(model, form, card, dtype, K).check()


def check_warm_calls(device):
    """They skip the views, and must follow both the new tables and the new null slot."""
    for form in ("one token", "packed drafts"):
        for _ in range(CALLS_BEFORE_AN_ENTRY):
            Case("gated", form, device)()
        for null in (0, None):
            case = Case("gated", form, device)
            case.given["null_block_id"] = null
            case.given["ssm_state_indices"][4] = -1  # no two sequences may share slot 0
            case.check()


def check_wild_values(device):
    """The tables are column-major views, around which lie slots that would be seen if they were read."""
    case = Case("mamba-2", "packed drafts, elsewhere", device)
    for name, width in [("state_batch_indices", 4), ("dst_state_batch_indices", 2)]:
        around = torch.full((12, 2 * N + 4), 5, device=device)
        around[4 : 4 + width, ::2] = case.given[name][:, :width].T
        case.given[name] = around[4 : 4 + width, ::2].T
    case.given["dst_state_batch_indices"][5] = torch.tensor([POOL, 1 << 32 | 5])
    case.given["null_block_id"] = -1
    for counts in ([0, 1, 5, 1 << 62, 4, -(1 << 63)], [-3, 9, 4, 1 << 32 | 1, 1, 6]):
        case.given["num_accepted_tokens"] = torch.tensor([*counts, 1], device=device).repeat_interleave(2)[::2]
        case.check()


@pytest.mark.parametrize("check", [check_warm_calls, check_wild_values])
def test_on_the_host(check):
    check("cpu")


@pytest.mark.parametrize("check", [check_warm_calls, check_wild_values])
def test_on_kernels(card, check):
    check(card)


@pytest.mark.parametrize("model", MODELS)
def test_out(device, model):
    case = Case(model, "one token after drafts", device)
    like = case.given.get("x", case.given.get("v"))
    case.given["out"] = out = torch.full((*like.shape, 2), torch.nan, device=device)[..., 1]
    assert case.check() is out


@pytest.mark.parametrize(("model", "form"), [("gated", "packed drafts"), ("mamba-2", "one token, elsewhere")])
def test_compiled(device, model, form):
    compiled = torch.compile(MODELS[model][0], fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for _ in range(2):
        case = Case(model, form, device)
        case.given["out"] = out = torch.empty_like(case.given.get("x", case.given.get("v")))
        assert case.check(compiled) is out


def test_gradients(device):
    case = Case("gated", "packed drafts", device)
    v = case.given["v"].requires_grad_()
    (expected,) = torch.autograd.grad(case.expected()[0].sum(), v)
    assert_close(torch.autograd.grad(case().sum(), v)[0], expected.double())


@pytest.mark.parametrize("form", ["one token", "packed drafts"])
def test_no_sequences(device, form):
    case = Case("mamba-2", form, device)
    if form == "one token":
        case.given |= {name: case.given[name][:0] for name in ("x", "dt", "B", "C")}
    else:
        case.given["cu_seqlens"] = case.given["cu_seqlens"][:1]
    before = case.pool.clone()
    assert not case().any()
    assert torch.equal(case.pool, before)


def integers(*shape, **options):
    return torch.ones(shape, dtype=torch.int32, **options)


@pytest.mark.parametrize(
    ("model", "changes", "error", "words"),
    [
        ("gated", {"ssm_state_indices": None}, ValueError, "num_accepted_tokens needs ssm_state_indices"),
        ("gated", {"ssm_state_indices": integers(N - 1, 4)}, ValueError, "each of 6 sequences"),
        ("gated", {"ssm_state_indices": integers(N, 2)}, ValueError, "each of 3 tokens"),
        ("gated", {"ssm_state_indices": integers(N, 4, 1)}, ValueError, "a vector or a table"),
        ("gated", {"ssm_state_indices": [1] * N}, TypeError, "ssm_state_indices must be a torch tensor"),
        ("gated", {"ssm_state_indices": torch.arange(1, 5).expand(N, 4)}, ValueError, "slots of its own"),
        ("gated", {"num_accepted_tokens": torch.ones(N)}, TypeError, "num_accepted_tokens has type"),
        ("gated", {"num_accepted_tokens": integers(N, 1)}, ValueError, "must be a vector"),
        ("gated", {"num_accepted_tokens": integers(N, device="meta")}, ValueError, "num_accepted_tokens is on meta"),
        ("gated", {"null_block_id": 0.5}, TypeError, "null_block_id must be an int"),
        ("gated", {"initial_state": None}, ValueError, "pass that as initial_state"),
        ("gated", {"initial_state": torch.ones(POOL, H, V)}, ValueError, r"\(slots, HV, V, K\)"),
        ("gated", {"out": torch.ones(N, 3, H)}, ValueError, "out has shape"),
        ("gated", {"out": 1.0}, TypeError, "out must be a torch tensor"),
        ("mamba-2", {"out": torch.ones(N, V)}, ValueError, "out has shape"),
        ("mamba-2", {"dst_state_batch_indices": integers(N, 0)}, ValueError, "dst_state_batch_indices has shape"),
        ("mamba-2", {"state_batch_indices": None}, ValueError, "dst_state_batch_indices needs state_batch_indices"),
    ],
)
def test_bad_arguments_leave_the_pool_alone(model, changes, error, words):
    case = Case(model, "drafts" if model == "gated" else "one token, elsewhere", "cpu")
    before = case.pool.clone()
    case.given |= changes
    with pytest.raises(error, match=words):
        case()
    assert torch.equal(case.pool, before)


@pytest.mark.parametrize(
    ("slots", "store", "error", "words"),
    [
        (EngineSlots(integers(N), null=0), None, geru.Unsupported, "the slots of serving engines"),
        (EngineSlots(integers(0, N), integers(N)), None, ValueError, "index has shape"),
        (EngineSlots(integers(2, N), integers(N - 1)), None, ValueError, "accepted has shape"),
        (EngineSlots(integers(N)), integers(2, N - 1), ValueError, "store has shape"),
        (EngineSlots(integers(N)), integers(N - 1), ValueError, "store has shape"),
    ],
)
def test_core_checks_the_tables_too(slots, store, error, words):
    vectors = torch.ones(2, 3, N, 4)
    with pytest.raises(error, match=words):
        geru.scan(torch.ones(POOL, 4, 4), *vectors, index=slots, store=store, backend="torch")


#: vLLM takes only one token with a vector of slots for a delta rule, and with KDA's gate worked out in its kernel.
NOT_IN_VLLM = [("gated", "several tokens"), ("gated", "packed"), ("kda", "packed drafts")]


@pytest.mark.parametrize(("model", "form"), [case for case in CASES if case not in NOT_IN_VLLM])
def test_they_agree_with_vllm(card, model, form):
    """vLLM leaves the outputs of padding undefined, and may write to the null slot."""
    pytest.importorskip("vllm")
    from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent, fused_sigmoid_gating

    case = Case(model, form, card)
    given, pool, used = case.given, case.pool.clone(), case.expected()[2]
    shared = ("q", "k", "v", "cu_seqlens", "ssm_state_indices", "num_accepted_tokens", "use_qk_l2norm_in_kernel")
    common = {name: given[name] for name in shared if name in given} | {"initial_state": pool}
    if case.is_mamba:
        given["dt_bias"], theirs = torch.rand_like(given["D"]), torch.empty_like(given["x"])
        selective_state_update(**given | {"state": pool}, out=theirs)
    elif model == "gated":
        theirs, _ = fused_recurrent.fused_recurrent_gated_delta_rule(g=given["g"], beta=given["beta"], **common)
    else:
        weights = {"A_log": torch.randn(H, device=card), "dt_bias": torch.randn(H * pool.shape[-1], device=card)}
        given |= weights | {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        update = fused_sigmoid_gating.fused_sigmoid_gating_delta_rule_update
        theirs, _ = update(a=given["g"], b=given["beta"], is_kda=True, **weights, **common)
    ours, theirs = (output.flatten(0, len(case.lead) - 1)[used] for output in (case(), theirs))
    assert_close(ours, theirs.double())
    assert_close(case.pool[1:], pool[1:].double())
