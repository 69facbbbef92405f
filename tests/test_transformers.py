"""`patch_transformers`, against the stock models."""

import copy
import inspect
import itertools
import math
import pickle
import sys
import warnings

import pytest
import torch

import geru
from geru_torch.decode import patch_transformers
from tests.models import SMALL, small_model

transformers = pytest.importorskip("transformers")

NEW_TOKENS = 6
ONE_OF_EACH_HOOK = ["qwen3_5_text", "kimi_linear", "bamba", "jamba"]
DELTA_RULES = ONE_OF_EACH_HOOK[:2]
needs_rollback = pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_recurrent_states_to_keep"),
    reason="this version of transformers refuses to roll back a recurrent state",
)


@pytest.fixture(autouse=True)
def without_fla(monkeypatch):
    """transformers would choose it even on a CPU. Its own torch code is the plainer thing to compare with."""
    monkeypatch.setitem(sys.modules, "fla", None)


@pytest.fixture
def steps(monkeypatch):
    """The recipes of the calls that geru really makes."""
    from geru._api import calls, views

    seen, call = [], calls.call
    monkeypatch.setattr(calls, "call", lambda recipe, *rest: seen.append(recipe) or call(recipe, *rest))
    monkeypatch.setattr(views, "CALLS_BEFORE_AN_ENTRY", math.inf)  # an entry would hide the repeats
    views.direct_calls.clear()
    return seen


def random_tokens(*shape):
    return torch.randint(2, 64, shape, generator=torch.Generator().manual_seed(0))


def generate(model, prompt=None, **options):
    prompt = (random_tokens(3, 5) if prompt is None else prompt).to(model.device)
    options |= {"max_new_tokens": NEW_TOKENS, "do_sample": False, "output_logits": True}
    result = model.generate(prompt, attention_mask=torch.ones_like(prompt), return_dict_in_generate=True, **options)
    return result.sequences, torch.stack(result.logits)


def using(model, cache):
    """The name of this argument depends on the version of transformers."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def assert_same_when_patched(name, run, steps):
    stock = run()
    with patch_transformers(name):
        patched = run()
    assert steps, "geru made no step"
    torch.testing.assert_close(patched, stock, rtol=1e-3, atol=1e-4)


def patched_families():
    """Those whose modules now hold a function of geru's."""
    return {
        name.split(".")[2]
        for name, module in list(sys.modules.items())
        if name.startswith("transformers.models.") and ".modeling_" in name
        for key, value in vars(module).items()
        if key.endswith(("_rule", "_attention", "_update")) and is_ours(value)
    }


def is_ours(hook):
    return getattr(hook, "forward", hook).__module__.startswith("geru")


def test_every_model_that_can_be_patched_is_tested():
    with patch_transformers():
        assert patched_families() == {
            name.removesuffix("_text") for name in SMALL if name in transformers.CONFIG_MAPPING
        }
    assert not patched_families()


@pytest.mark.parametrize("name", SMALL)
def test_the_same_logits_and_tokens(device, steps, name):
    model = small_model(name).to(device)
    assert_same_when_patched(model.config.model_type, lambda: generate(model), steps)
    steps_a_token = {"mamba": 2, "falcon_mamba": 2, "mamba2": 2, "falcon_h1": 2, "zamba2": 2, "zamba": 4}.get(name, 1)
    assert len(steps) == steps_a_token * (NEW_TOKENS - 1)
    assert ("l2norm" if "probe" in steps[0] else "softplus") in steps[0]
    generate(model)
    assert len(steps) == steps_a_token * (NEW_TOKENS - 1), "the patch was not undone"


@needs_rollback
@pytest.mark.parametrize("drafter", ["the prompt", "an assistant"])
@pytest.mark.parametrize("name", SMALL)
def test_rejected_drafts(device, steps, monkeypatch, name, drafter):
    if name == "zamba":
        pytest.skip("the stock Zamba keeps no states between draft tokens, and raises IndexError")
    model = small_model(name).to(device)
    if drafter == "the prompt":  # it has every token, so that there is always a draft
        options = {"prompt": torch.arange(1, 64).repeat(1, 2), "prompt_lookup_num_tokens": 3}
    else:
        assistant = copy.deepcopy(model)
        assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
        head = assistant.get_output_embeddings()
        head.weight = torch.nn.Parameter(torch.randn_like(head.weight))
        options = {"prompt": random_tokens(1, 5), "assistant_model": assistant}
    removed, crop = [], transformers.Cache.crop
    monkeypatch.setattr(transformers.Cache, "crop", lambda cache, count: (removed.append(count), crop(cache, count)))
    assert_same_when_patched(name, lambda: generate(model, **options), steps)
    assert min(removed) < -1, "no drafts were rejected"


@needs_rollback
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", DELTA_RULES)
@torch.no_grad()
def test_a_cache_that_starts_to_keep_its_past_between_single_tokens(steps, name, is_compiled):
    model, tokens = small_model(name), random_tokens(2, 9)

    def run():
        torch.compiler.reset()
        cache = transformers.DynamicCache(config=model.config)
        decode = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
        model(tokens[:, :5], **using(model, cache))
        decode(tokens[:, 5:6], **using(model, cache))
        cache.activate_past_recording(recurrent_states_to_keep=1)
        decode(tokens[:, 6:7], **using(model, cache))
        cache.crop(-1)
        return model(tokens[:, 7:8], **using(model, cache)).logits

    assert_same_when_patched(name, run, steps)


