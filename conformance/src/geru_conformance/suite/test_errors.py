"""Bad input gets the same error on every backend, names the argument, and changes nothing."""

import numpy as np
from pytest import mark

import geru

pytestmark = [mark.clause("errors"), mark.required]

E = geru.Epilogue()


class ForeignArray:
    __dlpack__ = None


# Each case changes some arguments of a good call on a 2×3 float32 matrix.
UPDATES = {
    "short x": (ValueError, r"^x has shape \(3,\).*\(2,\)", lambda r: {"x": r.random(3)}),
    "long y": (ValueError, r"^y has shape \(4,\).*\(3,\)", lambda r: {"y": r.random(4)}),
    "x of length 1": (ValueError, "^x has shape", lambda r: {"x": r.random(1)}),
    "column vector": (ValueError, r"x\[..., 0\]", lambda r: {"x": r.random((2, 1))}),
    "batch in y alone": (ValueError, "^y has shape", lambda r: {"y": r.random((4, 3))}),
    "1-D A": (ValueError, "^A has shape.*matrix", lambda r: {"A": r.random(3)}),
    "five batch axes": (ValueError, "5 batch axes", lambda r: {"A": r.random((1, 1, 1, 1, 1, 2, 3))}),
    "integer A": (TypeError, "^A has type int32.*float32", lambda r: {"A": r.random((2, 3), "int32")}),
    "integer x": (TypeError, "^x has type int64", lambda r: {"x": r.random(2, "int64")}),
    "list as A": (TypeError, "^A must be.*not list", lambda r: {"A": [[0.0] * 3] * 2}),
    "list as y": (TypeError, "^y must be.*not list", lambda r: {"y": [1.0, 2.0, 3.0]}),
    "another library's array": (TypeError, "^x must be.*from_dlpack.*copy=True", lambda r: {"x": ForeignArray()}),
    "None as x": (TypeError, "^x must be.*NoneType", lambda r: {"x": None}),
    "number as x": (TypeError, "^x must be.*float", lambda r: {"x": 1.0}),
    "text as alpha": (TypeError, "^alpha must be a number", lambda r: {"alpha": "1"}),
    "masked alpha": (TypeError, "^alpha is a masked array", lambda r: {"alpha": np.ma.array(3.0, mask=True)}),
    "masked bias": (TypeError, r"bias\(\) is a masked array", lambda r: {"epilogue": E.bias(np.ma.masked)}),
    "None as beta": (TypeError, "^beta must be a number", lambda r: {"beta": None}),
    "vector as alpha": (ValueError, "^alpha has shape", lambda r: {"alpha": r.random(2)}),
    "complex y": (TypeError, "^y is complex64 but A is float32", lambda r: {"y": r.random(3, "complex64")}),
    "complex alpha": (TypeError, "^alpha is complex", lambda r: {"alpha": 1j}),
    "out of another shape": (ValueError, r"^out has shape.*\(2, 3\)", lambda r: {"out": r.output((3, 2))}),
    "out of another type": (
        TypeError,
        "^out has type float64",
        lambda r: {"out": r.output((2, 3), "float64")},
    ),
    "not an epilogue": (TypeError, "^epilogue must be", lambda r: {"epilogue": "relu"}),
    "bias of wrong shape": (
        ValueError,
        r"bias\(\) has shape",
        lambda r: {"epilogue": E.bias(r.random(2).native)},
    ),
    "complex bias": (TypeError, "real types", lambda r: {"epilogue": E.bias(1j)}),
    "epilogue on complex": (
        TypeError,
        "real types",
        lambda r: {"A": r.random((2, 3), "complex64"), "epilogue": E.relu()},
    ),
    "quantize without out": (ValueError, "needs out", lambda r: {"epilogue": E.quantize()}),
    "quantize to float32": (
        TypeError,
        "quantize writes",
        lambda r: {"epilogue": E.quantize(), "out": r.output((2, 3))},
    ),
    "int8 without quantize": (TypeError, "unless.*quantize", lambda r: {"out": r.output((2, 3), "int8")}),
    "1-D scale": (
        ValueError,
        r"quantize\(\) has shape",
        lambda r: {"epilogue": E.quantize(r.random(3).native), "out": r.output((2, 3), "int8")},
    ),
    "scale with the batch shape": (
        ValueError,
        r"scale\[\.\.\., None, None\].*scale\[None, None\]",
        lambda r: {
            "A": r.random((2, 1, 2, 3)),
            "epilogue": E.quantize(r.random((2, 1)).native),
            "out": r.output((2, 1, 2, 3), "int8"),
        },
    ),
    "totals of wrong shape": (
        ValueError,
        r"reduce\('sum'\) has shape",
        lambda r: {"epilogue": E.reduce("sum", r.output(3).native)},
    ),
    "max of empty rows": (
        ValueError,
        "empty row",
        lambda r: {"A": r.random((2, 0)), "y": r.random(0), "epilogue": E.reduce("max", r.output(2).native)},
    ),
}
# Likewise on a state of shape (4, 2, 3).
STEPS = {
    "1-D decay": (ValueError, "^decay has shape", lambda r: {"decay": r.random(3)}),
    "transposed decay": (ValueError, "^decay has shape", lambda r: {"decay": r.random((3, 2))}),
    "masked decay": (TypeError, "^decay is a masked array", lambda r: {"decay": np.ma.masked}),
    "short probe": (ValueError, "^probe has shape", lambda r: {"probe": r.random(2)}),
    "complex query": (TypeError, "^query is complex", lambda r: {"query": r.random(3, "complex64")}),
    "out without query": (ValueError, "query", lambda r: {"out": r.output((4, 2))}),
    "out of wrong shape": (
        ValueError,
        "^out has shape",
        lambda r: {"query": r.random(3), "out": r.output((4, 3))},
    ),
    "float index": (TypeError, "^index has type float32.*int32", lambda r: {"index": r.random(2)}),
    "list as index": (TypeError, "^index must be", lambda r: {"index": [0, 1]}),
    "2-D index": (ValueError, "^index has shape", lambda r: {"index": r.array([[0]], "int32")}),
    "index without a pool": (
        ValueError,
        "has none",
        lambda r: {"S": r.random((2, 3)), "index": r.array([0], "int32")},
    ),
    "x for the whole pool": (
        ValueError,
        "^x has shape",
        lambda r: {"x": r.random((4, 2)), "index": r.array([0, 1], "int64")},
    ),
}


