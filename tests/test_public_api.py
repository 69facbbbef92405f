"""What is public must keep working in every later release. public_api.txt may gain lines, and never lose one."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np

import geru
from geru._api.cli import _parser

MODULES = ("geru", "geru.reference", "geru.plugin", "geru.toolkit")


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return inspect.Signature(parameters)


def describe(name, value):
    if inspect.isfunction(value):
        yield re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{signature(value)}")
    else:
        yield name
    if inspect.isclass(value):
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for member in sorted({*vars(value), *fields}):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member, None))


def public_api():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for op in (geru.geru, geru.step):
        yield f"a plan of {op.__name__}{signature(geru.plan(np.ones((1, 1)), np.ones(1), np.ones(1), op=op))}"
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        yield from (f"$ geru {command} {(action.option_strings or [action.dest])[-1]}" for action in parser._actions)


def test_names_and_signatures_are_as_pinned():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_no_other_module_looks_public():
    for package in ("geru", "geru_torch", "geru_triton", "geru_cute", "geru_cupy"):
        names = {f"{package}.{m.name}" for m in pkgutil.iter_modules(importlib.import_module(package).__path__)}
        assert {name for name in names if "._" not in name} <= {*MODULES, "geru_torch.operators"}


def test_backends_use_only_public_names():
    for path in [*Path("packages").glob("*/src/geru_*/*.py"), *Path("examples").rglob("*.py")]:
        assert "geru._" not in path.read_text(), path
        assert "geru.toolkit._" not in path.read_text(), path
