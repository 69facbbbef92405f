"""`patch_transformers`, against the stock models."""

import sys

import pytest
import torch

import geru
from geru_torch.decode import _transformers, patch_transformers
from tests.models import SMALL, small_model

pytest.importorskip("transformers")

NEW_TOKENS = 6


@pytest.fixture(autouse=True)
def without_fla(monkeypatch):
    """transformers would choose it even on a CPU. Its own torch code is the plainer thing to compare with."""
    monkeypatch.setitem(sys.modules, "fla", None)


@pytest.fixture
def steps(monkeypatch):
    """The recipes of the calls that geru really makes."""
    from geru._api import views

    seen, call = [], views.call
    monkeypatch.setattr(views, "call", lambda recipe, *rest: (seen.append(recipe), call(recipe, *rest)))
    monkeypatch.setattr(views, "_shortcut_from", lambda *what: None)  # which would hide the repeats
    views.shared_calls.clear()
    return seen


def generate(model, device):
    prompt = torch.randint(2, 64, (3, 5), generator=torch.Generator().manual_seed(0)).to(device)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return result.sequences, torch.stack(result.logits)


def test_every_model_that_can_be_patched_is_tested():
    assert set(SMALL) == set(_transformers._HOOK_OF)


@pytest.mark.parametrize("name", SMALL)
def test_the_same_logits_and_tokens(device, steps, name):
    model = small_model(name).to(device)
    stock = generate(model, device)
    with patch_transformers(name):
        patched = generate(model, device)
    recurrent_layers = 2 if name in ("mamba", "falcon_mamba", "mamba2", "falcon_h1") else 1
    assert len(steps) == recurrent_layers * (NEW_TOKENS - 1)
    assert ("softplus" if "delta" not in _transformers._HOOK_OF[name] else "l2norm") in steps[0]
    torch.testing.assert_close(patched, stock, rtol=1e-3, atol=1e-4)
    generate(model, device)
    assert len(steps) == recurrent_layers * (NEW_TOKENS - 1), "the patch was not undone"


def test_a_plain_call_lasts_until_it_is_closed():
    from transformers.models.mamba import modeling_mamba as module

    stock, first, second = module.mamba_selective_state_update, patch_transformers(), patch_transformers("mamba")
    second.close()
    assert module.mamba_selective_state_update is not stock
    first.close()
    assert module.mamba_selective_state_update is stock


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


def test_without_transformers_or_with_an_unknown_model(monkeypatch):
    with pytest.raises(ValueError, match=r"'llama'.*qwen3_next"):
        patch_transformers("llama")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(geru.Error, match=r"extra \[transformers\]"):
        patch_transformers()
