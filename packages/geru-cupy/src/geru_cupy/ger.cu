// The ger family: elementwise kernels, flat or tiled. See geru.toolkit.GerSpec for the bounds and the divisors.

// Load, compute and store one thread's fragment. Every load is issued before the first store: bytes in flight are what
// fill the memory bus.
template <class Fragment> __device__ void update(const Arguments& args, const Fragment& fragment) {
    const Inputs::Held<Fragment> held(args, fragment);
    Grid<Real, Fragment::ROWS, Fragment::ELEMENTS> results[Main::RESULTS];
    Main::evaluate(held, nullptr, nullptr, results);
    Out::write(args, fragment, results);
}

// Contiguous elements, cut into a head before the first 16-byte boundary, a body of whole vectors, and a tail.
struct Span {
    int head, body;

    template <class T> __device__ Span(const T* first, int length) {
        head = UNALIGNED ? min(int(-(unsigned long long)first & 15) / int(sizeof(T)), length) : 0;
        body = VECTORIZED ? (length - head) & -VECTOR : length;
    }
    // The head and the tail together have fewer than 2 * VECTOR elements. This is the position of number k among them.
    __device__ int head_or_tail(int k) const { return k < head ? k : k + body; }
};

// The fragment for one element of a head or a tail.
struct Scalar {
    static constexpr int ROWS = 1, ELEMENTS = 1;
    const LaunchArgs& sizes;
    Index<RANK> coord;

    template <class Operand, class T> __device__ T* address(T* data, int, int) const {
        return data + sizes.offset<Operand>(coord);
    }
    template <class Operand> __device__ bool has(int, int) const { return true; }
};

#if FLAT
// The flat kernel. A block takes the next vectors in memory, whatever rows and matrices they fall in.

// The "rows" of this fragment are the thread's vectors, which are THREADS_N vectors apart so that accesses coalesce.
struct FlatFragment {
    static constexpr int ROWS = ROWS_PER_THREAD, ELEMENTS = VECTOR;
    const LaunchArgs& sizes;
    Span span;

    // The number of a vector's first element, counted from the start of the body.
    __device__ int start(int row) const { return ((blockIdx.x * ROWS + row) * THREADS_N + threadIdx.x) * VECTOR; }

    template <class Operand, class T> __device__ T* address(T* data, int row, int element) const {
        const int number = span.head + start(row);
        if (Operand::IS_CONTIGUOUS) return data + (number + element);
        // A vector may straddle unaligned rows of the matrix, so each of its elements needs coordinates of its own.
        if (UNALIGNED) return data + sizes.offset<Operand>(sizes.unravel<true>(number + element));
        return data + (sizes.offset<Operand>(sizes.unravel<true>(number)) + element * sizes.stride<Operand>(0));
    }
    template <class Operand> __device__ bool has(int row, int) const {
        return !Operand::PER_ROW || start(row) < span.body;
    }
};

__device__ void run_block(const Arguments& args, const LaunchArgs& sizes) {
    const int count = sizes.bounds[0];
    const Span span(Matrix::data(args), count);
    update(args, FlatFragment{sizes, span});

    // The first block also takes the head and the tail, one element per thread.
    const int number = span.head_or_tail(threadIdx.x);
    if (UNALIGNED && blockIdx.x == 0 && number < count) update(args, Scalar{sizes, sizes.unravel(number)});
}

#else
// The tiled kernel. A thread owns one vector of columns in several rows, and reads its y once for them all.

// How far a thread moves along its row, if the row's body is rotated to begin at its first whole cache line.
template <class T> __device__ int rotation(const T* start, int body, int column) {
    const int lead = min(int(-(unsigned long long)start & 127) / int(sizeof(T)), body);
    return column + lead < body ? lead : lead - body;
}

__device__ void run_block(const Arguments& args, const LaunchArgs& sizes) {
    const int columns = sizes.bounds[0], rows = sizes.bounds[1], period = sizes.divisors[1].size;
    const auto block = sizes.unravel(blockIdx.x);
    const int column_tile = block.at[3] * sizes.divisors[0].size + block.at[0];

    // This is the thread's first row. Its others follow `step` apart, and are all equally misaligned.
    Index<RANK> first{{0, block.at[1] + Tile::row_in(block.at[2]) * period}};
#pragma unroll
    for (int k = 2; k < RANK; ++k) first.at[k] = block.at[k + 2];
    const int step = THREADS_M * period;
    const auto* start = Matrix::data(args) + sizes.offset<Matrix>(first);
    const Span row(start, columns);
    const int column = Tile::column_in(column_tile);
    const int origin = row.head + (ROTATED ? rotation(start + row.head, row.body, column) : 0);
    first.at[0] = origin + column;
    update(args, Tile{sizes, first, step, origin + row.body, rows});

    // The first tile of each row also takes the head and the tail, one element per thread.
    if (UNALIGNED && column_tile == 0) {
        for (int k = Tile::thread_n(); k < ROWS_PER_THREAD * 2 * VECTOR; k += THREADS_N) {
            Index<RANK> coord = first;
            coord.at[0] = row.head_or_tail(k % (2 * VECTOR));
            coord.at[1] += k / (2 * VECTOR) * step;
            if (coord.at[0] < columns && coord.at[1] < rows) update(args, Scalar{sizes, coord});
        }
    }
}
#endif
