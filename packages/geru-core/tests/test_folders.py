"""The cache folder, as people set it."""

import os
import pwd
import stat

import numpy as np
import pytest

import geru
from geru._base import disk
from geru._runtime import tuned
from geru.plugin import cached


def tune():
    return geru.tune(np.zeros((8, 8)), np.ones(8), np.ones(8), progress=False, backend="numpy")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GERU_CACHE_DIR", "~/gc")
    monkeypatch.chdir(tmp_path)
    cached("key", lambda: b"code")
    assert [path.relative_to(tmp_path).parts[:2] for path in tmp_path.rglob("*.bin")] == [("home", "gc")]


def test_a_user_with_no_home(tmp_path, monkeypatch):
    for name in ("HOME", "GERU_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert cached("key", lambda: b"code") == b"code"
    with pytest.warns(RuntimeWarning, match="GERU_CACHE_DIR"):
        tune()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_files_follow_the_umask(umask, mode):
    before = os.umask(umask)
    try:
        cached("key", lambda: b"code")
        tune()
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in disk.folder("").glob("*/*")] == [mode, mode]


@pytest.mark.parametrize("kind", ["a terabyte", "a pipe"])
def test_files_that_could_not_be_read_to_the_end(kind):
    cached("key", lambda: b"old")
    tuned.folder().mkdir()
    for path in (*disk.kernel_folder().iterdir(), tuned.folder() / "result.json"):
        path.unlink(missing_ok=True)
        if kind == "a pipe":
            os.mkfifo(path)
        else:
            path.touch()
            os.truncate(path, 1 << 40)  # a hole, which takes no room
    assert geru.geru(np.zeros((1, 77)), np.ones(1), np.ones(77)).sum() == 77
    assert not tuned.records(tuned.folder())
    assert cached("key", lambda: b"new") == b"new"
