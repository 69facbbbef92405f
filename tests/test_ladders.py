"""All that can be checked of the tutorials' rungs with no card. `./dev ladders` checks and times them on one."""

import functools
import re
from pathlib import Path

import pytest
import torch
from pytest import mark

import geru
from asv_bench.suite import cases, products
from tests.plugins import output_of
from tools.ladder_jobs import JOBS, judge, takes
from tools.ladders import LADDERS, rungs_of, wgsl_call

WIDE_STORE = r"st\.global\S*\.v4\.\w32"
#: These rungs are there to show what narrow accesses cost.
NARROW = {"elements", "fragments"}


def rungs_in(language):
    ladders = [name for name in LADDERS if name.startswith(language)]
    return [(job, rung) for name in ladders for job, rungs in rungs_of(name).items() for rung in rungs]


def make_arrays_on(device, monkeypatch):
    def random(*shape, dtype="float32"):
        return torch.randn(shape, dtype=getattr(torch, dtype), device=device)

    for module in (cases, products):
        monkeypatch.setattr(module, "random", random)


def interpret_tritons_rungs():
    make_arrays_on("cpu", pytest.MonkeyPatch())
    for name, rung in rungs_in("triton"):
        assert all(takes(functools.partial(JOBS[name].call, rung), case) for case in JOBS[name].checked)
        print(rung.__name__)


def test_tritons_rungs_are_right_in_its_interpreter():
    script = (
        "import sys; sys.path.append('docs/tutorials'); import tests.test_ladders as t; t.interpret_tritons_rungs()"
    )
    printed = output_of(Path.cwd(), "-c", script, TRITON_INTERPRET="1")
    assert printed.split() == [rung.__name__ for _, rung in rungs_in("triton")]


@mark.parametrize(("job", "peer"), [(job, peer) for job in JOBS for peer in JOBS[job].peers if peer != "addmm_"])
def test_the_separate_calls_do_the_same_job(monkeypatch, job, peer):
    make_arrays_on("cpu", monkeypatch)
    with geru.use("torch"):
        assert all(takes(JOBS[job].peers[peer], case) for case in JOBS[job].checked)


def test_a_rung_that_misses_an_element_or_refuses_everything_is_caught(monkeypatch):
    def misses_one(A, x, y, alpha):
        last = A[-1, -1].item()
        A.addr_(x, y, alpha=alpha)[-1, -1] = last

    def refuses(*arguments):
        raise ValueError("this rung needs other shapes")

    make_arrays_on("cpu", monkeypatch)
    job = JOBS["update"]
    with pytest.raises(AssertionError, match="Mismatched elements: 1 /"):
        judge(functools.partial(job.call, misses_one), job)
    with pytest.raises(ValueError, match="accepted no case"):
        judge(functools.partial(job.call, refuses), job)


def test_cutes_rungs_compile_to_the_instructions_that_their_pages_name(monkeypatch, tmp_path):
    from cute_launch import compiled, describe

    def ptx_of(rung, *arguments):
        (folder := tmp_path / rung.__name__).mkdir()
        compiled(rung, *map(describe, arguments), options=f"--gpu-arch sm_90 --keep-ptx --dump-dir {folder}")
        found[rung.__name__] = next(folder.rglob("*.ptx")).read_text()

    make_arrays_on("meta", monkeypatch)
    found = {}
    for job, rung in rungs_in("cute"):
        JOBS[job].call(functools.partial(ptx_of, rung), **JOBS[job].timed[0].arrays())
    assert {name for name, ptx in found.items() if not re.search(WIDE_STORE, ptx)} == NARROW
    assert {name for name, ptx in found.items() if "mma.sync" in ptx} == {"fragments", "staged"}
    assert {name for name, ptx in found.items() if "bar.sync" in ptx} == {"row_sum", "staged"}


def test_the_cuda_rungs_compile_with_16_byte_stores():
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc
    from ladder_cupy import C_TYPES, SOURCE

    names = [f"{name}<{kind}>" for name in ("vectors", "peeled", "row_sum") for kind in C_TYPES.values()]
    program = nvrtc.createProgram(SOURCE, "ladder.cu", [], [])
    for name in names:
        nvrtc.addNameExpression(program, name)
    nvrtc.compileProgram(program, ["--std=c++17", "-arch=sm_90", f"-I{find_nvidia_header_directory('cudart')}"])
    kernels = nvrtc.getPTX(program).decode().split(".entry")[1:]
    assert [bool(re.search(WIDE_STORE, ptx)) for ptx in kernels] == [True] * len([*names, "step"])


def test_the_wgsl_rung_is_right():
    if reason := geru.backends()["wgpu"].reason:
        pytest.skip(reason)
    ((_, rung),) = rungs_in("wgsl")
    wgsl_call(rung, cases.Update((5, 2568)))
    with pytest.raises(AssertionError, match="Mismatched"):
        wgsl_call(lambda *arguments: None, cases.Update((5, 2568)))
    with pytest.raises(ValueError, match="whole vectors"):
        wgsl_call(rung, cases.Update((5, 2571)))
