"""Odd cards, other systems, and forks."""

import functools
import importlib.util
import json
import os
import shlex
import tomllib
from importlib.metadata import Distribution
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pynvml
import pytest
from packaging.requirements import Requirement

import geru
from geru._api.cli import main
from geru._runtime import cards
from geru._runtime.remedies import install_command
from tests.plugins import install, python


@pytest.fixture
def three_cards(monkeypatch):
    """The first is denied, and the name of the second is not UTF-8."""
    denied = pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
    answers = {
        "nvmlInit": [None],
        "nvmlShutdown": [None],
        "nvmlDeviceGetCount": [3],
        "nvmlDeviceGetHandleByIndex": [denied, 1, 2],
        "nvmlDeviceGetName": [UnicodeDecodeError("utf-8", b"\xf8", 0, 1, "invalid start byte"), "NVIDIA L4"],
        "nvmlSystemGetDriverVersion": ["535.104"],
        "nvmlSystemGetCudaDriverVersion": [12020],
    }
    for name, results in answers.items():
        monkeypatch.setattr(pynvml, name, Mock(side_effect=results))
    monkeypatch.setattr(cards, "nvidia_driver", functools.cache(cards.nvidia_driver.__wrapped__))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_one_bad_card_hides_no_other_and_info_names_the_driver_needed(three_cards, capsys):
    main(["info"])
    said = capsys.readouterr().out
    assert "cards: an NVIDIA card, NVIDIA L4\ndriver: 535.104, for CUDA 12.2\n" in said
    assert "driver 580" in said
    assert cards.nvidia_driver().cuda == 12
    assert geru.backends()["cupy"].available


def test_cards_that_are_hidden(three_cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES" in geru.backends()["cupy"].reason


@pytest.mark.parametrize(
    ("system", "missing"),
    [("darwin", ("nvidia-cutlass-dsl", "triton", "cupy-cuda", "cuda-toolkit")), ("win32", ("triton",))],
)
def test_no_package_asks_for_what_a_system_lacks(system, missing):
    for path in Path("packages").glob("*/pyproject.toml"):
        project = tomllib.loads(path.read_text())["project"]
        for text in sum(project.get("optional-dependencies", {}).values(), project["dependencies"]):
            wanted = Requirement(text)
            assert not wanted.name.startswith(missing) or not wanted.marker.evaluate({"sys_platform": system})


def test_geru_triton_leaves_the_choice_of_triton_to_torch():
    needs = tomllib.loads(Path("packages/geru-triton/pyproject.toml").read_text())["project"]["dependencies"]
    assert "triton" not in {Requirement(text).name for text in needs}


def test_a_remedy_names_folders_that_exist():
    _, _, *folders = shlex.split(install_command("cute"))
    assert [(Path(folder) / "pyproject.toml").exists() for folder in folders] == [True, True]


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        (None, "in a clone of geru, pip install ./packages/geru-torch"),
        (
            {"url": "https://example.org/geru", "vcs_info": {"commit_id": "abc"}},
            "pip install 'geru-torch @ git+https://example.org/geru@abc#subdirectory=packages/geru-torch'",
        ),
    ],
    ids=["a wheel", "a git URL"],
)
def test_a_remedy_follows_where_core_came_from(monkeypatch, origin, command):
    monkeypatch.setattr(
        Distribution, "from_name", lambda name: Mock(read_text=lambda file: origin and json.dumps(origin))
    )
    assert install_command("torch") == command


FORK = """
import os, signal, threading, numpy as np, geru, slow
operands = np.zeros((2, 2)), np.ones(2), np.ones(2)
threading.Thread(target=lambda: geru.geru(*operands, backend="slow")).start()
slow.entered.wait()
if os.fork() == 0:
    signal.alarm(20)
    os._exit(int(geru.geru(np.zeros((3, 3)), np.ones(3), np.ones(3), backend="slow").sum()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
SLOW = """
import threading, time
from geru._numpy.backend import NumpyBackend
entered, compiler = threading.Event(), threading.Lock()
class Slow(NumpyBackend):
    def compile(self, problem, config):
        with compiler:
            entered.set()
            time.sleep(0.3)
        return super().compile(problem, config)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles(tmp_path):
    install(tmp_path, "slow", SLOW, slow="Slow")
    assert python(tmp_path, "-c", FORK).stdout == "9\n"


def test_a_bad_log_level_is_a_warning(tmp_path):
    done = python(tmp_path, "-c", "import geru", GERU_LOG="loud")
    assert (done.returncode, "GERU_LOG=loud is not a level" in done.stderr) == (0, True)


@pytest.mark.parametrize(
    ("recipe", "count"), [("nonsense", 6), ("geru nonsense", 6), ("step index probe", 8), ("geru", 5)]
)
def test_replay_takes_only_real_calls(recipe, count):
    A, v = np.zeros((2, 2)), np.ones(2)
    with pytest.raises(ValueError, match=recipe):
        geru.plugin.replay(recipe, [A, v, v, 1.0, 1.0, None, v, v][:count], None)
    assert not A.any()


@pytest.mark.parametrize(
    ("of_torch", "of_driver", "extra"),
    [("13.2", 12, "cu13"), ("12.8", 13, "cu12"), (None, 12, "cu12"), (None, 13, "cu13"), (None, 0, "cu13")],
)
def test_the_remedy_for_cupy_follows_torch_and_then_the_driver(monkeypatch, tmp_path, of_torch, of_driver, extra):
    (tmp_path / "version.py").write_text(f"cuda = {of_torch!r}")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: Mock(origin=str(tmp_path / "__init__.py")))
    monkeypatch.setattr(cards, "nvidia_driver", lambda: cards.Driver(cuda=of_driver))
    assert shlex.split(install_command("cupy"))[-1].endswith(f"geru-cupy[{extra}]")
