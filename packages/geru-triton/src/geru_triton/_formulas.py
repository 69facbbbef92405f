"""The arithmetic. Core records it once for every backend, as the formulas of a `geru.toolkit.Program`.

A formula is a list of instructions such as `("input", 1, 0)` or `("mul", 3, 4)`, where 3 and 4 are the numbers of
earlier instructions. `evaluate` walks the list while Triton compiles, so only the arithmetic is left in the kernel.
"""

# Triton grows tuples while it compiles, and reads an annotation on a local as a constexpr.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl


@triton.constexpr_function
def _formula(SPEC: tl.constexpr, NAME: tl.constexpr) -> tl.constexpr:
    return getattr(SPEC.program, NAME)


@triton.constexpr_function
def _op(FORMULA: tl.constexpr, number: tl.constexpr) -> tl.constexpr:
    return FORMULA.instructions[number][0]


@triton.constexpr_function
def _argument(FORMULA: tl.constexpr, number: tl.constexpr, k: tl.constexpr) -> tl.constexpr:
    """Argument `k` of an instruction, or its last if it has too few."""
    return FORMULA.instructions[number][1:][: k + 1][-1]


@triton.constexpr_function
def _bits(FORMULA: tl.constexpr, number: tl.constexpr, SPEC: tl.constexpr) -> tl.constexpr:
    return SPEC.bits_of(FORMULA.instructions[number][1])


@triton.jit
def evaluate(NAME: tl.constexpr, inputs: tl.tuple, norms: tl.tuple, totals: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The results of the program's formula of that name. `norms` and `totals` are sums that it reads."""
    F: tl.constexpr = _formula(SPEC, NAME)
    INTEGER: tl.constexpr = tl.int64 if SPEC.real == "float64" else tl.int32
    values = ()
    for n in tl.static_range(len(F.instructions)):
        if _op(F, n) == "input":
            value = inputs[_argument(F, n, 0)][_argument(F, n, 1)]
        elif _op(F, n) == "norm":
            value = norms[_argument(F, n, 0)]
        elif _op(F, n) == "total":
            value = totals[_argument(F, n, 0)]
        elif _op(F, n) == "const":  # made from its bits, since Triton would read -0.0 as 0
            value = tl.full((1, 1), _bits(F, n, SPEC), INTEGER).to(SPEC.real_type, bitcast=True)
        else:
            value = primitive(
                _op(F, n), values[_argument(F, n, 0)], values[_argument(F, n, 1)], values[_argument(F, n, 2)]
            )
        values += (value,)
    results = ()
    for k in tl.static_range(len(F.results)):
        results += (values[F.results[k]],)
    return results


@triton.jit
def primitive(NAME: tl.constexpr, p: tl.tensor, q: tl.tensor, r: tl.tensor) -> tl.tensor:
    """One operation on whole tiles, which broadcast. One with fewer than three arguments ignores the rest."""
    if NAME == "add":
        value = p + q
    elif NAME == "sub":
        value = p - q
    elif NAME == "mul":
        value = p * q
    elif NAME == "fma":
        p, q = tl.broadcast(p, q)
        p, r = tl.broadcast(p, r)
        value = tl.fma(p, tl.broadcast_to(q, p.shape), r)
    elif NAME == "div":
        value = p / q if p.dtype == tl.float64 else tl.div_rn(*tl.broadcast(p, q))
    elif NAME == "rcp":
        value = 1 / p
    elif NAME == "rsqrt":
        value = 1 / tl.sqrt(p) if p.dtype == tl.float64 else tl.rsqrt(p)
    elif NAME == "neg":
        value = p * -1.0
    elif NAME == "abs":
        value = tl.abs(p)
    elif NAME == "min":
        value = tl.minimum(p, q, tl.PropagateNan.ALL)
    elif NAME == "max":
        value = tl.maximum(p, q, tl.PropagateNan.ALL)
    elif NAME == "le":
        value = p <= q
    elif NAME == "eq":
        value = p == q
    elif NAME == "and":
        value = p & q
    elif NAME == "where":
        value = tl.where(p, q, r)
    elif NAME == "exp2":
        value = tl.exp2(p)
    elif NAME == "erf":
        value = tl.erf(p)
    else:
        tl.static_assert(NAME == "binade", "unknown primitive")
        if p.dtype == tl.float64:
            value = (p.to(tl.int64, bitcast=True) & 0x7FF0000000000000).to(tl.float64, bitcast=True)
        else:
            value = (p.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return value
