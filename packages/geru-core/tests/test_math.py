"""What the kernels compute from primitives, where the array backends have a function of their own."""

import numpy as np
import pytest

import geru
from geru._ir import steps
from geru._ir.lowering import Stored
from geru._numpy.primitives import table
from geru._ops.recipe import lower


def evaluate(recipe, v, *operands):
    """With no derived function taken from the table, and a fused multiply-add."""
    wide = np.float64 if v.dtype == np.float32 else np.longdouble
    program = lower(f"geru {recipe}", (Stored(v.dtype.name),) * 5 + (Stored(v.dtype.name),) * (1 + len(operands)))
    inputs = np.array([0, 0, 0, 0, 1, 0, *operands], v.dtype)
    own = {"input": lambda k, part: inputs[k] if k else v, "fma": lambda p, q, r: (wide(p) * q + r).astype(v.dtype)}
    with np.errstate(all="ignore"):
        return program.main.evaluate(table(v.dtype.name) | own)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tanh_keeps_its_digits_near_zero(dtype):
    v = np.concatenate([np.geomspace(1e-30, 30, 5000), -np.linspace(0.01, 2, 5000)]).astype(dtype)
    np.testing.assert_allclose(evaluate("tanh", v), np.tanh(np.longdouble(v)), rtol=4 * np.finfo(dtype).eps)


def test_a_new_activation_needs_nothing_from_any_backend(monkeypatch):
    monkeypatch.setitem(steps.STEPS, "square", lambda v: v * v)
    A = np.array([[1.0, -2.0]])
    geru.geru(A, np.ones(1), np.ones(2), 2.0, epilogue=geru.Epilogue()._then("square"))
    assert A.tolist() == [[9, 0]]


def test_an_epilogue_prints_as_it_was_built_and_has_a_stable_id():
    e = geru.Epilogue().bias(np.zeros(3)).gelu("tanh").clamp(high=6).reduce("max", np.zeros(2)).quantize(0.5)
    assert repr(e) == (
        "Epilogue().bias(<float64 (3,)>).gelu('tanh').clamp(-inf, 6).reduce('max', out=<float64 (2,)>).quantize(0.5)"
    )
    assert e.id == "bias-gelu_tanh-clamp-reduce_max-quantize"
