import dataclasses
import json
import logging
import platform
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import geru
from geru._base import disk
from geru._runtime import dispatch, registry, tuned
from geru.plugin import cached
from tests.plugins import install, python

TUNE = "import geru, numpy as np; geru.tune(np.zeros((200, 300)), np.ones(200), np.ones(300), progress=False)"


@pytest.fixture(autouse=True)
def core_alone(own_caches, monkeypatch):
    monkeypatch.setenv("GERU_BACKEND", "numpy")


def operands(m=200, n=300):
    return np.zeros((m, n)), np.ones(m), np.ones(n)


def write_format_1(name="any-name", **changes):
    """Spelled out, as users keep such files across releases."""
    record = {
        "format": 1,
        "card": registry.adapter_named("numpy").device_name(None),
        "bucket": "geru float64,float64,float64,float64 1x256x512 rows aligned",
        "backend": "numpy",
        "fingerprint": f"{geru.backends()['numpy'].version} numpy {np.__version__}",
        "config": {"block": 16384},
        "seconds_per_element": 1e-9,
    }
    tuned.folder().mkdir(exist_ok=True)
    (tuned.folder() / f"{name}.json").write_text(json.dumps(record | changes))


def test_a_stored_result_serves_its_bucket_alone():
    write_format_1()
    assert geru.plan(*operands(130, 400)).config == {"block": 16384}
    assert geru.plan(*operands(130, 600)).config == {"block": 1 << 17}


