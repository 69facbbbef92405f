// From a thread's number to the coordinates of its elements.

struct Divisor { Size size, multiplier, shift; };

template <int N> struct Index { Offset at[N]; };

// The run-time sizes, in the order of geru.toolkit.LaunchArgs.
struct LaunchArgs {
    Size bounds[BOUNDS];
    Divisor divisors[DIVISORS];
    Size strides[OPERANDS][RANK];

    // Coordinates, finest first. Each division is a multiply and a shift; a real one takes some twenty instructions.
    // In C++ the compiler takes five for the multiply, so a kernel that divides PER_VECTOR has it in PTX. The others
    // do not, as PTX there makes the compiler choose a slower loop for rank_k.
    template <bool PER_VECTOR = false> __device__ Index<DIVISORS> unravel(int number) const {
        Index<DIVISORS> coordinates;
#pragma unroll
        for (int k = 0; k < DIVISORS - 1; ++k) {
            const int multiplier = divisors[k].multiplier;
            long long product;
            if constexpr (PER_VECTOR) asm("mul.wide.s32 %0, %1, %2;" : "=l"(product) : "r"(number), "r"(multiplier));
            else product = (long long)number * multiplier;
            const int quotient = product >> int(divisors[k].shift);
            coordinates.at[k] = number - quotient * int(divisors[k].size);
            number = quotient;
        }
        coordinates.at[DIVISORS - 1] = number;
        return coordinates;
    }

    template <class Operand> __device__ Size stride(int axis) const {
        return axis == 0 && Operand::HAS_UNIT_STRIDE ? 1 : strides[Operand::NUMBER][axis];
    }

    // Axes on which the operand is known to be constant cost nothing.
    template <class Operand, int N> __device__ Offset offset(const Index<N>& index) const {
        Offset total = 0;
#pragma unroll
        for (int k = 0; k < RANK; ++k)
            if (Operand::AXES >> k & 1)
                total += index.at[k] * stride<Operand>(k);
        return total;
    }
};

// A fragment is what one thread holds: a vector of ELEMENTS elements in each of ROWS rows. Its `address` says where an
// element lies in an operand, and its `has` whether that element exists.
//
// This one is a thread's fragment of a tile. Neighbouring threads hold neighbouring vectors, so accesses coalesce.
struct Tile {
    static constexpr int ROWS = ROWS_PER_THREAD, ELEMENTS = VECTOR, SPACING = VECTORIZED ? 1 : THREADS_N;
    static constexpr int N = THREADS_N * VECTOR, M = THREADS_M * ROWS_PER_THREAD, THREADS = THREADS_N * THREADS_M;
    const LaunchArgs& sizes;
    Index<RANK> first;
    Offset step, columns, rows;  // the distance between the thread's rows, and where the two axes end

    // A thread's number among those that cover its tile. A block may have the threads for several tiles.
    static __device__ int thread() { return BLOCK_THREADS == THREADS ? threadIdx.x : threadIdx.x % THREADS; }
    static __device__ int thread_n() { return unsigned(thread()) % THREADS_N; }
    static __device__ int thread_m() { return unsigned(thread()) / THREADS_N; }
    // The thread's first column, and its first row, in the tile of that number.
    static __device__ Offset column_in(Offset tile) { return tile * N + thread_n() * (VECTORIZED ? VECTOR : 1); }
    static __device__ Offset row_in(Offset tile) { return tile * M + thread_m(); }

    __device__ bool has_element(int element) const {
        return (VECTORIZED ? 0 : element * SPACING) < remaining(columns - first.at[0]);
    }
    __device__ bool has_row(int row) const { return row * int(step) < remaining(rows - first.at[1]); }
    // How much of an axis remains, in 32 bits, which halves the cost of each comparison.
    static __device__ int remaining(Offset count) { return min(count, Offset(1 << 30)); }

    template <class Operand, class T> __device__ T* address(T* data, int row, int element) const {
        const Size stride_n = sizes.stride<Operand>(0), stride_m = sizes.stride<Operand>(1);
        if (VECTORIZED)
            return data + (sizes.offset<Operand>(first) + row * (step * stride_m) + element * Offset(stride_n));
        // Scalar accesses need many addresses, and so each must be cheap.
        data += sizes.offset<Operand>(first);
        if (row) data = stepped(data, row * int(step), stride_m);
        return Operand::HAS_UNIT_STRIDE || !element ? data + element * SPACING
                                                    : stepped(data, element * SPACING, stride_n);
    }
    template <class Operand> __device__ bool has(int row, int element) const {
        return (!Operand::PER_ELEMENT || has_element(element)) && (!Operand::PER_ROW || has_row(row));
    }
};
