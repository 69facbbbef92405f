"""The calls of an atlas, drawn from a seed."""

import math
from dataclasses import replace
from random import Random
from typing import Any, TypeVar

import numpy as np

from asv_bench.suite.operands import DENSE, Layout, Shape
from asv_bench.suite.ordinary import Call, StepCall, UpdateCall
from asv_bench.suite.table import EXAMPLES

Choice = TypeVar("Choice")

#: A matrix, with its batch, is drawn at one to two times this size, and its axes are then rounded up.
MIN_BYTES = 128 << 20

# Each table gives the weight of each choice.
OPERATIONS = {"geru": 42, "gerc": 4, "syr": 3, "her": 2, "rank_k": 7, "step": 36, "scan": 6}
REAL_TYPES = {"bfloat16": 25, "float16": 12, "float32": 35, "float64": 10}
COMPLEX_TYPES = {"complex64": 9, "complex128": 6}
FORMS = {"tiny": 20, "middling": 35, "large": 22, "narrow": 15, "long rows": 8}
EPILOGUES: dict[tuple[str, ...], int] = {
    (): 22,
    ("bias", "relu"): 2,
    ("scale", "bias", "silu"): 1,
    ("bias", "gelu"): 1,
    ("residual",): 4,
    ("sum",): 4,
    ("residual", "mean"): 1,
    ("bias", "max"): 1,
    ("quantize",): 1,
}


def draw(seed: int, count: int) -> list[Call]:
    """The examples, and then random calls. A greater count gives the same calls, and more after them."""
    random = Random(seed)
    return [*EXAMPLES, *(_call(random) for _ in range(count - len(EXAMPLES)))][:count]


def _pick(random: Random, weights: dict[Choice, int]) -> Choice:
    return random.choices(list(weights), list(weights.values()))[0]


def _call(random: Random) -> Call:
    op = _pick(random, OPERATIONS)
    dtype = _pick(random, COMPLEX_TYPES if op in ("gerc", "her") else REAL_TYPES | COMPLEX_TYPES)
    shape = _shape(random, op, math.ceil(MIN_BYTES * random.uniform(1, 2) / np.dtype(dtype).itemsize))
    layout = _matrix_layout(random, shape)
    common: dict[str, Any] = {"op": op, "shape": shape, "dtype": dtype, "layout": layout}
    common["x"] = _vector_layout(random, op, layout)
    if op not in ("syr", "her"):
        common |= {"y": _vector_layout(random, op, layout), "shares_y": len(shape) > 2 and random.random() < 0.1}
    if dtype == "float32" and random.random() < 0.3:
        common["vectors"] = "bfloat16"
    return _step(random, StepCall(**common)) if op in ("step", "scan") else _update(random, UpdateCall(**common))


def _length(random: Random, low: int, high: int) -> int:
    """Spread evenly on a logarithmic scale, and then made odd or round."""
    return _odd_or_round(random, int(low * (high / low) ** random.random()))


def _odd_or_round(random: Random, length: int) -> int:
    """The same length or a little more: mostly odd, and otherwise a multiple of 4 or, if it is longer, of 16."""
    unit = 4 if length <= 16 else 16
    return length | 1 if random.random() < 0.7 else math.ceil(length / unit) * unit


def _shape(random: Random, op: str, elements: int) -> Shape:
    """It has at least so many elements. A scan is of a batch of states, and a symmetric matrix is square."""
    is_square = op in ("syr", "her")
    forms = ["tiny", "middling"] if op == "scan" else ["tiny", "middling", "large"] if is_square else list(FORMS)
    form = _pick(random, {form: FORMS[form] for form in forms})
    if form in ("tiny", "middling"):
        low, high = (3, 16) if form == "tiny" else (17, 1000)
        m = _length(random, low, high)
        n = m if is_square or random.random() < 0.3 else _length(random, low, high)
        heads = random.choice([(), (), (3,), (8,)])
        return _odd_or_round(random, math.ceil(elements / (m * n * math.prod(heads)))), *heads, m, n
    side = math.isqrt(elements) + 1
    if is_square:
        return (_odd_or_round(random, side),) * 2
    low, high = {"large": (side // 2, side * 2), "narrow": (3, 128), "long rows": (4, 64)}[form]
    drawn = _length(random, low, high)
    other = _odd_or_round(random, math.ceil(elements / drawn))
    return (other, drawn) if form == "narrow" else (drawn, other)


def _matrix_layout(random: Random, shape: Shape) -> Layout:
    orders: dict[Any, int] = {"row": 55, "column": 30, "batch": 15 if len(shape) > 2 else 0}
    order = _pick(random, orders)
    line = shape[{"row": -1, "column": -2, "batch": -3}[order]]
    padding = random.choice([gap for gap in (1, 3, 4, 8, 32) if gap < line]) if random.random() < 0.25 else 0
    return Layout(order, padding, offset=random.choice([1, 2, 3, 5]) if random.random() < 0.15 else 0)


def _vector_layout(random: Random, op: str, matrix: Layout) -> Layout:
    """The vectors of a matrix whose batch is innermost often lie that way too."""
    layouts = {DENSE: 16, Layout(stride=2): 1, Layout(stride=3): 1, Layout(offset=1): 2}
    if matrix.order == "batch":
        layouts[Layout("batch")] = 16
    if op == "rank_k":
        layouts[Layout("column")] = 10
    return _pick(random, layouts)


def _update(random: Random, call: UpdateCall) -> UpdateCall:
    has_alphas = len(call.shape) > 2 and random.random() < 0.2
    call = replace(call, beta=_pick(random, {1.0: 4, 0.75: 1}), has_alphas=has_alphas)
    if call.is_symmetric:
        return call
    epilogue = _pick(random, EPILOGUES) if call.dtype in REAL_TYPES else ()
    has_out = "quantize" in epilogue or random.random() < 0.25
    return replace(
        call,
        k=random.choice([2, 3, 4, 5, 8]) if call.op == "rank_k" else 1,
        out=_matrix_layout(random, call.shape) if has_out else None,
        epilogue=epilogue,
        residual=_matrix_layout(random, call.shape) if "residual" in epilogue else DENSE,
    )


def _step(random: Random, call: StepCall) -> StepCall:
    is_batched, has_query = len(call.shape) > 2, random.random() < 0.8
    decays: dict[Any, int] = {"": 4, "matrix": 10, "row": 2, "column": 3, "element": 1 if is_batched else 0}
    probes: dict[Any, int] = {"": 4, "y": 5, "own": 1}
    return replace(
        call,
        tokens=random.choice([2, 3, 4]) if call.op == "scan" else 1,
        decay=_pick(random, decays),
        probe=_pick(random, probes),
        has_query=has_query,
        has_skip_and_gate=has_query and random.random() < 0.15,
        has_index=is_batched and call.layout.order != "batch" and random.random() < 0.2,
        is_lazy=call.dtype in REAL_TYPES and random.random() < 0.3,
    )
