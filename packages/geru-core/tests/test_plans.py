import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import geru
from geru._runtime import registry
from tests.kernels import array
from tests.recorder import Recorder


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(2, 3))
        self.update = geru.plan(self.state, torch.ones(2), torch.ones(3), 0.5)

    def forward(self):
        return self.update(self.state, torch.ones(2), torch.ones(3)).sum().item()


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["copy", "pickle"]
)
def test_a_module_that_holds_a_warm_plan(clone):
    layer = Layer()
    assert [layer(), layer(), layer()] == [3, 6, 9]
    twin = clone(layer)
    assert [twin(), twin(), layer()] == [12, 15, 12]


def test_a_pickle_of_format_1():
    """It is of `plan(zeros((2, 3)), x, y, 0.5, op=step, decay=2.0, query=y, config={"block": 16384})`."""
    plan = pickle.loads(Path(__file__).with_name("plan-format-1.pickle").read_bytes())
    assert (plan.backend, plan.config) == ("numpy", {"block": 16384})
    assert plan(np.ones((2, 3)), np.ones(2), np.ones(3), query=np.ones(3)).tolist() == [7.5, 7.5]
    with pytest.raises(ValueError, match="in the plan"):
        plan(np.ones((2, 4)), np.ones(2), np.ones(4), query=np.ones(4))


def test_a_pickle_loads_where_its_backend_cannot_run():
    saved = pickle.dumps(geru.plan(np.zeros((2, 3)), np.ones(2), np.ones(3)))
    restore, (fields,) = pickle.loads(saved).__reduce__()
    plan = restore(fields | {"backend": "elsewhere"})
    with pytest.raises(ValueError, match="unknown backend 'elsewhere'"):
        plan(np.zeros((2, 3)), np.ones(2), np.ones(3))
    with pytest.raises(ValueError, match="format 2"):
        restore(fields | {"format": 2})


@pytest.mark.parametrize(("op", "name"), [(geru.geru, "beta"), (geru.step, "decay")])
def test_a_plan_asks_again_for_scalars_that_were_arrays(op, name):
    A, v, scalars = (
        np.zeros((1, 2, 2)),
        np.ones(2),
        {"alpha": np.ones(1), name: np.ones((1, 1, 1)[: 1 + 2 * (op is geru.step)])},
    )
    plan = geru.plan(A, v, v, op=op, **scalars)
    for omitted in scalars:
        with pytest.raises(ValueError, match=f"^{omitted} is an array in the plan"):
            plan(A, v, v, **{key: value for key, value in scalars.items() if key != omitted})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"op": print}, TypeError, "op must be"),
        ({"gamma": 1}, TypeError, "those of geru.geru"),
        ({"config": {"block": 7}}, ValueError, "not one of"),
    ],
)
def test_bad_requests(options, error, message):
    with pytest.raises(error, match=message):
        geru.plan(np.zeros((2, 2)), np.ones(2), np.ones(2), **options)


def test_a_scale_shaped_like_the_batch_cannot_be_planned():
    A, v, out = np.ones((4, 1, 4, 2)), np.zeros(4), np.zeros((4, 1, 4, 2), np.int8)
    scale = 1 / np.arange(1.0, 5)[:, None]
    with pytest.raises(ValueError, match=r"scale\[\.\.\., None, None\].*each row"):
        geru.plan(A, v, v[:2], out=out, epilogue=geru.Epilogue().quantize(scale))
    epilogue = geru.Epilogue().quantize(scale[None, None])
    geru.plan(A, v, v[:2], out=out, epilogue=epilogue)(A, v, v[:2], out=out, epilogue=epilogue)
    assert (out[..., 0] == [1, 2, 3, 4]).all()


def test_a_plan_prints_its_formula_and_choices(monkeypatch):
    monkeypatch.setattr(registry, "working", lambda: (registry.Installed("recorder", "1", Recorder()),))
    plan = geru.plan(array(4096, 7), array(4096), array(7), 0.5, epilogue=geru.Epilogue().relu())
    assert str(plan) == (
        "geru: beta*A + alpha * x yᵀ → relu, in float32, for numpy arrays on cpu\n"
        "  A        float32 (4096, 7) with strides (7, 1)\n"
        "  x        float32 (4096,) with strides (1,)\n"
        "  y        float32 (7,) with strides (1,)\n"
        "  alpha    0.5\n"
        "  beta     1.0\n"
        "  backend  recorder, as it has the highest priority of those that take the call\n"
        "  config   family=ger, kernel=scalar, threads=128, rows_per_thread=1 (its best guess)\n"
        "  kernel   112 blocks of ger, flat, on float32, 128×1 threads, 2×1 elements each"
    )


def test_a_plan_takes_no_backend():
    operands = np.zeros((2, 2)), np.ones(2), np.ones(2)
    for op in (geru.geru, geru.step):
        with pytest.raises(TypeError, match="backend"):
            geru.plan(*operands, op=op)(*operands, backend="numpy")


def test_a_pickle_whose_config_is_no_longer_offered_runs_with_the_default(monkeypatch):
    installed = registry.Installed("recorder", "1", Recorder())
    monkeypatch.setattr(registry, "working", lambda: (installed,))
    monkeypatch.setattr("geru._api.planned.named", lambda *_: installed)
    A, x = array(64, 64), array(64)
    plan = geru.plan(A, x, x)
    plan(A, x, x)
    plan._calls.config = {"walk": "tiles", "threads": 256, "unroll": 2}
    pickled = pickle.dumps(plan)
    assert b"unroll" in pickled
    pickle.loads(pickled)(A, x, x)
    by_default, from_the_pickle = installed.backend.launches
    assert from_the_pickle == by_default