@pytest.mark.parametrize("name", DELTA_RULES)
@torch.no_grad()
def test_plain_decoding_writes_the_state_of_the_cache_itself(monkeypatch, name):
    model, tokens = small_model(name), random_tokens(2, 6)
    cache = transformers.DynamicCache(config=model.config)
    model(tokens[:, :5], **using(model, cache))
    returned = []
    monkeypatch.setattr(cache, "update_recurrent_state", lambda state, *where, **more: returned.append(state))
    with patch_transformers(name):
        model(tokens[:, 5:], **using(model, cache))
    assert [state is cache.layers[0].recurrent_states[0] for state in returned] == [True]


@pytest.mark.parametrize("name", ONE_OF_EACH_HOOK)
def test_beam_search(device, steps, name):
    model = small_model(name).to(device)
    assert_same_when_patched(name, lambda: generate(model, num_beams=3), steps)


@pytest.mark.parametrize("name", ONE_OF_EACH_HOOK)
def test_a_cache_that_is_copied_and_continued(device, steps, name):
    model = small_model(name).to(device)

    def run():
        cache = transformers.DynamicCache(config=model.config)
        tokens, _ = generate(model, **using(model, cache))
        return [generate(model, tokens, **using(model, own)) for own in (copy.deepcopy(cache), cache)]

    assert_same_when_patched(name, run, steps)


@pytest.mark.parametrize("name", ["qwen3_5_text", "jamba"])
def test_without_a_kernel_backend_a_model_keeps_its_own_step(steps, monkeypatch, name):
    without_numba = {own: info for own, info in geru.backends().items() if own != "numba"}
    monkeypatch.setattr(geru, "backends", lambda: without_numba)
    model = small_model(name)
    stock = generate(model)
    with warnings.catch_warnings(action="ignore"), patch_transformers(name):
        torch.testing.assert_close(generate(model), stock, rtol=0, atol=0)
    assert not steps
    monkeypatch.setattr(geru, "backends", dict)
    with pytest.warns(UserWarning, match="keep their own step.*geru-cute"):
        patch_transformers(name).close()


def test_a_step_that_autograd_records_is_the_models_own(steps):
    model, tokens = small_model("qwen3_5_text"), random_tokens(2, 6)
    cache = transformers.DynamicCache(config=model.config)
    with patch_transformers("qwen3_5_text"):
        with torch.no_grad():
            model(tokens[:, :4], **using(model, cache))
            model(tokens[:, 4:5], **using(model, cache))
        assert model(tokens[:, 5:], **using(model, cache)).logits.requires_grad
    assert len(steps) == 1


def test_a_pickled_model_loads_while_it_is_patched(steps):
    model = small_model("qwen3_5_text")
    try:
        pickled = pickle.dumps(model)
    except (AttributeError, pickle.PicklingError):
        pytest.skip("this version of kernels cannot pickle the stock model")
    assert_same_when_patched("qwen3_5_text", lambda: generate(pickle.loads(pickled)), steps)


@pytest.mark.parametrize(
    ("name", "family"), [("qwen3_5", "qwen3_5"), ("qwen3_5_moe", "qwen3_5_moe"), ("glm5_next_text", "glm5_next")]
)
def test_every_type_of_a_family_names_it(name, family):
    with patch_transformers(name):
        assert patched_families() == {family}


def test_a_model_that_wraps_another_has_that_one_patched():
    config = transformers.AutoConfig.for_model("minicpmv4_6")
    with patch_transformers(config.model_type):
        assert config.text_config.model_type.removesuffix("_text") in patched_families()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_model_is_patched_until_its_last_patch_is_closed(order):
    from transformers.models.mamba import modeling_mamba

    stock = modeling_mamba.mamba_selective_state_update, dict(vars(transformers.Cache))
    names = [("mamba", "jamba"), ("mamba", "mamba"), ("jamba", "bamba")]
    patches = {k: patch_transformers(*own) for k, own in enumerate(names)}
    for k in order:
        assert patched_families() == {name for still_open in patches for name in names[still_open]}
        patches[k].close()
        patches.pop(k).close()
    assert not patched_families()
    assert (modeling_mamba.mamba_selective_state_update, dict(vars(transformers.Cache))) == stock


@pytest.mark.parametrize("change", ["missing", "other arguments"])
def test_a_hook_that_has_changed_is_named_and_nothing_is_patched(monkeypatch, change):
    from transformers.models.jamba import modeling_jamba
    from transformers.models.mamba import modeling_mamba

    stock = modeling_mamba.mamba_selective_state_update
    if change == "missing":
        monkeypatch.delattr(modeling_jamba, "mamba_selective_state_update")
    else:
        monkeypatch.setattr(modeling_jamba, "mamba_selective_state_update", lambda state, x: None)
    with pytest.raises(geru.Error, match=r"modeling_jamba\.mamba_selective_state_update.*Install transformers 5"):
        patch_transformers("mamba", "jamba")
    assert modeling_mamba.mamba_selective_state_update is stock


def test_a_hook_that_no_model_has_is_named(monkeypatch, tmp_path):
    (tmp_path / "models").mkdir()
    monkeypatch.setattr(sys.modules["transformers"], "__file__", str(tmp_path / "__init__.py"))
    with pytest.raises(geru.Error, match="has the hook torch_recurrent_gated_delta_rule"):
        patch_transformers()


def test_without_transformers_or_with_an_unknown_model(monkeypatch):
    with pytest.raises(ValueError, match=r"'llama'.*qwen3_next"):
        patch_transformers("mamba", "llama")
    with pytest.raises(ValueError, match="'qwen'"):
        patch_transformers("qwen")
    assert not patched_families()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(geru.Error, match=r"extra \[transformers\]"):
        patch_transformers()