@pytest.mark.parametrize(
    "change",
    [
        {"format": 2},
        {"card": "another card"},
        {"fingerprint": "older"},
        {"config": {"block": -1}},
        {"config": None},
        {"bucket": ["x"]},
        {"seconds_per_element": "fast"},
        {"seconds_per_element": 10**400},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_foreign_result_is_ignored(change):
    write_format_1(**change)
    assert geru.plan(*operands()).config == {"block": 1 << 17}


@pytest.mark.parametrize("damage", [b"", b'{"format": 1', b"\xff\xfe\x00", b"[]", b"[" * 100_000], ids=len)
def test_a_damaged_file_is_ignored(damage):
    write_format_1()
    (tuned.folder() / "damaged.json").write_bytes(damage)
    (tuned.folder() / "folder.json").mkdir()
    assert geru.plan(*operands()).config == {"block": 16384}


def test_tuning_reaches_calls_that_were_already_warm(monkeypatch, caplog):
    from geru._api import tune

    for _ in range(3):
        geru.geru(*operands())
    race = tune._race
    rigged = lambda *a: [(choice, choice.config["block"]) for choice, _ in race(*a)]  # noqa: E731
    monkeypatch.setattr(tune, "_race", rigged)
    assert geru.tune(*operands(), progress=False).config == {"block": 16384}
    caplog.set_level(logging.DEBUG, "geru")
    geru.geru(*operands())
    assert "chose numpy {'block': 16384}" in caplog.text


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GERU_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(RuntimeWarning, match="GERU_CACHE_DIR"):
        geru.tune(*operands(), progress=False)
    assert cached("key", lambda: b"code") == b"code"


def test_many_processes_tune_at_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert [done.stderr for done in pool.map(lambda _: python(tmp_path, "-c", TUNE), range(4))] == [""] * 4
    (file,) = tuned.folder().iterdir()
    assert geru.plan(*operands()).config == json.loads(file.read_text())["config"]


def test_a_kernel_is_made_once_and_again_if_damaged(caplog):
    caplog.set_level(logging.DEBUG, "geru")
    assert [cached("key", lambda v=value: v) for value in (b"first", b"second")] == [b"first", b"first"]
    assert "disk cache hit" in caplog.text
    (file,) = disk.kernel_folder().iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert cached("key", lambda: b"third") == b"third"


def test_the_cache_of_calls_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "_KEYS", 10)
    monkeypatch.setattr(dispatch, "_ENTRIES", 3)
    monkeypatch.setattr(dispatch, "direct_calls", calls := dispatch.Dispatcher(dispatch.choose))
    monkeypatch.setattr(registry.named("numpy").backend, "symbolic_sizes", False)
    for n in range(1, 30):
        for dtype in ("float16", "float32", "float64", "complex64"):
            geru.geru(np.zeros((2, n), complex), np.zeros(2, dtype), np.zeros(n), backend="numpy")
    assert [len(entries) for entries in calls._entries.values()] == [3] * 10


@pytest.mark.parametrize(
    ("seconds", "chosen"),
    [({"second": 1}, "numpy"), ({"numpy": 2, "second": 1}, "second"), ({"numpy": 1, "second": 0.995}, "numpy")],
    ids=["tuned alone", "faster", "a tie"],
)
def test_a_backend_goes_first_only_by_beating_another(tmp_path, seconds, chosen):
    source = "from geru._numpy.backend import NumpyBackend\nclass Second(NumpyBackend):\n    priority = 99\n"
    install(tmp_path, "second", source, second="Second")
    for name, time in seconds.items():
        version = geru.backends()["numpy"].version if name == "numpy" else "1.2"
        write_format_1(name, backend=name, fingerprint=f"{version} numpy {np.__version__}", seconds_per_element=time)
    script = """
import geru, geru._numpy.backend, numpy as np
geru._numpy.backend.NumpyBackend.priority = 100
operands = np.zeros((200, 300)), np.ones(200), np.ones(300)
print(geru.plan(*operands).backend, geru.plan(*operands, backend="second").config["block"])
"""
    assert python(tmp_path, "-c", script, GERU_BACKEND="").stdout == f"{chosen} 16384\n"


def test_tuning_a_view_of_much_memory_takes_about_as_much_again():
    data = np.zeros((256, 20_000), np.float32)
    geru.tune(*operands(2, 2), progress=False)  # so that its imports are not counted
    tracemalloc.start()
    try:
        geru.tune(np.zeros((256, 256), np.float32), data[:, 0], np.ones(256, np.float32), progress=False)
        assert tracemalloc.get_traced_memory()[1] < 3 * data.nbytes
    finally:
        tracemalloc.stop()


def test_the_fingerprint_covers_a_backends_subfolders(tmp_path):
    source = """
from geru.toolkit import KernelBackend
class Mine(KernelBackend):
    families, kernel, toolchain = (), None, lambda self: "mine"
"""
    (tmp_path / "mine" / "kernels").mkdir(parents=True)
    (tmp_path / "mine" / "__init__.py").write_text(source)
    found = []
    for text in ("one", "one", "two"):
        (tmp_path / "mine" / "kernels" / "tile.cu").write_text(text)
        found.append(python(tmp_path, "-c", "import mine; print(mine.Mine().fingerprint())").stdout)
    assert found[0] == found[1] != found[2]


def test_tuning_files_of_format_1_open_whole_and_are_used(monkeypatch):
    shutil.copytree(Path(__file__).with_name("tuning-format-1"), tuned.folder())
    stored = [json.loads(path.read_text()) for path in sorted(tuned.folder().iterdir())]
    opened = [record for versions in tuned.records(tuned.folder()).values() for record in versions.values()]
    assert [{"format": 1} | dataclasses.asdict(record) for record in opened] == stored

    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(np, "__version__", "2.4.6")
    # A result holds for the version that was timed, as it does for that version's NumPy.
    fingerprint = tuned._fingerprint
    monkeypatch.setattr(
        tuned, "_fingerprint", lambda backend: fingerprint(dataclasses.replace(backend, version="0.1.0"))
    )
    A, v = np.zeros((32, 64, 64), np.complex64).mT, np.ones((32, 64), np.complex64)
    assert geru.plan(A, v, v, backend="numpy").config == {"block": 16384}
