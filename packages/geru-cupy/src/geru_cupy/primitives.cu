// The primitives that core's formulas are made of, and the storage types. Nothing is included, so NVRTC
// needs no CUDA headers.
//
// As in CuPy, this is compiled with -ftz=true, which would read a subnormal x as zero however large alpha is.
// Instructions in PTX are exempt, and the compiler never fuses them, so float arithmetic is written that way.

namespace op {
#define BINARY(name, Type, constraint, instruction)                                         \
    __device__ Type name(Type p, Type q) {                                                  \
        asm(instruction " %0, %0, %1;" : "+" constraint(p) : constraint(q));                \
        return p;                                                                           \
    }
#define ARITHMETIC(name) BINARY(name, float, "f", #name ".rn.f32") BINARY(name, double, "d", #name ".rn.f64")
ARITHMETIC(add) ARITHMETIC(sub) ARITHMETIC(mul)
// Division is C++, so that the compiler can hoist it out of loops. It flushes subnormals, but core never passes one.
__device__ float div(float p, float q) { return __fdiv_rn(p, q); }
__device__ double div(double p, double q) { return p / q; }
BINARY(min, float, "f", "min.NaN.f32")
BINARY(max, float, "f", "max.NaN.f32")
__device__ double min(double p, double q) { return p < q || p != p ? p : q; }
__device__ double max(double p, double q) { return p > q || p != p ? p : q; }

__device__ float fma(float p, float q, float r) {
    asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(r) : "f"(p), "f"(q));
    return r;
}
__device__ double fma(double p, double q, double r) { return ::fma(p, q, r); }

#define UNARY(name, instruction, in_double)                                                 \
    __device__ float name(float v) {                                                        \
        asm(instruction " %0, %0;" : "+f"(v));                                              \
        return v;                                                                           \
    }                                                                                       \
    __device__ double name(double v) { return in_double; }
UNARY(neg, "neg.f32", -v)
UNARY(abs, "abs.f32", fabs(v))
UNARY(rcp, "rcp.approx.ftz.f32", 1 / v)
UNARY(rsqrt, "rsqrt.approx.ftz.f32", ::rsqrt(v))
UNARY(exp2, "ex2.approx.ftz.f32", ::exp2(v))
__device__ float erf(float v) { return erff(v); }
__device__ double erf(double v) { return ::erf(v); }
__device__ float binade(float v) { return __int_as_float(__float_as_int(v) & 0xff << 23); }
__device__ double binade(double v) { return __longlong_as_double(__double_as_longlong(v) & 0x7ffLL << 52); }

#define COMPARISON(name, symbol)                                                            \
    __device__ bool name(float p, float q) {                                                \
        int holds;                                                                          \
        asm("{ .reg .pred c; setp." #name ".f32 c, %1, %2; selp.s32 %0, 1, 0, c; }"         \
            : "=r"(holds) : "f"(p), "f"(q));                                                \
        return holds;                                                                       \
    }                                                                                       \
    __device__ bool name(double p, double q) { return p symbol q; }
COMPARISON(le, <=) COMPARISON(eq, ==)
__device__ bool both(bool p, bool q) { return p && q; }
template <class T> __device__ T where(bool condition, T p, T q) { return condition ? p : q; }
}  // namespace op

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
struct E4M3 { unsigned char bits; };
struct E5M2 { unsigned char bits; };

// convert(from, to), rounding to nearest even.
template <class T> __device__ void convert(T from, T& to) { to = from; }
__device__ void convert(float from, double& to) { asm("cvt.f64.f32 %0, %1;" : "=d"(to) : "f"(from)); }
__device__ void convert(double from, float& to) { asm("cvt.rn.f32.f64 %0, %1;" : "=f"(to) : "d"(from)); }
__device__ void convert(Half from, float& to) { asm("cvt.f32.f16 %0, %1;" : "=f"(to) : "h"(from.bits)); }
__device__ void convert(BFloat16 from, float& to) { to = __uint_as_float(unsigned(from.bits) << 16); }
__device__ void convert(float from, signed char& to) { to = from; }

// The narrow types take two values at once.
template <class T, int N, int ALIGNMENT = N * sizeof(T)> struct alignas(ALIGNMENT) Pack { T items[N]; };
#define CONVERT_TWO(Type, Bits, constraint, instruction)                                    \
    __device__ void convert(float low, float high, Pack<Type, 2>& to) {                     \
        asm(instruction " %0, %1, %2;" : "=" constraint(reinterpret_cast<Bits&>(to)) : "f"(high), "f"(low)); \
    }
CONVERT_TWO(Half, unsigned, "r", "cvt.rn.f16x2.f32")
CONVERT_TWO(BFloat16, unsigned, "r", "cvt.rn.bf16x2.f32")
CONVERT_TWO(E4M3, unsigned short, "h", "cvt.rn.satfinite.e4m3x2.f32")
CONVERT_TWO(E5M2, unsigned short, "h", "cvt.rn.satfinite.e5m2x2.f32")
template <class T> __device__ void convert(float low, float high, Pack<T, 2>& to) {
    convert(low, to.items[0]);
    convert(high, to.items[1]);
}

template <class To, class From> __device__ To cast(From from) {
    To to;
    if constexpr (sizeof(From) < 4 && sizeof(To) > 4) convert(cast<float>(from), to);
    else convert(from, to);
    return to;
}

template <class To, class From> __device__ To bit_cast(const From& from) {
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
}

template <class T, class Real, int N> __device__ auto rounded(const Real (&values)[N]) {
    if constexpr (sizeof(T) < 4) {
        Pack<Pack<T, 2>, (N + 1) / 2> pairs;
#pragma unroll
        for (int k = 0; k < N; k += 2)
            convert(cast<float>(values[k]), cast<float>(values[k + (N > 1)]), pairs.items[k / 2]);
        return pairs;
    } else {
        Pack<T, N> pack;
#pragma unroll
        for (int k = 0; k < N; ++k) pack.items[k] = cast<T>(values[k]);
        return pack;
    }
}
