import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

import geru
from geru._numpy.backend import NumpyBackend
from geru._ops.problem import contiguous
from geru._ops.recipe import parse
from geru._runtime import registry
from geru._runtime.choice import ambient_backend, choose
from geru._runtime.dispatch import forget_calls
from geru.plugin import Backend, Compiled, Device, Problem


def operands():
    return np.zeros((2, 3)), np.ones(2), np.ones(3)


def test_use_nests_and_none_restores_automatic_choice(monkeypatch):
    monkeypatch.setenv("GERU_BACKEND", "torch")
    with geru.use("numpy"):
        with geru.use(None):
            assert ambient_backend() is None
        assert ambient_backend() == "numpy"
    assert ambient_backend() == "torch"


def test_use_belongs_to_its_thread_and_task():
    async def task(name):
        with geru.use(name):
            await asyncio.sleep(0)
            return ambient_backend()

    async def both():
        return await asyncio.gather(task("numpy"), task("torch"))

    assert asyncio.run(both()) == ["numpy", "torch"]
    seen = []
    with geru.use("numpy"):
        thread = threading.Thread(target=lambda: seen.append(ambient_backend()))
        thread.start()
        thread.join()
    assert seen == [None]


def test_a_named_backend_never_falls_back_even_when_warm():
    A, x, y = operands()
    for _ in range(3):
        geru.geru(A, x, y)
    with geru.use("torch"), pytest.raises(geru.Unsupported, match="takes torch arrays"):
        geru.geru(A, x, y)
    assert (A == 3).all()


@pytest.mark.parametrize(("name", "error"), [("cutee", ValueError), (3, TypeError), (["numpy"], TypeError)])
def test_bad_names(name, error):
    with pytest.raises(error, match="backend"):
        geru.geru(*operands(), backend=name)
    with pytest.raises(error, match="backend"), geru.use(name):
        pytest.fail("the name was not checked on entry")


def test_an_uninstalled_backend_says_how_to_install_it(monkeypatch):
    points = registry._entry_points
    monkeypatch.setattr(registry, "_entry_points", lambda group: {"numpy": points(group)["numpy"]})
    monkeypatch.setattr(registry, "working", tuple)
    with pytest.raises(geru.BackendUnavailable, match=r"pip install \S*packages/geru-torch \S*packages/geru-cute"):
        geru.geru(*operands(), backend="cute")


class Kernels(Backend):
    """It stands for the kernel backends, and writes nothing."""

    api_version, priority, symbolic_sizes = 1, 99, True
    features = NumpyBackend.features

    def compile(self, problem, config):
        return Compiled(lambda *_: None, str)


@pytest.fixture
def with_kernels(monkeypatch):
    arrays = registry.named("numpy"), registry.named("torch")
    monkeypatch.setattr(registry, "working", lambda: (replace(arrays[0], name="kernels", backend=Kernels()), *arrays))
    forget_calls()
    yield
    forget_calls()


def product(library, device, dtype, n, k, recipe):
    a, x, features = contiguous((n, n), dtype), contiguous((n, k), dtype), frozenset(parse(recipe).features)
    return Problem(library=library, device=Device(device), recipe=recipe, a=a, x=x, y=x, out=a, features=features)


@pytest.mark.parametrize("library", [np, torch])
def test_a_large_k_goes_to_the_matmul_but_a_fold_never_does(with_kernels, library):
    for n, k, is_matmul in [(400, 8, False), (400, 64, True), (40, 64, False), (40, 200, True), (500, 9, False)]:
        A = library.zeros((n, n))
        geru.rank_k(A, library.ones((n, k)), library.ones((n, k)))
        assert A[0, 0] == k * is_matmul
    assert choose(product(library.__name__, "cpu", "float64", 400, 64, "fold"), None).installed.name == "kernels"


@pytest.mark.parametrize(
    ("dtype", "n", "k", "recipe", "expected"),
    [
        ("float64", 8192, 64, "rank_k", False),
        ("float64", 8192, 128, "rank_k relu", False),
        ("float64", 150, 128, "rank_k", False),
        ("bfloat16", 8192, 256, "rank_k", False),
        ("float32", 8192, 256, "rank_k", False),
        ("float64", 8192, 128, "rank_k", True),
    ],
)
def test_where_torch_goes_first_on_a_gpu(dtype, n, k, recipe, expected):
    assert registry.named("torch").backend.goes_first(product("torch", "cuda", dtype, n, k, recipe)) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("name", ["cute", "triton", "cupy"])
def test_without_a_gpu(name):
    assert "no GPU" in geru.backends()[name].reason
    with pytest.raises(geru.BackendUnavailable, match="no GPU"):
        geru.geru(*map(torch.from_numpy, operands()), backend=name)
