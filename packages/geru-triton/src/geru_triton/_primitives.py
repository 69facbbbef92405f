"""The primitives in Triton, and the loop that unrolls a `geru.toolkit.Formula` into them while compiling."""

import triton
import triton.language as tl


@triton.constexpr_function
def as_constexpr(value: tl.constexpr) -> tl.constexpr:
    """An attribute of the spec, in a form that can be passed to a function.

    Triton 3.6 gives an attribute as a plain value, and can pass a plain value only if it is a number or the like.
    `tl.constexpr(value)` would not do, since the interpreter cannot read the attributes of that.
    """
    return value


@triton.constexpr_function
def formula(SPEC: tl.constexpr, name: tl.constexpr) -> tl.constexpr:
    """One of the program's formulas: "norms", "probe", "main" or "finish"."""
    return getattr(SPEC.program, name)


@triton.constexpr_function
def _field(F: tl.constexpr, number: tl.constexpr, k: tl.constexpr) -> tl.constexpr:
    instruction = F.instructions[number]
    return instruction[min(k, len(instruction) - 1)]


@triton.constexpr_function
def _length(F: tl.constexpr) -> tl.constexpr:
    return len(F.instructions)


@triton.jit
def evaluate(F: tl.constexpr, inputs: tl.tuple, norms: tl.tuple, totals: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    real: tl.constexpr = tl.float64 if SPEC.real == "float64" else tl.float32
    values = ()
    for n in tl.static_range(_length(F)):
        if _field(F, n, 0) == "input":
            value = inputs[_field(F, n, 1)][_field(F, n, 2)]
        elif _field(F, n, 0) == "norm":
            value = norms[_field(F, n, 1)]
        elif _field(F, n, 0) == "total":
            value = totals[_field(F, n, 1)]
        elif _field(F, n, 0) == "const":
            value = _constant(_bits(F, n, SPEC), real)
        else:
            value = primitive(
                _field(F, n, 0), values[_field(F, n, 1)], values[_field(F, n, 2)], values[_field(F, n, 3)]
            )
        values += (value,)
    results = ()
    for k in tl.static_range(len(F.results)):
        results += (values[F.results[k]],)
    return results


@triton.constexpr_function
def _bits(F: tl.constexpr, number: tl.constexpr, SPEC: tl.constexpr) -> tl.constexpr:
    return SPEC.bits_of(F.instructions[number][1])


@triton.jit
def _constant(BITS: tl.constexpr, real: tl.constexpr) -> tl.tensor:
    """Made from its bits, since Triton would read -0.0 as 0."""
    return tl.full((1, 1), BITS, tl.int64 if real == tl.float64 else tl.int32).to(real, bitcast=True)


@triton.jit
def primitive(NAME: tl.constexpr, p: tl.tensor, q: tl.tensor, r: tl.tensor) -> tl.tensor:
    """One with fewer than three arguments ignores the rest."""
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
