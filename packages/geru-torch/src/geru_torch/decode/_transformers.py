"""Decoding through geru in Hugging Face's models. Each looks up its recurrent step as a global of its module."""

import importlib
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch import Tensor

import geru
from geru_torch.decode._delta_rule import gated_delta_rule_, kda_
from geru_torch.decode._mamba import selective_state_update_

SUPPORTED = "transformers 5.17"


def _for_delta_rule(function: Callable[..., Any]) -> Callable[..., Any]:
    def hook(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **for_attention_layers: Any,
    ) -> Any:
        """The model has worked out `g` and `beta` by now. It then copies the state onto itself, which costs nothing."""
        return function(
            query,
            key,
            value,
            g=g,
            beta=beta,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )

    return hook


def _mamba(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **for_attention_layers: Any,
) -> Tensor:
    return selective_state_update_(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)


#: For each global, what replaces it and the types of model that have it.
_HOOKS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "torch_recurrent_gated_delta_rule": (
        _for_delta_rule(gated_delta_rule_),
        ("qwen3_next", "qwen3_5", "qwen3_5_moe", "olmo_hybrid"),
    ),
    "recurrent_kimi_delta_attention": (_for_delta_rule(kda_), ("kimi_linear",)),
    "mamba2_selective_state_update": (_mamba, ("mamba2", "nemotron_h", "bamba", "granitemoehybrid", "falcon_h1")),
    "mamba_selective_state_update": (_mamba, ("mamba", "falcon_mamba", "jamba")),
}
_HOOK_OF = {model: name for name, (_, models) in _HOOKS.items() for model in models}


def patch_transformers(*models: str) -> ExitStack:
    """Make Hugging Face models decode through geru, from now on. That includes models that are loaded already.

    Using the result in a `with` statement, or calling its `close()`, undoes this. Prompts still run as they did.

    Args:
        models: Names as in `config.model_type`, such as "qwen3_next" or "mamba2". By default, all that geru knows.

    Raises:
        geru.Error: transformers is not installed, or lacks the hook of one of these models. Nothing was changed.
    """
    if unknown := [model for model in models if model not in _HOOK_OF]:
        raise ValueError(f"geru knows no model of type {unknown[0]!r}; it knows {', '.join(_HOOK_OF)}")
    modules = {model: _module_with_hook(model) for model in models or _HOOK_OF}
    undo = ExitStack()
    for model, module in modules.items():
        name = _HOOK_OF[model]
        undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, _HOOKS[name][0])
    return undo


def _module_with_hook(model: str) -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise geru.Error("transformers is not installed; geru-torch's extra [transformers] brings it") from error
    name, path = _HOOK_OF[model], f"transformers.models.{model}.modeling_{model}"
    remedy = f"Install {SUPPORTED}, or name only the models that you use, as in patch_transformers('mamba2')"
    try:
        module = importlib.import_module(path)
        hook = getattr(module, name)
    except (ImportError, AttributeError) as error:
        raise geru.Error(f"transformers {transformers.__version__} has no hook {path}.{name}. {remedy}") from error
    if _named_parameters(hook) != _named_parameters(_HOOKS[name][0]):
        raise geru.Error(f"in transformers {transformers.__version__}, {path}.{name} takes other arguments. {remedy}")
    return module


def _named_parameters(function: Callable[..., Any]) -> Iterable[str]:
    return [p.name for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
