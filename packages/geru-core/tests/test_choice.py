import asyncio
import threading

import numpy as np
import pytest
import torch

import geru
from geru._runtime import registry
from geru._runtime.choice import ambient_backend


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


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("name", ["cute", "triton", "cupy"])
def test_without_a_gpu(name):
    assert "no GPU" in geru.backends()[name].reason
    with pytest.raises(geru.BackendUnavailable, match="no GPU"):
        geru.geru(*map(torch.from_numpy, operands()), backend=name)
