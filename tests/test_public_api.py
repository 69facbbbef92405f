"""What is public is documented, and backends use nothing else."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np

import geru

MODULES = (
    "geru",
    "geru.reference",
    "geru.plugin",
    "geru.toolkit",
    "geru_torch.decode",
    "geru_wgpu",
    "geru_conformance",
)


def fields_of(value):
    return (
        [field.name for field in dataclasses.fields(value)]
        if dataclasses.is_dataclass(value)
        else getattr(value, "_fields", [])
    )


def public_values():
    for module in map(importlib.import_module, MODULES):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def test_plans_take_their_arguments_by_name():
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


def test_the_symmetric_updates_and_their_plans_take_their_arguments_by_name():
    v = np.ones(2)
    common = {"A": np.ones((2, 2)), "x": v, "alpha": 1, "beta": 2, "out": np.empty((2, 2))}
    for ops, own, expected in [
        ((geru.syr, geru.her), {"query": v}, [6, 6]),
        ((geru.syr2, geru.her2), {"y": v}, [[4, 4], [4, 4]]),
    ]:
        for op in ops:
            for call in (op, geru.plan(**common, **own, op=op)):
                assert call(**common, **own).tolist() == expected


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
