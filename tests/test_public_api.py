"""What is public must keep working in every later release.

`released/api-*.txt` list what each release had, as `public_api` wrote it then. They never change.
"""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

import geru
from geru._api.cli import _parser

MODULES = (
    "geru",
    "geru.reference",
    "geru.plugin",
    "geru.toolkit",
    "geru_torch.decode",
    "geru_wgpu",
    "geru_conformance",
)
HERE = Path(__file__).parent


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters))).replace("<as planned>", "...")


def fields_of(value):
    return (
        [field.name for field in dataclasses.fields(value)]
        if dataclasses.is_dataclass(value)
        else getattr(value, "_fields", [])
    )


def describe(name, value):
    is_record = inspect.isclass(value) and fields_of(value)
    yield name + (signature(value) if inspect.isfunction(value) or is_record else "")
    if inspect.isclass(value):
        for member in sorted({*vars(value), *fields_of(value)}):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member, None))


def public_values():
    for module in map(importlib.import_module, MODULES):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def public_api():
    for name, value in public_values():
        yield from describe(name, value)
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        yield from (f"$ geru {command} {(action.option_strings or [action.dest])[-1]}" for action in parser._actions)


def by_name(lines):
    return {name: parameters for name, _, parameters in (line.partition("(") for line in lines)}


def parameters_of(text):
    """The names that can be passed by position, and every name with its default or None."""
    arguments = ast.parse(f"def f({text}: pass").body[0].args
    positional = [argument.arg for argument in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    names = positional + [argument.arg for argument in arguments.kwonlyargs]
    stars = {star: "" for star, given in [("*", arguments.vararg), ("**", arguments.kwarg)] if given}
    return positional, {name: d and ast.unparse(d) for name, d in zip(names, defaults, strict=True)} | stars


def accepts(new, old):
    """Whether every call of the old signature means the same under the new."""
    (new_order, new_defaults), (old_order, old_defaults) = parameters_of(new), parameters_of(old)
    kept = all(name in new_defaults and default in (None, new_defaults[name]) for name, default in old_defaults.items())
    added_are_optional = all(default is not None for name, default in new_defaults.items() if name not in old_defaults)
    return new_order[: len(old_order)] == old_order and kept and added_are_optional


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ("a, b=1, d=0, *, c=2, e=0)", True),
        ("a=0, b=1, c=2)", True),
        ("a, d=0, b=1, *, c=2)", False),
        ("a, b=5, *, c=2)", False),
        ("a, b=1, *, c=2, e)", False),
        ("a, b=1)", False),
    ],
)
def test_what_counts_as_accepting(new, verdict):
    assert accepts(new, "a, b=1, *, c=2)") == verdict


@pytest.mark.parametrize("release", sorted(HERE.glob("released/api-*.txt")), ids=lambda path: path.stem)
def test_released_names_and_signatures_are_still_accepted(release):
    today = by_name(public_api())
    for name, parameters in by_name(release.read_text().splitlines()).items():
        assert name in today
        assert not parameters or accepts(today[name], parameters), name


def test_plans_take_their_released_arguments():
    A, v = np.ones((1, 2, 2)), np.ones(2)
    step = {
        "S": A,
        "x": v,
        "y": v,
        "alpha": 1,
        "decay": 0,
        "probe": v,
        "query": v,
        "index": np.zeros(1, int),
        "out": A[0, :1].copy(),
    }
    assert geru.plan(**step, op=geru.step)(**step).tolist() == [[2, 2]]
    update = {"A": A, "x": v, "y": v, "alpha": 1, "beta": 2, "out": A.copy(), "epilogue": geru.Epilogue().relu()}
    assert (geru.plan(**update)(**update) == 3).all()


def test_nothing_becomes_public_by_accident():
    assert list(by_name(public_api())) == HERE.joinpath("public_names.txt").read_text().splitlines()


def test_every_public_field_is_in_its_docstring_and_every_method_has_one():
    for name, value in public_values():
        for member, attribute in (
            {**vars(value), **dict.fromkeys(fields_of(value))}.items() if inspect.isclass(value) else ()
        ):
            if callable(attribute) or isinstance(attribute, property | classmethod):
                assert member.startswith("_") or inspect.getdoc(attribute), f"{name}.{member}"
            elif not member.startswith("_"):
                documented = " ".join(base.__doc__ or "" for base in value.__mro__)
                assert re.search(rf"^ +([\w, ]+, )?{member}(, [\w, ]+)?: ", documented, re.MULTILINE), (
                    f"{name}.{member}"
                )


def test_no_other_module_looks_public():
    for package in ("geru", "geru_torch", "geru_triton", "geru_cute", "geru_cupy", "geru_numba", "geru_wgpu"):
        names = {f"{package}.{m.name}" for m in pkgutil.iter_modules(importlib.import_module(package).__path__)}
        assert {name for name in names if "._" not in name} <= {*MODULES, "geru_torch.operators"}


def test_backends_use_only_public_names():
    for path in [*Path("packages").glob("*/src/geru_*/**/*.py"), *Path("examples").rglob("*.py")]:
        assert "geru._" not in path.read_text(), path
        assert "geru.toolkit._" not in path.read_text(), path
