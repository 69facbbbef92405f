// The stored types. Memory is read and written as 32-bit words, as WGSL has no other type on every device.
// A `from_` function ignores the bits above its value. A `to_` function rounds to nearest even, and clears them.

# if is_double or "float64" in types
// Conversions may flush a subnormal float32. Its bits are its size in units of 2⁻¹⁴⁹.
fn widened(v: f32) -> f64 {
    let bits = bitcast<u32>(v);
    let small = f64(bits & 0x7fffff) * 0x1p-149lf;
    let signed_small = bitcast<f64>(bitcast<u64>(small) | (u64(bits >> 31) << 63));
    return select(f64(v), signed_small, (bits & 0x7f800000) == 0);
}

fn narrowed(v: f64) -> f32 {
    let size = bitcast<u64>(v) & 0x7ffffffffffffffflu;
    let units = u32(bitcast<u64>(bitcast<f64>(size) + 0x1p-97lf));  // the last bit of this sum is worth 2⁻¹⁴⁹
    let small = units | (u32(bitcast<u64>(v) >> 63) << 31);
    return bitcast<f32>(select(bitcast<u32>(f32(v)), small, size < 0x3810000000000000lu));
}

fn from_float64(low: u32, high: u32) -> Real {
    let v = bitcast<f64>(u64(low) | (u64(high) << 32));
    return {{ "v" if is_double else "narrowed(v)" }};
}

fn to_float64(v: Real) -> vec2u {
    let bits = bitcast<u64>({{ "v" if is_double else "widened(v)" }});
    return vec2u(u32(bits), u32(bits >> 32));
}
# endif

fn from_float32(bits: u32) -> Real { return {{ "widened" if is_double else "f32" }}(bitcast<f32>(bits)); }
fn to_float32(v: Real) -> u32 { return bitcast<u32>({{ "narrowed" if is_double else "f32" }}(v)); }

fn from_bfloat16(bits: u32) -> Real { return from_float32(bits << 16); }
fn to_bfloat16(v: Real) -> u32 {
    let bits = to_float32(v);
    return select(bits + 0x7fff + ((bits >> 16) & 1), 0x7fc00000, is_nan(v)) >> 16;
}

fn from_int8(bits: u32) -> Real { return Real(i32(bits << 24) >> 24); }
fn to_int8(v: Real) -> u32 { return u32(i32(v)) & 0xff; }

// `largest` is the code of whatever overflows, and `sign` the bit for that.
fn to_narrow(v: Real, fraction_bits: u32, bias: i32, largest: u32, sign: u32) -> u32 {
    let bits = to_float32(v);
    let size = min(rounded_size(bitcast<f32>(bits), fraction_bits, bias), largest);
    return select(size | ((bits >> 31) * sign), sign - 1, is_nan(v));
}

fn to_float8_e4m3fn(v: Real) -> u32 { return to_narrow(v, 3, 7, 0x7e, 0x80); }
fn to_float8_e5m2(v: Real) -> u32 { return to_narrow(v, 2, 15, 0x7b, 0x80); }

# if quirks.converts_float16
fn from_float16(bits: u32) -> Real { return Real(unpack2x16float(bits).x); }
fn from_upper_float16(bits: u32) -> Real { return Real(unpack2x16float(bits).y); }
fn to_two_float16(low: Real, high: Real) -> u32 { return pack2x16float(vec2f(f32(low), f32(high))); }
fn to_float16(v: Real) -> u32 { return to_two_float16(v, 0); }
# else
fn from_float16(bits: u32) -> Real {
    let size = bits & 0x7fff;
    let normal = (size << 13) + select(112u << 23, 224u << 23, size >= 0x7c00);
    let subnormal = bitcast<u32>(f32(size) * 0x1p-24f);
    return from_float32(select(normal, subnormal, size < 0x400) | ((bits & 0x8000) << 16));
}
fn from_upper_float16(bits: u32) -> Real { return from_float16(bits >> 16); }
fn to_float16(v: Real) -> u32 { return to_narrow(v, 10, 15, 0x7c00, 0x8000); }
fn to_two_float16(low: Real, high: Real) -> u32 { return to_float16(low) | (to_float16(high) << 16); }
# endif
