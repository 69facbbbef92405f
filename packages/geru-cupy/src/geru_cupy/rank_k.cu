// The rank_k family. A block multiplies its parts of the two factors, and updates a tile with the result. Each thread
// makes its own fragment of the product with FMAs, as an outer product for each k. See geru.toolkit.RankKSpec for the
// bounds and the divisors.

// Moves a factor from global memory, through registers, into shared memory. A factor has a row of k elements for each
// column of the tile if AXIS is 0, and otherwise for each row of the tile. Its loads take N elements each. See
// geru.toolkit.FactorSpec for the rest.
template <class Operand, int AXIS, bool K_MAJOR, int N, bool CONJUGATED> struct Factor {
    // Along AXIS a tile has AXIS_THREADS threads, and each multiplies OWN rows of the factor.
    static constexpr int AXIS_THREADS = AXIS ? THREADS_M : THREADS_N, OWN = AXIS ? ROWS_PER_THREAD : VECTOR;
    static constexpr int PARTS = Operand::PARTS, ROWS = AXIS_THREADS * OWN;
    static constexpr int VECTORS = ROWS * TILE_K / N, COPIES = (VECTORS + Tile::THREADS - 1) / Tile::THREADS;
    using Loaded = Pack<typename Operand::Part, N * PARTS>;
    using Own = Pack<Real, OWN, OWN * sizeof(Real) < 16 ? OWN * sizeof(Real) : 16>;
    // The rows that one thread multiplies are neighbours here, so that it reads them as vectors. The padding spreads
    // the writes over the banks.
    struct alignas(16) Shared { Real values[PARTS][TILE_K][ROWS + 16 / sizeof(Real)]; };

    Shared& shared;
    Loaded loaded[COPIES];

    // Neighbouring threads copy neighbouring vectors. These give a vector's number, and the row and k where it starts.
    static __device__ int number(int copy) { return threadIdx.x + copy * Tile::THREADS; }
    static __device__ int row_of(int copy) { return K_MAJOR ? number(copy) * N / TILE_K : number(copy) * N % ROWS; }
    static __device__ int k_of(int copy) { return K_MAJOR ? number(copy) * N % TILE_K : number(copy) * N / ROWS; }

    // Start loading for the tile with that corner. What lies past the factor's last row, or past k, comes as zeros.
    __device__ void start(const Arguments& args, const LaunchArgs& sizes, Index<RANK> corner, Offset iteration,
                          bool wanted) {
        const Offset row_stride = sizes.strides[Operand::NUMBER][AXIS], k_stride = sizes.bounds[5 + AXIS];
        const auto* first = Operand::data(args) + sizes.offset<Operand>(corner) + iteration * TILE_K * k_stride;
        const int rows = Tile::remaining(sizes.bounds[AXIS] - corner.at[AXIS]);
        const int k = Tile::remaining(sizes.bounds[2] - iteration * TILE_K);
#pragma unroll
        for (int copy = 0; copy < COPIES; ++copy) {
            const bool exists = wanted & (number(copy) < VECTORS) & (row_of(copy) < rows) & (k_of(copy) < k);
            loaded[copy] = load<Loaded>(first + row_of(copy) * row_stride + k_of(copy) * k_stride, exists);
        }
    }

    // Convert what `start` loaded to the arithmetic type, and write it to shared memory.
    __device__ void put() const {
        Grid<Real, COPIES, N * PARTS>::for_each([&](int copy, int item) {
            const int element = item / PARTS, part = item % PARTS, row = row_of(copy) + !K_MAJOR * element;
            const int place = AXIS == 0 && VECTORIZED ? row : row % AXIS_THREADS * OWN + row / AXIS_THREADS;
            Real value = cast<Real>(loaded[copy].items[item]);
            if (CONJUGATED && part) value = op::neg(value);
            if (number(copy) < VECTORS) shared.values[part][k_of(copy) + K_MAJOR * element][place] = value;
        });
    }

    // The values that this thread multiplies for one k.
    __device__ Own get(int part, int k) const {
        return reinterpret_cast<const Own*>(shared.values[part][k])[AXIS ? Tile::thread_m() : Tile::thread_n()];
    }
};

using Sums = Grid<Real, ROWS_PER_THREAD, VECTOR>;

template <class FactorN, class FactorM>
__device__ void accumulate(const FactorN& factor_n, const FactorM& factor_m, Sums* sums) {
#pragma unroll
    for (int k = 0; k < TILE_K; ++k) {
        Grid<Real, FactorM::PARTS, FactorN::PARTS>::for_each([&](int p, int q) {
            const auto x = factor_m.get(p, k);
            const auto y = factor_n.get(q, k);
            Sums::for_each([&](int row, int element) {
                Real& sum = sums[p ^ q](row, element);  // two imaginary parts give a real one, negated
                sum = op::fma(p && q ? op::neg(x.items[row]) : x.items[row], y.items[element], sum);
            });
        });
    }
}

__device__ void run_block(const Arguments& args, const LaunchArgs& sizes) {
    using FactorN = Factor<FACTOR_N>;
    using FactorM = Factor<FACTOR_M>;
    __shared__ FactorN::Shared shared_n;
    __shared__ FactorM::Shared shared_m;
    FactorN factor_n{shared_n};
    FactorM factor_m{shared_m};

    const int iterations = LOOPED ? sizes.bounds[3] : 1, tiles = STREAMED ? sizes.bounds[4] : 1;
    Index<RANK> corner = sizes.unravel(blockIdx.x);
#if MAY_SKIP
    if (SkippedBy::data(args)[sizes.offset<SkippedBy>(corner)].items[0] == 0) return;
#endif
    corner.at[0] *= Tile::N;
    corner.at[1] *= tiles * Tile::M;
    factor_n.start(args, sizes, corner, 0, true);
    factor_m.start(args, sizes, corner, 0, true);
    if (STREAMED) factor_n.put();

    for (int n = 0; n < tiles; ++n) {
        const bool has_next = n + 1 < tiles;
        Index<RANK> first = corner;
        first.at[0] += Tile::column_in(0);
        first.at[1] += Tile::row_in(0);
        const Tile tile{sizes, first, THREADS_M, sizes.bounds[0], sizes.bounds[1]};
        const Inputs::Held<Tile> held(args, tile);  // the loads of the matrix are in flight all through the product
        Sums sums[Matrix::PARTS] = {}, results[Main::RESULTS];
        if (STREAMED) corner.at[1] += Tile::M;
#pragma unroll 1
        for (int iteration = 0; iteration < iterations; ++iteration) {
            if (!STREAMED) factor_n.put();
            factor_m.put();
            __syncthreads();
            // The factors for the next iteration, or for the next tile, are loaded while these are multiplied.
            if (LOOPED) factor_n.start(args, sizes, corner, iteration + 1, true);
            if (LOOPED || STREAMED) factor_m.start(args, sizes, corner, LOOPED * (iteration + 1), LOOPED || has_next);
#pragma unroll
            for (int row = ROWS_PER_THREAD; row < ROWS_PER_THREAD * (1 + PREFETCH_DISTANCE); ++row)
                prefetch(tile.address<Matrix>(Matrix::data(args), row, 0), has_next & tile.has<Matrix>(row, 0));
            accumulate(factor_n, factor_m, sums);
            if (LOOPED || STREAMED) __syncthreads();
        }
        Main::evaluate(held, nullptr, sums, results);
        Out::write(args, tile, results);
    }
}
