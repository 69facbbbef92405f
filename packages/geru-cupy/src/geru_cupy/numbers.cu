// Number types and arithmetic. Nothing is included, so NVRTC needs no CUDA headers.

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
template <class Real> struct alignas(2 * sizeof(Real)) Complex { Real re, im; };

// CuPy compiles with -ftz=true, which would read a subnormal x as zero however large alpha is. Instructions
// written in PTX are exempt, so everything that touches a float is.
__device__ float times(float p, float q) {
    asm("mul.rn.f32 %0, %0, %1;" : "+f"(p) : "f"(q));
    return p;
}
__device__ float times_plus(float p, float q, float r) {
    asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(r) : "f"(p), "f"(q));
    return r;
}
__device__ float negated(float v) { return __uint_as_float(__float_as_uint(v) ^ 0x80000000u); }
__device__ bool is_zero(float v) { return (__float_as_uint(v) << 1) == 0; }

__device__ double times(double p, double q) { return p * q; }
__device__ double times_plus(double p, double q, double r) { return fma(p, q, r); }
__device__ double negated(double v) { return -v; }
__device__ bool is_zero(double v) { return v == 0; }

template <class R> __device__ Complex<R> times(Complex<R> p, Complex<R> q) {
    return {times_plus(p.re, q.re, negated(times(p.im, q.im))), times_plus(p.re, q.im, times(p.im, q.re))};
}
template <class R> __device__ Complex<R> times_plus(Complex<R> p, Complex<R> q, Complex<R> r) {
    return {times_plus(p.re, q.re, times_plus(negated(p.im), q.im, r.re)),
            times_plus(p.re, q.im, times_plus(p.im, q.re, r.im))};
}
template <class R> __device__ Complex<R> negated(Complex<R> v) { return {negated(v.re), negated(v.im)}; }
template <class R> __device__ bool is_zero(Complex<R> v) { return is_zero(v.re) && is_zero(v.im); }

template <class R> __device__ R conjugated(R v) { return v; }
template <class R> __device__ Complex<R> conjugated(Complex<R> v) { return {v.re, negated(v.im)}; }

// beta * a. A complex 1 needs its own case, or it would turn an infinite part into NaN.
template <class R> __device__ R scaled(R beta, R a) { return times(beta, a); }
template <class R> __device__ Complex<R> scaled(Complex<R> beta, Complex<R> a) {
    return beta.re == 1 && is_zero(beta.im) ? a : times(beta, a);
}

// The update of one element. Selects, not products, drop a term, so that its NaN and Inf go with it.
template <class T> __device__ T combine(T a, T x, T y, T alpha, T beta) {
    const T old = is_zero(beta) ? T{} : scaled(beta, a);
    return is_zero(alpha) ? old : times_plus(times(alpha, x), y, old);
}

// convert(from, to), rounding to nearest even.
template <class T> __device__ void convert(T from, T& to) { to = from; }
__device__ void convert(float from, double& to) { asm("cvt.f64.f32 %0, %1;" : "=d"(to) : "f"(from)); }
__device__ void convert(double from, float& to) { asm("cvt.rn.f32.f64 %0, %1;" : "=f"(to) : "d"(from)); }
__device__ void convert(float from, Half& to) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(from)); }
__device__ void convert(Half from, float& to) { asm("cvt.f32.f16 %0, %1;" : "=f"(to) : "h"(from.bits)); }
__device__ void convert(BFloat16 from, float& to) { to = __uint_as_float(unsigned(from.bits) << 16); }
__device__ void convert(float from, BFloat16& to) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(from));
}

template <class To> struct Cast {
    template <class From> static __device__ To of(From from) {
        To to;
        if constexpr (sizeof(From) == 2 && sizeof(To) == 8) convert(Cast<float>::of(from), to);
        else convert(from, to);
        return to;
    }
    // A number always arrives with both parts.
    template <class R> static __device__ To of(Complex<R> from) { return of(from.re); }
};
template <class To> struct Cast<Complex<To>> {
    template <class From> static __device__ Complex<To> of(From from) { return {Cast<To>::of(from), 0}; }
    template <class R> static __device__ Complex<To> of(Complex<R> from) {
        return {Cast<To>::of(from.re), Cast<To>::of(from.im)};
    }
};
