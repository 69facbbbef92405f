// A value for each of a thread's elements. Along an axis where they are all the same it has length 1, and
// broadcasts, so work that elements share is done once. All indices are constants: grids live in registers.

template <class T, int TURNS_ = 1, int ELEMENTS_ = 1> struct Grid {
    static constexpr int TURNS = TURNS_, ELEMENTS = ELEMENTS_;
    T values[TURNS][ELEMENTS];

    __device__ T& operator()(int turn, int element) { return values[TURNS > 1 ? turn : 0][ELEMENTS > 1 ? element : 0]; }
    __device__ T operator()(int turn, int element) const {
        return values[TURNS > 1 ? turn : 0][ELEMENTS > 1 ? element : 0];
    }

    template <int OTHER_TURNS, int OTHER_ELEMENTS>
    __device__ void operator=(const Grid<T, OTHER_TURNS, OTHER_ELEMENTS>& other) {
        for_each([&](int turn, int element) { values[turn][element] = other(turn, element); });
    }
    template <class F> static __device__ void for_each(F f) {
#pragma unroll
        for (int k = 0; k < TURNS * ELEMENTS; ++k) f(k / ELEMENTS, k % ELEMENTS);
    }
};

template <class T> __device__ Grid<T> uniform(T value) { return {value}; }

// Of some lengths, each of which is either 1 or the longest.
template <class... Lengths> __device__ constexpr int longest(Lengths... lengths) { return 1 + ((lengths - 1) | ...); }

template <class F, class... Grids> __device__ auto each(F f, const Grids&... grids) {
    Grid<decltype(f(grids(0, 0)...)), longest(Grids::TURNS...), longest(Grids::ELEMENTS...)> result;
    result.for_each([&](int turn, int element) { result(turn, element) = f(grids(turn, element)...); });
    return result;
}
#define EACH(primitive, ...) each([](auto... values) { return op::primitive(values...); }, __VA_ARGS__)
