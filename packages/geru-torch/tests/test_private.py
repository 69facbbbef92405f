"""A torch whose private parts have changed. torch needs them itself, so they are changed only for geru."""

import logging
import runpy

import pytest

from geru_torch import _private
from tests.plugins import python

SCRIPT = """
import sys, types, torch, geru
real = torch._C

class Changed(types.ModuleType):
    def __getattr__(self, name):
        if name in sys.argv[2:]:
            if sys.argv[1] == "missing":
                raise AttributeError(name)
            return lambda one, two, three, four, five: None
        return getattr(real, name)

torch._C = Changed("torch._C")
import geru_torch._private
torch._C = real

A, x = torch.zeros(2, 2), torch.ones(2)
for k in range(4):
    geru.geru(A, x, x)
geru.geru(A.T[:1], x[:1], x)
try:
    geru.geru(A.to_sparse(), x, x)
except TypeError:
    print(A.tolist(), A._version > 4)
try:
    print(torch.autograd.grad(geru.geru(A.clone().T, x.requires_grad_(), x).sum(), x)[0].tolist())
except geru.Error as error:
    print(error)
"""
WARM_PATH = ["_dynamo", "_increment_version", "_is_torch_function_mode_enabled"]
OPERATORS = ["_functorch", "_SetExcludeDispatchKeyGuard", "_is_alias_of", "_len_torch_dispatch_stack"]


@pytest.mark.parametrize(
    ("how", "names"), [("missing", WARM_PATH[:2]), ("changed", WARM_PATH), ("missing", OPERATORS)], ids=str
)
def test_geru_takes_a_public_way(tmp_path, how, names):
    done = python(tmp_path, "-c", SCRIPT, how, *names, GERU_LOG="info")
    assert done.stdout == "[[5.0, 4.0], [5.0, 4.0]] True\n[4.0, 4.0]\n", done.stderr
    assert "takes a slower way" in done.stderr


def test_this_torch_needs_no_slower_way(caplog):
    with caplog.at_level(logging.INFO, "geru"):
        runpy.run_path(_private.__file__)
        assert caplog.messages == []
        assert _private.if_it_works(lambda: 0, bool, "public") == "public"
    assert "takes a slower way" in caplog.text


def test_where_there_is_none_it_names_the_supported_versions(tmp_path):
    done = python(tmp_path, "-c", SCRIPT, "missing", "_after_autograd_keyset")
    assert "it supports torch 2.11 to" in done.stdout, done.stderr
