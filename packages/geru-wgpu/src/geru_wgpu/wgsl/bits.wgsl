// A WGSL compiler may assume that nothing is NaN or infinite, and may rearrange arithmetic as if it were exact.
// It can do neither to integers, so whatever must be exact is done on the bits.

# if is_double
alias Bits = u64;
alias SignedBits = i64;
const FRACTION_BITS = 52u;
const BIAS = 1023;
const SIGN = 0x8000000000000000lu;
const INFINITY = 0x7ff0000000000000lu;
# else
alias Bits = u32;
alias SignedBits = i32;
const FRACTION_BITS = 23u;
const BIAS = 127;
const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;
# endif

fn bits_of(v: Real) -> Bits { return bitcast<Bits>(v); }
fn from_bits(bits: Bits) -> Real { return bitcast<Real>(bits); }

// The compiler cannot know that `given.zero` is 0, so it cannot see where these values came from.
fn constant(bits: Bits) -> Real { return from_bits(bits ^ Bits(given.zero)); }
fn opaque(v: Real) -> Real { return constant(bits_of(v)); }

fn is_nan(v: Real) -> bool { return (bits_of(v) << 1) > (INFINITY << 1); }
// Whether it is 0, Inf or NaN.
fn is_special(v: Real) -> bool { return ((bits_of(v) & INFINITY) == INFINITY) | ((bits_of(v) << 1) == 0); }

// An integer that is ordered as the numbers are. Both zeros give 0.
fn order_of(v: Real) -> SignedBits {
    let size = SignedBits(bits_of(v) & ~SIGN);
    return select(size, -size, bits_of(v) >= SIGN);
}

// The size of a finite float32 in a format with this many bits of fraction and this bias, rounded to nearest even.
// What is too large for that format gives a code beyond its largest.
fn rounded_size(v: f32, fraction_bits: u32, bias: i32) -> u32 {
    let bits = bitcast<u32>(v);
    let exponent = min(i32((bits >> 23) & 0xff) - 127 + bias, 255);
    let twice_significand = ((bits & 0x7fffff) | 0x800000) << 1;
    let dropped = min(24 - fraction_bits + u32(max(1 - exponent, 0)), 26);
    let below_half = (1u << (dropped - 1)) - 1;
    let kept = (twice_significand + below_half + ((twice_significand >> dropped) & 1)) >> dropped;
    return (u32(max(exponent - 1, 0)) << fraction_bits) + kept;
}
