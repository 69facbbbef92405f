// This driver flushes subnormal float32 numbers to zero. A thread that has read one uses these slower primitives,
// which keep the exponents apart, as integers.

// The least of these over some values is below SUBNORMAL_KEYS if one of the values is subnormal.
fn subnormal_key(v: f32) -> u32 { return bits_of(v) * 2 - 1; }
const SUBNORMAL_KEYS = 0xffffffu;

// The number `significand * 2**exponent`.
struct Split { significand: f32, exponent: i32 }

fn split(v: f32) -> Split {
    let field = (bits_of(v) >> 23) & 0xff;
    let size = f32((bits_of(v) & 0x7fffff) | (min(field, 1) << 23));
    let significand = from_bits(bits_of(size) | (bits_of(v) & SIGN));
    return Split(select(significand, v, is_special(v)), select(i32(max(field, 1)) - 150, -1000, order_of(v) == 0));
}

// A term that is 2¹⁰⁰ times smaller than another can only break a tie, so it need not shrink further.
fn shrunk(v: f32, halvings: i32) -> f32 { return opaque(v * from_bits(u32(127 - min(halvings, 100)) << 23)); }

fn careful_fma(p: f32, q: f32, r: f32) -> f32 {
    let of_product = split(p).exponent + split(q).exponent;
    let exponent = max(of_product, split(r).exponent);
    let sum = op_fma(
        shrunk(split(p).significand, exponent - of_product),
        split(q).significand,
        shrunk(split(r).significand, exponent - split(r).exponent),
    );
    let size = min(rounded_size(sum, 23, 127 + exponent), INFINITY);
    return op_where(is_special(sum), sum, from_bits(size | (bits_of(sum) & SIGN)));
}

fn careful_add(p: f32, q: f32) -> f32 { return careful_fma(p, 1, q); }
fn careful_sub(p: f32, q: f32) -> f32 { return careful_fma(p, 1, op_neg(q)); }
fn careful_mul(p: f32, q: f32) -> f32 { return careful_fma(p, q, constant(SIGN)); }
