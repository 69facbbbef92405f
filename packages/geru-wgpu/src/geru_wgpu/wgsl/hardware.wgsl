// The primitives that are left to the driver. It may read and write subnormal numbers as zeros.

fn op_add(p: Real, q: Real) -> Real { return p + q; }
fn op_sub(p: Real, q: Real) -> Real { return p - q; }
fn op_mul(p: Real, q: Real) -> Real { return p * q; }
fn finite_div(p: Real, q: Real) -> Real { return p / q; }
fn op_fma(p: Real, q: Real, r: Real) -> Real { return fma(p, q, r); }
