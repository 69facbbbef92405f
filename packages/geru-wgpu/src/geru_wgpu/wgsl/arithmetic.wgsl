# include "hardware.wgsl"

// The other primitives that core's formulas are made of. A float instruction could flush what these only pass on.

fn op_neg(v: Real) -> Real { return from_bits(bits_of(v) ^ bits_of(constant(SIGN))); }
fn op_abs(v: Real) -> Real { return from_bits(bits_of(v) & ~bits_of(constant(SIGN))); }
fn op_binade(v: Real) -> Real { return from_bits(bits_of(v) & INFINITY); }
fn op_eq(p: Real, q: Real) -> bool { return (order_of(p) == order_of(q)) & !is_nan(p); }
fn op_le(p: Real, q: Real) -> bool { return (order_of(p) <= order_of(q)) & !is_nan(p) & !is_nan(q); }
fn op_and(p: bool, q: bool) -> bool { return p & q; }
fn op_where(condition: bool, p: Real, q: Real) -> Real { return from_bits(select(bits_of(q), bits_of(p), condition)); }
fn op_min(p: Real, q: Real) -> Real { return op_where(op_le(p, q) | is_nan(p), p, q); }
fn op_max(p: Real, q: Real) -> Real { return op_where(op_le(q, p) | is_nan(p), p, q); }

// WGSL promises nothing of a division or a root of 0, Inf or NaN. A product gives those results.
fn op_div(p: Real, q: Real) -> Real {
    let is_zero_or_infinite = is_special(q) & !is_nan(q);
    let factor = op_where(is_zero_or_infinite, from_bits(bits_of(q) ^ INFINITY), q);
    return op_where(is_special(p) | is_special(q), op_mul(p, factor), finite_div(p, q));
}
fn op_rcp(v: Real) -> Real { return op_div(1, v); }
fn op_rsqrt(v: Real) -> Real { return op_rcp(op_where(is_special(v), v, opaque(sqrt(v)))); }

# macro polynomial(name, coefficients)
fn {{ name }}(v: Real) -> Real {
    var total = Real({{ coefficients[-1] }});
#   for coefficient in coefficients[-2::-1]
    total = op_fma(total, v, {{ coefficient }});
#   endfor
    return total;
}
# endmacro

# if "exp2" in primitives or "erf" in primitives
{{ polynomial("exp2_near_zero", exp2_series) }}
fn power_of_two(exponent: i32) -> Real { return from_bits(Bits(exponent + BIAS) << FRACTION_BITS); }

// WGSL's own exp2 is less accurate than geru's bounds, and on some drivers has no float64 form.
fn op_exp2(v: Real) -> Real {
    let held = clamp(v, 4 - 2 * BIAS, 2 * BIAS);
    let whole = i32(floor(held + 0.5));
    let part = opaque(exp2_near_zero(opaque(held - Real(whole))) * power_of_two(whole >> 1));
    return select(op_mul(part, power_of_two(whole - (whole >> 1))), v, is_nan(v));
}
# endif

# if "erf" in primitives
{{ polynomial("scaled_erfc", erfc_fit.coefficients) }}
// 1 - erf(a) is exp(-a²) times a slowly varying function, which `_series.py` fits.
fn op_erf(v: Real) -> Real {
    let a = min(op_abs(v), {{ erfc_fit.end }});
    let t = opaque((a * {{ erfc_fit.slope }} - {{ erfc_fit.centre }}) / (a + {{ erfc_fit.centre }}));
    let size = 1 - opaque(op_exp2(opaque(a * a * -1.4426950408889634)) * scaled_erfc(t));
    return select(select(size, -size, v < 0), v, is_nan(v));
}
# endif

# if "div" in primitives and not quirks.fuses_fma
fn upper_half(v: Real) -> Real {
    const LAST = Bits(1u << (FRACTION_BITS / 2 + 1));
    return from_bits((bits_of(v) + LAST / 2) & ~(LAST - 1));
}

// The correction of a quotient needs the unrounded product. Halves of the factors multiply exactly (Dekker, 1971).
fn residual_fma(p: Real, q: Real, r: Real) -> Real {
    let product = opaque(p * q);
    let p_rest = opaque(p - upper_half(p));
    let q_rest = opaque(q - upper_half(q));
    var lost = opaque(opaque(upper_half(p) * upper_half(q)) - product);
    lost = opaque(lost + upper_half(p) * q_rest);
    lost = opaque(lost + p_rest * upper_half(q));
    return opaque(product + r) + opaque(lost + p_rest * q_rest);
}
# endif

# if watches_subnormals
#   include "subnormals.wgsl"
# endif
