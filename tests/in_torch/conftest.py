"""geru in every way that torch runs code: `nox -s in-torch`. On a GPU, each test runs on each kernel backend."""

from dataclasses import replace

import pytest
import torch
import torch._functorch.config
import torch._inductor.config

import geru

BACKENDS = ["cute", "triton", "cupy"] if torch.cuda.is_available() else ["torch"]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch, own_caches):
    """It is named in the environment, which a compiled graph reads when it runs."""
    monkeypatch.setenv("GERU_BACKEND", request.param)
    assert geru.backends()[request.param].available
    return request.param


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def cold():
    """A cached graph would hide faults of offset."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def launches(monkeypatch):
    """The problems of the launches that the test makes, each with the name of its backend."""
    from geru._ops.problem import with_each_size
    from geru._runtime import choice, dispatch
    from geru.plugin import perform

    seen, build = [], choice.build

    def counting(installed, problem, config=None):
        choice = build(installed, problem, config)

        noted = installed.name, with_each_size(problem, int)

        def launch(stream, matrix, *arguments):
            perform(lambda _: seen.append(noted), matrix)
            choice.compiled.launch(stream, matrix, *arguments)

        return replace(choice, compiled=replace(choice.compiled, launch=launch))

    monkeypatch.setattr(choice, "build", counting)
    dispatch.forget_calls()
    yield seen
    dispatch.forget_calls()
