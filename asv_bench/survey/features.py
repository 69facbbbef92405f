"""What is surveyed: each call of geru, beside the code that one would write without it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import geru
from asv_bench.suite.operands import DENSE, Layout, Operand
from asv_bench.survey import plain
from asv_bench.survey.sizes import Sizes
from geru_torch import decode

INTERFACES = ("direct", "plan", "compiled", "autograd")
NOT_RECORDED, NOT_PLANNED = INTERFACES[:3], ("direct", "compiled", "autograd")
#: An update by the matrix's own column multiplies that column, so alpha is small enough for thousands of them.
ALPHA, SMALL_ALPHA, BETA = 0.5, 0.005, 0.75


@dataclass(frozen=True)
class Feature:
    op: Callable[..., Any]
    #: The matrix comes first.
    operands: Callable[[Sizes], list[Operand]]
    #: It takes `op` or a plan of that, and then the arrays. The next two take only the arrays, and return the same.
    call: Callable[..., Any]
    in_torch: Callable[..., Any]
    #: It serves CuPy arrays too. It is None if the feature is only for tensors.
    in_numpy: Callable[..., Any] | None = None
    interfaces: tuple[str, ...] = INTERFACES


def _normal(*shape: int) -> Operand:
    return Operand(shape, "float32")


def _update(sizes: Sizes, dtype: str = "float32", layout: Layout = DENSE) -> list[Operand]:
    return [Operand((sizes.m, sizes.n), dtype, layout, 2), Operand((sizes.m,), dtype), Operand((sizes.n,), dtype)]


def _square(sizes: Sizes, vectors: int, dtype: str = "float32") -> list[Operand]:
    return _update(sizes._replace(n=sizes.m), dtype)[: 1 + vectors]


def _factors(sizes: Sizes, k: int) -> list[Operand]:
    return [_normal(sizes.m, sizes.n), _normal(sizes.m, k), _normal(sizes.n, k)]


def _states(sizes: Sizes, *tokens: int) -> list[Operand]:
    """S, v, k, beta, decay and q."""
    *batch, m, n = *tokens, *sizes.states
    key = Operand((*batch, n), "float32", values="unit")
    beta, decay = (Operand((*batch, *ones), "float32", values="fractions") for ones in ((), (1, 1)))
    return [_normal(*sizes.states), _normal(*batch, m), key, beta, decay, key]


def _of_fla(sizes: Sizes, is_kda: bool) -> list[Operand]:
    """S, q, k, v, g and beta."""
    B, H, V, K = sizes.states
    key, beta = _normal(B, 1, H, K), Operand((B, 1, H), "float32", values="fractions")
    g = replace(key if is_kda else beta, values="logarithms")
    return [_normal(B, H, K, V), key, key, _normal(B, 1, H, V), g, beta]


def _of_mamba(sizes: Sizes) -> list[Operand]:
    """S, x, dt, A, B, C, D and z."""
    B, H, m, n = sizes.states
    x, shared, A = _normal(B, H, m), _normal(B, 1, n), Operand((H, m, n), "float32", values="logarithms")
    return [_normal(B, H, m, n), x, x, A, shared, shared, _normal(H, m), x]


def _call_delta_rule(f: Any, S: Any, v: Any, k: Any, beta: Any, decay: Any, q: Any) -> Any:
    return f(S, v, k, beta, decay=decay, probe=k, query=q)


def _call_as_fla(f: Any, S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
    return f(q, k, v, g=g, beta=beta, initial_state=S, use_qk_l2norm_in_kernel=True)[0]


def _for_both(op: Any, operands: Any, call: Any, code: Any, interfaces: tuple[str, ...] = INTERFACES) -> Feature:
    return Feature(op, operands, call, code, code, interfaces)


_UPDATE = Feature(
    geru.geru,
    _update,
    lambda f, A, x, y: f(A, x, y, ALPHA),
    lambda A, x, y: A.addr_(x, y, alpha=ALPHA),
    lambda A, x, y: plain.plus_outer(A, ALPHA * x, y),
)
_RANK_K = replace(
    _UPDATE,
    op=geru.rank_k,
    in_torch=lambda A, X, Y: A.addmm_(X, Y.T, alpha=ALPHA),
    in_numpy=lambda A, X, Y: plain.plus_product(A, ALPHA * X, Y),
)

FEATURES = {
    "update": _UPDATE,
    "update in bfloat16": replace(_UPDATE, operands=lambda s: _update(s, "bfloat16"), in_numpy=None),
    "update in float64, column-major": replace(_UPDATE, operands=lambda s: _update(s, "float64", Layout("column"))),
    "update with beta": Feature(
        geru.geru,
        _update,
        lambda f, A, x, y: f(A, x, y, ALPHA, beta=BETA),
        lambda A, x, y: A.addr_(x, y, alpha=ALPHA, beta=BETA),
        lambda A, x, y: plain.scaled_plus_outer(A, BETA, ALPHA * x, y),
    ),
    "update into out": Feature(
        geru.geru,
        lambda s: [*_update(s), _normal(s.m, s.n)],
        lambda f, A, x, y, out: f(A, x, y, ALPHA, out=out),
        lambda A, x, y, out: torch.addr(A, x, y, alpha=ALPHA, out=out),
        lambda A, x, y, out: np.add(A, (ALPHA * x)[:, None] * y, out=out),
        NOT_RECORDED,
    ),
    "update by a column": Feature(
        geru.geru,
        lambda s: _update(s)[::2],
        lambda f, A, y: f(A, A[:, 3], y, SMALL_ALPHA),
        lambda A, y: A.addr_(A[:, 3].clone(), y, alpha=SMALL_ALPHA),
        lambda A, y: plain.plus_outer(A, SMALL_ALPHA * A[:, 3], y),
    ),
    "update of a batch": _for_both(geru.geru, lambda s: _states(s)[:3], lambda f, *a: f(*a), plain.plus_outer),
    "gerc": Feature(
        geru.gerc,
        lambda s: _update(s, "complex64"),
        _UPDATE.call,
        lambda A, x, y: A.addr_(x, y.conj(), alpha=ALPHA),
        lambda A, x, y: plain.plus_outer(A, ALPHA * x, y.conj()),
    ),
    "syr": Feature(
        geru.syr,
        lambda s: _square(s, 1),
        lambda f, A, x: f(A, x, ALPHA),
        lambda A, x: A.addr_(x, x, alpha=ALPHA),
        lambda A, x: plain.plus_outer(A, ALPHA * x, x),
    ),
    "her": Feature(
        geru.her,
        lambda s: _square(s, 1, "complex64"),
        lambda f, A, x: f(A, x, ALPHA),
        lambda A, x: A.addr_(x, x.conj(), alpha=ALPHA),
        lambda A, x: plain.plus_outer(A, ALPHA * x, x.conj()),
    ),
    "syr2": Feature(
        geru.syr2,
        lambda s: _square(s, 2),
        _UPDATE.call,
        lambda A, x, y: A.addr_(x, y, alpha=ALPHA).addr_(y, x, alpha=ALPHA),
        lambda A, x, y: plain.plus_outer(plain.plus_outer(A, ALPHA * x, y), ALPHA * y, x),
    ),
    "her2": Feature(
        geru.her2,
        lambda s: _square(s, 2, "complex64"),
        _UPDATE.call,
        lambda A, x, y: A.addr_(x, y.conj(), alpha=ALPHA).addr_(y, x.conj(), alpha=ALPHA),
        lambda A, x, y: plain.plus_outer(plain.plus_outer(A, ALPHA * x, y.conj()), ALPHA * y, x.conj()),
    ),
    "rank_k, low": replace(_RANK_K, operands=lambda s: _factors(s, s.low_rank)),
    "rank_k, high": replace(_RANK_K, operands=lambda s: _factors(s, s.high_rank)),
    "epilogue of bias and relu": Feature(
        geru.geru,
        lambda s: [*_update(s), _normal(s.n)],
        lambda f, A, x, y, b: f(A, x, y, ALPHA, epilogue=geru.Epilogue().bias(b).relu()),
        lambda A, x, y, b: A.addr_(x, y, alpha=ALPHA).add_(b).relu_(),
        lambda A, x, y, b: plain.bias_and_relu(plain.plus_outer(A, ALPHA * x, y), b),
    ),
    "epilogue of residual and silu": Feature(
        geru.geru,
        lambda s: [*_update(s), _normal(s.m, s.n)],
        lambda f, A, x, y, R: f(A, x, y, ALPHA, epilogue=geru.Epilogue().residual(R).silu()),
        lambda A, x, y, R: functional.silu(A.addr_(x, y, alpha=ALPHA).add_(R), inplace=True),
        lambda A, x, y, R: plain.residual_and_silu(plain.plus_outer(A, ALPHA * x, y), R),
    ),
    "epilogue of row sums": Feature(
        geru.geru,
        lambda s: [*_update(s), _normal(s.m)],
        lambda f, A, x, y, sums: f(A, x, y, ALPHA, epilogue=geru.Epilogue().reduce("sum", sums)),
        lambda A, x, y, sums: (torch.sum(A.addr_(x, y, alpha=ALPHA), -1, out=sums), A)[1],
        lambda A, x, y, sums: (plain.plus_outer(A, ALPHA * x, y).sum(-1, out=sums), A)[1],
        NOT_RECORDED,
    ),
    "step of linear attention": _for_both(
        geru.step,
        lambda s: [*_states(s)[:3], *_states(s)[4:]],
        lambda f, S, v, k, decay, q: f(S, v, k, decay=decay, query=q),
        lambda *arrays: plain.linear_attention(*arrays)[1],
    ),
    "step of the delta rule": _for_both(geru.step, _states, _call_delta_rule, lambda *a: plain.delta_rule(*a)[1]),
    "step with an index": _for_both(
        geru.step,
        lambda s: [_states(s)[0], Operand(s.states[:1], "int64", values="slots"), *_states(s)[1:]],
        lambda f, S, index, v, k, beta, decay, q: f(S, v, k, beta, decay=decay, probe=k, query=q, index=index),
        plain.in_slots,
    ),
    "scan": _for_both(geru.scan, lambda s: _states(s, s.tokens), _call_delta_rule, plain.scan),
    "decode.gated_delta_rule_": Feature(
        decode.gated_delta_rule_, lambda s: _of_fla(s, False), _call_as_fla, plain.gated_delta_rule, None, NOT_PLANNED
    ),
    "decode.kda_": Feature(
        decode.kda_, lambda s: _of_fla(s, True), _call_as_fla, plain.gated_delta_rule, None, NOT_PLANNED
    ),
    "decode.selective_state_update_": Feature(
        decode.selective_state_update_,
        _of_mamba,
        lambda f, *arrays: f(*arrays, dt_softplus=True),
        plain.mamba,
        None,
        NOT_PLANNED,
    ),
}
