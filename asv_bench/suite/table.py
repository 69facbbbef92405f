"""The one table of benchmark cases."""

from typing import Any

from .cases import Case, Fused, Step, Update
from .layers import DeltaRule, Mamba
from .operands import Layout
from .ordinary import Call, StepCall, UpdateCall
from .products import RankK
from .tokens import Tokens

_SQUARE = {
    "float16": 16384,
    "bfloat16": 16384,
    "float32": 16384,
    "float64": 16384,
    "complex64": 16384,
    "complex128": 8192,
}
#: For the types of the matrix and of the factors, the values of k.
_RANKS = {
    ("bfloat16", ""): (2, 16, 32, 64, 128),
    ("float32", "bfloat16"): (2, 16, 32, 64, 128),
    ("float32", ""): (2, 16, 32, 64),
    ("float64", ""): (2, 16, 32, 64),
}
#: These show from which k on a matmul is better.
_WIDE_PRODUCTS = (("bfloat16", 256), ("float32", 128), ("float32", 256), ("float64", 128))

CASES: list[Case] = [
    *(Update((n, n), dtype, layout) for dtype, n in _SQUARE.items() for layout in ("row", "column")),
    Update((8192, 8192), layout="column"),
    Update((4096, 4096)),
    Update((1024, 1024)),
    Update((64, 64)),
    *(Update((8191, 8193), dtype) for dtype in ("bfloat16", "float32", "complex64")),
    *(Update((8191, 8191), dtype, "view") for dtype in ("bfloat16", "float32")),
    Update((1 << 23, 7)),
    Update((1 << 22, 16)),
    Update((8, 1 << 23)),
    Update((4096, 128, 128), "bfloat16"),
    Update((1 << 20, 8, 8)),
    *(Fused((8192, 8192), dtype) for dtype in ("float32", "bfloat16")),
    *(Fused((8192, 8192), dtype, chain="bias, gelu, max, fp8") for dtype in ("float32", "bfloat16")),
    Fused((4, 1 << 24), chain="sum"),
    Fused((1 << 25, 1), chain="sum"),
    *(Step((256, 32, 128, 128), dtype, layout) for dtype in ("float32", "bfloat16") for layout in ("row", "column")),
    *(Step((batch, 32, 128, 128), dtype) for dtype in ("float32", "bfloat16") for batch in (64, 16, 1)),
    Step((128, 128, 64, 128), model="Mamba-2"),
    *(
        DeltaRule((batch, 32, 128, 128), layout=layout, model=model)
        for model in ("Gated DeltaNet", "KDA")
        for batch in (128, 16, 1)
        for layout in ("row", "column")
    ),
    DeltaRule((128, 32, 128, 128), "bfloat16"),
    *(DeltaRule((128, 30, 192, 96), "bfloat16", layout) for layout in ("row", "column")),
    Mamba((128, 128, 64, 128)),
    Mamba((512, 5120, 16)),
    *(Tokens((128, 32, 128, 128), dtype, count=count) for dtype in ("float32", "bfloat16") for count in (4, 8, 16)),
    *(Tokens((128, 32, 128, 128), dtype, stored="nothing") for dtype in ("float32", "bfloat16")),
    Tokens((128, 32, 128, 128), layout="column"),
    Tokens((100, 12, 100, 96), count=21),
    *(Tokens((batch, 32, 128, 128)) for batch in (16, 1)),
    *(Tokens((batch, 32, 128, 128), model="KDA") for batch in (128, 16, 1)),
    *(Tokens((16, 32, 128, 128), model=model, stored="every state") for model in ("Gated DeltaNet", "KDA")),
    *(
        RankK((8192, 8192), dtype, layout, k=k, factors=factors)
        for (dtype, factors), ranks in _RANKS.items()
        for k in ranks
        for layout in ("row", "column")
    ),
    RankK((8192, 8192), "bfloat16", k=1),
    *(RankK((8192, 8192), dtype, k=k) for dtype, k in _WIDE_PRODUCTS),
    RankK((8192, 4096), "complex64", k=64),
    *(RankK((8192, 8192), "float16", k=32, transposed=transposed) for transposed in ("", "X", "XY")),
    *(RankK((8192, 4096), dtype, k=16) for dtype in ("complex64", "complex128")),
    *(RankK((8191, 8193), dtype, k=32) for dtype in ("bfloat16", "float32")),
]

_COLUMN_MAJOR = Layout("column")
_DELTA_RULE: dict[str, Any] = {"decay": "matrix", "probe": "y", "has_query": True}

#: One call of each kind that is hard to run at the roof. asv tracks them, and the atlas begins with them.
EXAMPLES: list[Call] = [
    UpdateCall("geru", (8192, 8192), "bfloat16", out=_COLUMN_MAJOR, title="transposed out"),
    UpdateCall("geru", (4096, 128, 128), layout=Layout("batch"), title="permuted batch"),
    UpdateCall("geru", (8191, 8193), "bfloat16", epilogue=("sum",), title="odd sums"),
    UpdateCall("geru", (1 << 20, 96), "bfloat16", Layout(padding=4), title="narrow view"),
    StepCall("step", (10**6, 8, 8), **_DELTA_RULE, title="bank of filters"),
    StepCall("step", (128, 384, 384), "complex128", **_DELTA_RULE, title="complex steps"),
    StepCall("step", (8192, 8192), layout=_COLUMN_MAJOR, probe="y", title="Householder"),
    StepCall("step", (32, 1 << 21), **_DELTA_RULE, title="long rows"),
    UpdateCall("geru", (2_000_003, 50), "float16", _COLUMN_MAJOR, title="odd and flat"),
]
