"""What kernels do for drivers unlike CI's: with no subgroups, flushed subnormal numbers or wrong float16."""

import jinja2
import numpy as np
import pytest

import geru
from geru_conformance._rig import Rig
from geru_wgpu import _templates
from geru_wgpu._place import WgpuPlace

FLUSHING = """
fn flushed(v: f32) -> f32 { return from_bits(bits_of(v) & select(~0u, SIGN, (bits_of(v) & INFINITY) == 0)); }
fn op_add(p: f32, q: f32) -> f32 { return flushed(flushed(p) + flushed(q)); }
fn op_sub(p: f32, q: f32) -> f32 { return flushed(flushed(p) - flushed(q)); }
fn op_mul(p: f32, q: f32) -> f32 { return flushed(flushed(p) * flushed(q)); }
fn finite_div(p: f32, q: f32) -> f32 { return flushed(flushed(p) / flushed(q)); }
fn op_fma(p: f32, q: f32, r: f32) -> f32 { return flushed(fma(flushed(p), flushed(q), flushed(r))); }
"""


@pytest.fixture
def flushing(rig_on, monkeypatch):
    """Gives a rig on a device whose arithmetic flushes, which geru is told of or not."""
    usual = _templates.environment()
    loader = jinja2.ChoiceLoader([jinja2.DictLoader({"hardware.wgsl": FLUSHING}), usual.loader])

    def make(is_known):
        rig = rig_on(f"flushing, known: {is_known}")
        gpu = rig.place._gpu
        gpu.quirks = gpu.quirks._replace(keeps_subnormals=not is_known, converts_float16=False)
        if not hasattr(gpu, "templates"):
            gpu.templates = usual.overlay(loader=loader, cache_size=50)
        monkeypatch.setattr(_templates, "environment", lambda: gpu.templates)
        return rig

    return make


def test_subnormal_inputs_count_only_because_of_the_careful_way(flushing):
    for is_known in (False, True):
        rig = flushing(is_known)
        A = rig.array(np.zeros((1, 4)))
        rig.call(geru.geru, A, rig.array([2.0**-130]), rig.array([2.0**10] * 4), 2.0**10)
        assert A.read().tolist() == [[2.0**-110 * is_known] * 4]


def test_the_careful_way_is_ieee_arithmetic(flushing):
    """A subnormal alpha sends every thread that way, and with zeros in x and y the update is `beta * A`."""
    rig, generator = flushing(True), np.random.default_rng(0)
    values = generator.integers(0, 2**32, 4088, np.uint32).view(np.float32)
    values = np.append(values, np.float32([0, np.inf, -np.inf, np.nan, 2.0**-149, 3 * 2.0**-149, 2.0**-126, 3e38]))
    x, y = rig.array([0]), rig.array(np.zeros(4096))
    for beta in np.float32([1, -0.5, 2.0**-140, 2.0**100, np.inf]):
        A = rig.array([values])
        rig.call(geru.geru, A, x, y, 2.0**-140, beta=beta)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(A.read()[0], beta * values)


def test_subnormal_keys_in_a_step(flushing):
    rig = flushing(True)
    small = rig.array(np.arange(1, 9) * 2.0**-140)
    rig.step(rig.random((4, 8), scale=2.0**100), rig.random(4), rig.random(8), probe=small, query=small, gate=2.0**20)


def test_a_scan_keeps_a_subnormal_state_from_token_to_token(flushing):
    """Only the first token reads a subnormal number."""
    rig = flushing(True)
    S = rig.array([[0]])
    rig.call(geru.scan, S, rig.array([[2.0**-140], [0], [0]]), rig.array([1]))
    assert S.read().tolist() == [[2.0**-140]]


def test_float16_by_its_bits(flushing):
    rig = flushing(True)
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x, y = rig.array([0], "float16"), rig.array(np.zeros(2**16), "float16")
    for beta in [1, 1.5, 0.5, 1 + 2**-11]:
        A = rig.array([every], "float16")
        rig.call(geru.geru, A, x, y, 0.0, beta=beta)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(A.read()[0], (every.astype(np.float32) * np.float32(beta)).astype(np.float16))


@pytest.mark.parametrize("columns", [16, 128])
def test_a_sum_has_the_same_bits_with_and_without_subgroups(rig_on, columns):
    rigs = rig_on("standard"), Rig("wgpu", WgpuPlace(), may_refuse=False)
    if rigs[1].place._gpu.quirks.subgroup_threads < columns // 4:
        pytest.skip("this driver's subgroups are too small for such rows")
    generator, outputs = np.random.default_rng(0), []
    values = [generator.standard_normal(shape) for shape in [(64, columns), 64, columns]]
    for rig, has_subgroups in zip(rigs, (False, True), strict=True):
        (S, x, y), out = map(rig.array, values), rig.output(64)
        rig.step(S, x, y, query=y, out=out)
        plan = rig.call(geru.plan, S, x, y, query=y, out=out, op=geru.step)
        assert ("subgroupShuffleXor" in plan.source()) == has_subgroups
        outputs.append(out.read().tobytes())
    assert outputs[0] == outputs[1]
