// The "product" walk. A block multiplies its parts of the two factors, and updates a tile with the result.
// Each thread makes its own patch of the product with FMAs, as an outer product for each k.

// A factor's way from global memory, through registers, into shared memory. It has a line of k elements for each
// column of the tile, which is AXIS 0, or for each row. See geru.toolkit.Factor for the rest.
template <class Operand, int AXIS, bool ALONG_DEPTH, int N, bool CONJUGATED> struct Factor {
    static constexpr int PARTS = Operand::PARTS, THREADS = ACROSS * DOWN;
    static constexpr int SHARERS = AXIS ? DOWN : ACROSS, OWN = AXIS ? UNROLL : VECTOR, LINES = SHARERS * OWN;
    static constexpr int VECTORS = LINES * DEPTH / N, COPIES = (VECTORS + THREADS - 1) / THREADS;
    using Loaded = Pack<typename Operand::Part, N * PARTS>;
    using Own = Pack<Real, OWN, OWN * sizeof(Real) < 16 ? OWN * sizeof(Real) : 16>;
    // The lines that one thread multiplies are neighbours here, so that it reads them as vectors. The padding spreads
    // the writes over the banks.
    struct alignas(16) Shared { Real values[PARTS][DEPTH][LINES + 16 / sizeof(Real)]; };

    Shared& shared;
    Loaded loaded[COPIES];

    // Neighbouring threads take neighbouring vectors. These give the place in the tile where a vector starts.
    static __device__ int number(int copy) { return threadIdx.x + copy * THREADS; }
    static __device__ int line(int copy) { return ALONG_DEPTH ? number(copy) * N / DEPTH : number(copy) * N % LINES; }
    static __device__ int along(int copy) { return ALONG_DEPTH ? number(copy) * N % DEPTH : number(copy) * N / LINES; }

    // Starts loading the tile whose corner is given. What lies past the end of the lines, or past k, comes as zeros.
    __device__ void start(const Arguments& args, const Geometry& g, Index<RANK> corner, Offset chunk, bool wanted) {
        const Offset line_stride = g.strides[Operand::NUMBER][AXIS], k_stride = g.bounds[5 + AXIS];
        const auto* first = Operand::data(args) + g.offset<Operand>(corner) + chunk * DEPTH * k_stride;
        const int lines = Tile::left(g.bounds[AXIS] - corner.at[AXIS]), k = Tile::left(g.bounds[2] - chunk * DEPTH);
#pragma unroll
        for (int copy = 0; copy < COPIES; ++copy) {
            const bool exists = wanted & (number(copy) < VECTORS) & (line(copy) < lines) & (along(copy) < k);
            loaded[copy] = load<Loaded>(first + line(copy) * line_stride + along(copy) * k_stride, exists);
        }
    }

    __device__ void put() const {
        Grid<Real, COPIES, N * PARTS>::for_each([&](int copy, int item) {
            const int element = item / PARTS, part = item % PARTS, own = line(copy) + !ALONG_DEPTH * element;
            const int place = AXIS == 0 && PACKED ? own : own % SHARERS * OWN + own / SHARERS;
            Real value = cast<Real>(loaded[copy].items[item]);
            if (CONJUGATED && part) value = op::neg(value);
            if (number(copy) < VECTORS) shared.values[part][along(copy) + ALONG_DEPTH * element][place] = value;
        });
    }

    __device__ Own mine(int part, int k) const {
        return reinterpret_cast<const Own*>(shared.values[part][k])[AXIS ? Tile::down() : Tile::across()];
    }
};

using Sums = Grid<Real, UNROLL, VECTOR>;

template <class OfColumns, class OfRows>
__device__ void accumulate(const OfColumns& of_columns, const OfRows& of_rows, Sums* sums) {
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
        Grid<Real, OfRows::PARTS, OfColumns::PARTS>::for_each([&](int p, int q) {
            const auto x = of_rows.mine(p, k);
            const auto y = of_columns.mine(q, k);
            Sums::for_each([&](int turn, int element) {
                Real& sum = sums[p ^ q](turn, element);  // two imaginary parts give a real one, negated
                sum = op::fma(p && q ? op::neg(x.items[turn]) : x.items[turn], y.items[element], sum);
            });
        });
    }
}

__device__ void walk(const Arguments& args, const Geometry& g) {
    using OfColumns = Factor<FACTOR_OF_COLUMNS>;
    using OfRows = Factor<FACTOR_OF_ROWS>;
    __shared__ OfColumns::Shared shared_columns;
    __shared__ OfRows::Shared shared_rows;
    OfColumns of_columns{shared_columns};
    OfRows of_rows{shared_rows};

    const int chunks = LOOPED ? g.bounds[3] : 1, tiles = STREAMED ? g.bounds[4] : 1;
    Index<RANK> corner = g.unravel(blockIdx.x);
    corner.at[0] *= OfColumns::LINES;
    corner.at[1] *= tiles * OfRows::LINES;
    of_columns.start(args, g, corner, 0, true);
    of_rows.start(args, g, corner, 0, true);
    if (STREAMED) of_columns.put();

    for (int n = 0; n < tiles; ++n) {
        const bool has_next = n + 1 < tiles;
        Index<RANK> first = corner;
        first.at[0] += Tile::column_in(0);
        first.at[1] += Tile::row_in(0);
        const Tile tile{g, first, DOWN, g.bounds[0], g.bounds[1]};
        const Inputs::Held<Tile> held(args, tile);  // the matrix is on its way all through the product
        Sums sums[Matrix::PARTS] = {}, results[Main::RESULTS];
        if (STREAMED) corner.at[1] += OfRows::LINES;
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; ++chunk) {
            if (!STREAMED) of_columns.put();
            of_rows.put();
            __syncthreads();
            // The next chunk, or the next tile, is on its way while this one is multiplied.
            if (LOOPED) of_columns.start(args, g, corner, chunk + 1, true);
            if (LOOPED || STREAMED) of_rows.start(args, g, corner, LOOPED * (chunk + 1), LOOPED || has_next);
#pragma unroll
            for (int turn = UNROLL; turn < UNROLL * (1 + AHEAD); ++turn)
                prefetch(tile.address<Matrix>(Matrix::data(args), turn, 0), has_next & tile.has<Matrix>(turn, 0));
            accumulate(of_columns, of_rows, sums);
            if (LOOPED || STREAMED) __syncthreads();
        }
        Main::evaluate(held, nullptr, sums, results);
        Out::write(args, tile, results);
    }
}
