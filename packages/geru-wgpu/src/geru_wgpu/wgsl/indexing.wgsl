// From a number to its coordinates, and from those to an offset in each operand.

// The upper 32 bits of a product.
fn high_product(p: u32, q: u32) -> u32 {
# if quirks.has_int64
    return u32((u64(p) * u64(q)) >> 32);
# else
    let middle = (p >> 16) * (q & 0xffff) + (((p & 0xffff) * (q & 0xffff)) >> 16);
    let other = (p & 0xffff) * (q >> 16) + (middle & 0xffff);
    return (p >> 16) * (q >> 16) + (middle >> 16) + (other >> 16);
# endif
}

// Finest first, for a number below 2³¹. Each division is a multiply and a shift.
fn unravel(number: u32) -> array<u32, {{ divisors }}> {
    var digits: array<u32, {{ divisors }}>;
    var rest = number;
# for d in range(divisors - 1)
    digits[{{ d + 1 }}] = high_product(rest * 2, given.multiplier{{ d }}) >> given.shift{{ d }};
    digits[{{ d }}] = rest - digits[{{ d + 1 }}] * given.divisor{{ d }};
    rest = digits[{{ d + 1 }}];
# endfor
    digits[{{ divisors - 1 }}] = rest;
    return digits;
}

# for a in arrays.values()
// In elements, from the start of its binding.
fn offset{{ a.number }}(at: Coordinates) -> u32 {
    return given.start{{ a.number }}
#   for d in a.axes
        + at[{{ d }}]{{ " * given.stride%d_%d" % (a.number, d) if d or a.together == 1 else "" }}
#   endfor
    ;
}
# endfor
