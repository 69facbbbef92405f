// A value for each of a thread's elements. Along an axis where they are all the same it has length 1, and
// broadcasts, so work that elements share is done once. All indices are constants: grids live in registers.

template <class T, int TURNS_ = 1, int LANES_ = 1> struct Grid {
    static constexpr int TURNS = TURNS_, LANES = LANES_;
    T values[TURNS][LANES];

    __device__ T& operator()(int turn, int lane) { return values[TURNS > 1 ? turn : 0][LANES > 1 ? lane : 0]; }
    __device__ T operator()(int turn, int lane) const { return values[TURNS > 1 ? turn : 0][LANES > 1 ? lane : 0]; }

    template <int OTHER_TURNS, int OTHER_LANES>
    __device__ void operator=(const Grid<T, OTHER_TURNS, OTHER_LANES>& other) {
        for_each([&](int turn, int lane) { values[turn][lane] = other(turn, lane); });
    }
    template <class F> static __device__ void for_each(F f) {
#pragma unroll
        for (int k = 0; k < TURNS * LANES; ++k) f(k / LANES, k % LANES);
    }
};

template <class T> __device__ Grid<T> uniform(T value) { return {value}; }

// Lengths are 1 or one same power of two, so the longest is the highest bit of them all.
__device__ constexpr int longest(int lengths) { return lengths > 1 ? lengths & ~1 : 1; }

template <class F, class... Grids> __device__ auto each(F f, const Grids&... grids) {
    Grid<decltype(f(grids(0, 0)...)), longest((Grids::TURNS | ...)), longest((Grids::LANES | ...))> result;
    result.for_each([&](int turn, int lane) { result(turn, lane) = f(grids(turn, lane)...); });
    return result;
}
#define EACH(primitive, ...) each([](auto... values) { return op::primitive(values...); }, __VA_ARGS__)
