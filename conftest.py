import gc

import pytest

# At its usual pace the collector takes a seventh of the time of the tests that use torch.compile.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def own_caches(tmp_path_factory, monkeypatch):
    """No test sees the user's tuning results or settings."""
    monkeypatch.setenv("GERU_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("GERU_BACKEND", raising=False)


@pytest.fixture
def shared_kernels(own_caches, tmp_path_factory, monkeypatch):
    """For tests that tune nothing. Each process that they start would take seconds to compile numba's driver."""
    monkeypatch.setenv("GERU_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "shared"))
