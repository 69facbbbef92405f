"""The pytest plugin behind the suite. Its settings come through the environment, which workers inherit."""

import json
import os
import re
import zlib
from collections.abc import Generator
from typing import Any

import pytest
from hypothesis import HealthCheck, Phase, settings

import geru
from geru_conformance._places import place_named
from geru_conformance._rig import SETTINGS, Rig


def _settings() -> dict[str, Any]:
    return json.loads(os.environ[SETTINGS])


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "clause(name): the clause of docs/spec.md that the test checks")
    config.addinivalue_line("markers", "required: no backend may refuse it")
    config.addinivalue_line("markers", "refusable: even a strict run lets a backend refuse it")
    config.addinivalue_line("markers", "slow: it needs gigabytes, a new process or a compiler, and --quick skips it")
    config.addinivalue_line("markers", "edges: edges and views, worth running under a sanitizer")
    config.addinivalue_line("markers", "layouts: small updates, which also run with the configs that large ones get")
    config.addinivalue_line("markers", "xdist_group(name): tests that must not run at the same time")
    # On a GPU every example may compile a kernel, and shrinking would compile hundreds.
    on_host = all(name in ("numpy", "torch-cpu") for name in _settings()["places"]) and not _settings()["quick"]
    settings.register_profile(
        "conformance",
        max_examples=60 if on_host else 8,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink] if on_host else [Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("conformance")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    metafunc.parametrize("rig", _settings()["places"], indirect=True)
    if metafunc.definition.get_closest_marker("layouts"):
        metafunc.parametrize("config_number", [0, 1], ids=["default", "another config"], indirect=True)
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(*_settings()["seeds"]))


@pytest.fixture
def config_number(request: pytest.FixtureRequest) -> int:
    """A test's cases take the second and the third config by chance, but alike in every place."""
    if not getattr(request, "param", 0):
        return 0
    case = request.node.name.replace(request.node.callspec.params["rig"], "")
    return 1 + zlib.crc32(case.encode()) % 2


@pytest.fixture
def rig(request: pytest.FixtureRequest, config_number: int) -> Rig:
    marked, chosen = request.node.get_closest_marker, _settings()
    may_refuse = bool(marked("refusable")) or not (marked("required") or chosen["strict"])
    place = place_named(request.param)
    if not chosen["tight"]:
        return Rig(chosen["backend"], place, may_refuse, config_number)
    place.stop_caching()
    return Rig(chosen["backend"], place, may_refuse, config_number, guard_bytes=0)


@pytest.fixture
def on_the_backend(rig: Rig) -> Generator[None, None, None]:
    """For the members of a `Deferred`, which take no `backend`."""
    with geru.use(rig.backend):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    chosen = _settings()
    expected, fuzzing = set(chosen["expected_failures"]), bool(range(*chosen["seeds"]))
    items[:] = [item for item in items if item.name.startswith("test_fuzz") == fuzzing]
    for item in items:
        clause = next(item.iter_markers("clause")).args[0]
        item.user_properties += [("clause", clause), ("test", item.name)]
        if names := expected & {item.name, item.name.partition("[")[0]}:
            item.add_marker(pytest.mark.xfail(strict=True, reason=f"{min(names)} is listed as an expected failure"))
        if chosen["quick"] and item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(reason="slow, and this run is --quick"))
    if unknown := expected - {name for item in items for name in (item.name, item.name.partition("[")[0])}:
        raise pytest.UsageError(f"these expected failures are not tests: {', '.join(sorted(unknown))}")
    clauses = {str(dict(item.user_properties)["clause"]) for item in items}
    if unknown := set(chosen["clauses"]) - clauses:
        raise pytest.UsageError(f"there is no clause {min(unknown)!r}; the clauses are {', '.join(sorted(clauses))}")
    if chosen["clauses"]:
        items[:] = [item for item in items if dict(item.user_properties)["clause"] in chosen["clauses"]]
    items.sort(key=lambda item: _order(item, chosen["places"]))


def _order(item: Any, places: list[str]) -> int:
    """Slow tests go first, or workers would idle at the end. Then a place at a time, as the next reuses its kernels."""
    return -1 if item.get_closest_marker("slow") else places.index(item.callspec.params["rig"])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Function) -> Generator[None, None, None]:
    rig: Any = item.funcargs["rig"]
    try:
        yield
    except geru.Unsupported as refusal:
        if not rig.may_refuse:
            raise
        rig.refusals.append(str(refusal))
    for reason in rig.refusals:
        if not re.search(_settings()["reasons"], reason):
            pytest.fail(f"this backend is meant to run the call: {reason}")
    if rig.refusals:
        item.user_properties.append(("refused", rig.refusals[0]))
