"""Inductor updates the caller's own matrix. If it has changed so that it cannot, it copies and is still right."""

import pytest
import torch

import geru
from geru_torch import _call, operators  # noqa: F401 (_inductor needs the operators)
from tests.plugins import python

CALLS = {
    "a plain call": lambda A, x: geru.geru(A, x, x),
    "a chain of views": lambda A, x: geru.geru(geru.geru(A.T, x, x)[1:], x[1:], x).sum(),
    "a step": lambda A, x: geru.step(A, x, x, query=x),
}


def written_storages(function, device, monkeypatch):
    """Of each launch of the compiled function, whether it wrote to the caller's matrix."""
    A, x = torch.randn(4, 4, device=device), torch.randn(4, device=device)
    expected, seen, replay = A.clone(), [], _call.replay

    def watching(recipe, operands, backend, check_only):
        if not check_only:
            target = operands[_call.A] if operands[_call.OUT] is None else operands[_call.OUT]
            seen.append(target.untyped_storage() is A.untyped_storage())
        replay(recipe, operands, backend, check_only=check_only)

    monkeypatch.setattr(_call, "replay", watching)
    got = torch.compile(function, fullgraph=True)(A, x)
    torch.testing.assert_close((got, A), (function(expected, x), expected))
    return seen


@pytest.mark.parametrize("name", CALLS)
def test_the_launch_is_on_the_matrix_itself(backend, device, monkeypatch, name):
    assert set(written_storages(CALLS[name], device, monkeypatch)) == {True}


def test_a_lowering_that_fails_keeps_the_copy(device, monkeypatch, caplog):
    from geru_torch import _inductor

    monkeypatch.setattr(_inductor, "fallback_handler", lambda: None)  # it now takes other arguments
    assert written_storages(CALLS["a step"], device, monkeypatch) == [False]
    assert "will copy their matrix" in caplog.text


SCRIPT = """
import torch, geru
from torch._inductor.fx_passes import reinplace
from torch._inductor.utils import run_and_get_code
{change}
A, x = torch.ones(2, 2), torch.ones(2)
_, (code,) = run_and_get_code(torch.compile(lambda: geru.geru(A, x, x), fullgraph=True))
print(A.tolist(), "geru.update_" in code)
"""


@pytest.mark.parametrize("change", ["torch.__version__ = '2.99.0'", "del reinplace.InplaceableOp"])
def test_an_unknown_inductor_keeps_the_copy(tmp_path, change):
    done = python(tmp_path, "-c", SCRIPT.format(change=change), TORCHINDUCTOR_FX_GRAPH_CACHE="0")
    assert done.stdout == "[[2.0, 2.0], [2.0, 2.0]] False\n", done.stderr
    assert "will copy their matrix" in done.stderr
