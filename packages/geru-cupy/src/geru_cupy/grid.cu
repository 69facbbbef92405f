// A value for each element of a thread's fragment. Along an axis where they are all the same it has length 1, and
// broadcasts, so work that elements share is done once. All indices are constants: grids live in registers.

template <class T, int ROWS_ = 1, int ELEMENTS_ = 1> struct Grid {
    static constexpr int ROWS = ROWS_, ELEMENTS = ELEMENTS_;
    T values[ROWS][ELEMENTS];

    __device__ T& operator()(int row, int element) { return values[ROWS > 1 ? row : 0][ELEMENTS > 1 ? element : 0]; }
    __device__ T operator()(int row, int element) const {
        return values[ROWS > 1 ? row : 0][ELEMENTS > 1 ? element : 0];
    }

    template <int OTHER_ROWS, int OTHER_ELEMENTS>
    __device__ void operator=(const Grid<T, OTHER_ROWS, OTHER_ELEMENTS>& other) {
        for_each([&](int row, int element) { values[row][element] = other(row, element); });
    }
    template <class F> static __device__ void for_each(F f) {
#pragma unroll
        for (int k = 0; k < ROWS * ELEMENTS; ++k) f(k / ELEMENTS, k % ELEMENTS);
    }
};

template <class T> __device__ Grid<T> uniform(T value) { return {value}; }

// The length that some lengths broadcast to. Each of them must be either 1 or the longest.
template <class... Lengths> __device__ constexpr int longest(Lengths... lengths) { return 1 + ((lengths - 1) | ...); }

template <class F, class... Grids> __device__ auto each(F f, const Grids&... grids) {
    Grid<decltype(f(grids(0, 0)...)), longest(Grids::ROWS...), longest(Grids::ELEMENTS...)> result;
    result.for_each([&](int row, int element) { result(row, element) = f(grids(row, element)...); });
    return result;
}
#define EACH(primitive, ...) each([](auto... values) { return op::primitive(values...); }, __VA_ARGS__)
