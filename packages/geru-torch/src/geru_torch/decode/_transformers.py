"""Decoding through geru in Hugging Face's models. Each looks up its recurrent step as a global of its module."""

import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

import geru
from geru_torch.decode._fallback import devices_with_kernels, with_fallback
from geru_torch.decode._hooks import hooks, marking
from geru_torch.decode._patches import Replacement, patch

_REMEDY = "Install transformers 5.17 to 5.27, or name only the models that you use, as in patch_transformers('mamba2')"
_NO_KERNEL = (
    "models {}keep their own step, as geru has no kernel backend for them; "
    "install geru-cute for an NVIDIA GPU, or geru-numba for a CPU"
)
#: From this version of transformers on, a cache can keep past recurrent states.
_FIRST_WITH_ROLLBACK = (5, 25)


def patch_transformers(*models: str) -> ExitStack:
    """Make Hugging Face models decode through geru, from now on. That includes models that are loaded already.

    A model keeps its own step on a device for which no kernel backend is installed, and while autograd records.

    Using the result in a `with` statement, or calling its `close()`, undoes this. A model stays patched until every
    patch of it is closed, in any order.

    Args:
        models: Names as in `config.model_type`, such as "qwen3_5_text" or "mamba2". By default, all that have a hook.

    Raises:
        ValueError: One of these models has no hook in the installed transformers. Nothing was changed.
        geru.Error: transformers is not installed, or has changed a hook. Nothing was changed.
    """
    try:
        import transformers
    except ImportError as error:
        raise geru.Error("transformers is not installed; geru-torch's extra [transformers] brings it") from error
    can_roll_back = tuple(map(int, transformers.__version__.split(".")[:2])) >= _FIRST_WITH_ROLLBACK
    ours = hooks(can_roll_back)
    found = _find_hooks(Path(transformers.__file__).parent, tuple(ours))
    if not models and (missing := [name for name in ours if name not in found.values()]):
        raise geru.Error(f"no model of transformers {transformers.__version__} has the hook {missing[0]}. {_REMEDY}")
    families = [family for model in models for family in _families(transformers, model, found)] if models else found
    devices = devices_with_kernels()
    replacements = [_replacement(transformers, own, found[own], ours[found[own]], devices) for own in families]
    if not devices or (torch.cuda.is_available() and devices == {"cpu"}):
        warnings.warn(_NO_KERNEL.format("on a GPU " * bool(devices)), stacklevel=2)
    if can_roll_back:
        replacements.append(Replacement(transformers.Cache, "get_recurrent_state", marking))
    return patch(replacements)


@functools.cache
def _find_hooks(root: Path, names: tuple[str, ...]) -> dict[str, str]:
    """The hook of each family of models that has one. Reading the sources is much quicker than importing them all."""
    definition, found = re.compile(rf"\ndef ({'|'.join(names)})\("), {}
    for folder in sorted((root / "models").iterdir()):
        source = folder / f"modeling_{folder.name}.py"
        if source.is_file() and (match := definition.search(source.read_text(encoding="utf-8"))):
            found[folder.name] = match[1]
    return found


def _families(transformers: ModuleType, model: str, found: dict[str, str]) -> list[str]:
    """The families in whose code a model of this type may decode."""
    if model in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[model]
        if (family := config.__module__.rpartition(".configuration_")[2]) in found:
            return [family]
        if transformers.AutoConfig in config.sub_configs.values():  # only a checkpoint says which model is inside
            return list(found)
    raise ValueError(
        f"transformers {transformers.__version__} has no model of type {model!r} with a recurrent step that geru can "
        f"make; it has {', '.join(found)}"
    )


def _replacement(
    transformers: ModuleType, family: str, name: str, hook: Callable[..., Any], devices: frozenset[str]
) -> Replacement:
    path = f"transformers.models.{family}.modeling_{family}"
    try:
        module = importlib.import_module(path)
        theirs = getattr(module, name)
    except (ImportError, AttributeError) as error:
        raise geru.Error(f"transformers {transformers.__version__} has no hook {path}.{name}. {_REMEDY}") from error
    if _named_parameters(theirs) != _named_parameters(hook):
        raise geru.Error(f"in transformers {transformers.__version__}, {path}.{name} takes other arguments. {_REMEDY}")
    return Replacement(module, name, lambda original: _dressed_as(original, with_fallback(hook, original, devices)))


def _dressed_as(theirs: Any, hook: Callable[..., Any]) -> Any:
    """The package `kernels` wraps each hook in a torch module, and needs that module's class to unpickle a model."""
    if not isinstance(theirs, nn.Module):
        return hook
    wrapper = type(theirs)()
    wrapper.forward = hook
    return wrapper


def _named_parameters(hook: Any) -> list[str]:
    signature = inspect.signature(hook.forward if isinstance(hook, nn.Module) else hook)
    return [p.name for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