@mark.parametrize("case", UPDATES)
def test_update(rig, case):
    error, message, change = UPDATES[case]
    good = dict(zip("Axy", rig.operands((2, 3)), strict=True))
    rig.update(*good.values())  # so that a warm path could swallow the error
    arguments = good | change(rig)
    for op in (geru.geru, geru.plan):
        with rig.raises(error, message, *arguments.values()):
            rig.call(op, **arguments)


@mark.parametrize("case", STEPS)
def test_step(rig, case):
    error, message, change = STEPS[case]
    arguments = {"S": rig.random((4, 2, 3)), "x": rig.random(2), "y": rig.random(3)} | change(rig)
    with rig.raises(error, message, *arguments.values()):
        rig.call(geru.step, **arguments)


def test_ger_is_for_real_types(rig):
    operands = rig.operands((2, 3), "complex64")
    with rig.raises(TypeError, "geru.*gerc", *operands):
        rig.call(geru.ger, *operands)


@mark.clause("arrays")
def test_one_library_per_call(rig):
    rig.only(rig.place.library != "numpy", "a second library")
    A, x, y = rig.operands((2, 3))
    with rig.raises(TypeError, "^x is a numpy array", A):
        rig.call(geru.geru, A, x.host, y)


@mark.clause("arrays")
def test_one_device_per_call(rig):
    rig.only(rig.place.library == "torch", "torch")
    A, x, y = rig.operands((2, 3))
    with rig.raises(ValueError, "^y is on", A):
        rig.call(geru.geru, A, x, y.native.to("cpu" if rig.place.kind == "cuda" else "meta"))


@mark.clause("arrays")
def test_read_only_target(rig):
    rig.only(rig.place.library == "numpy", "read-only arrays")
    A, x, y = rig.operands((2, 3))
    x.native.flags.writeable = False
    rig.update(A, x, y)
    A.native.flags.writeable = False
    with rig.raises(ValueError, "read-only", A):
        rig.call(geru.geru, A, x, y)
    assert np.isfinite(A.read()).all()
