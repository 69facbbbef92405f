// The passes of the recurrent kernels, which sum along a block's rows, use the sums, and sum again.
//
// The rows that are summed are the caller's. If REDUCED_AXIS is 1 the matrix is column-major, so they are the columns
// of a `Tile`, and each element of a thread's vector belongs to a different one.

// For small matrices a block has several groups of threads, each with a tile of its own. Groups past the end repeat the
// last one with their accesses masked, so that every thread reaches the barriers.
struct Group {
    int first, count, place;  // the number of the block's first group, how many it has, and which of them this is
    bool exists;

    static __device__ int own() { return threadIdx.x / Tile::THREADS; }

    __device__ Group(const LaunchArgs& sizes, int block)
        : first(block * GROUPS_PER_BLOCK), count(1), place(0), exists(true) {
        if constexpr (GROUPS_PER_BLOCK > 1) {
#pragma unroll
            for (int k = 0; k < DIVISORS; ++k) count *= int(sizes.divisors[k].size);
            count = min(count - first, GROUPS_PER_BLOCK);
            place = min(own(), count - 1);
            exists = own() < count;
        }
    }

    // Its row tile, its split, and then its place in the batch. Without the copy, NVRTC orders the PTX of the looped
    // kernels differently from that which was tuned.
    __device__ Index<DIVISORS> coordinates(const LaunchArgs& sizes) const {
        const auto found = sizes.unravel(first + place);
        Index<DIVISORS> copy;
#pragma unroll
        for (int k = 0; k < DIVISORS; ++k) copy.at[k] = found.at[k];
        return copy;
    }
};

// A tile that leaves out the masks which EVEN and STATIC_N make needless.
struct RowTile : Tile {
    // How much of each row it holds.
    static constexpr int LENGTH = REDUCED_AXIS ? M : N;

    // Where the axis ends that is not summed. Setting that to 0 masks every element of the matrix.
    __device__ Offset& kept_size() { return REDUCED_AXIS ? columns : rows; }

    __device__ bool has_element(int element) const {
        if (STATIC_N && !REDUCED_AXIS && element < VECTOR - 1) return true;
        if (EVEN) return !(INDEXED && REDUCED_AXIS) || columns;
        return Tile::has_element(element);
    }
    __device__ bool has_row(int row) const {
        if (STATIC_N && REDUCED_AXIS && row < ROWS - 1) return true;
        if (EVEN) return !(INDEXED && !REDUCED_AXIS) || rows;
        return Tile::has_row(row);
    }
    template <class Operand> __device__ bool has(int row, int element) const {
        return (!Operand::PER_ELEMENT || has_element(element)) && (!Operand::PER_ROW || has_row(row));
    }
};

// A value for each row that a thread has a part in. A norm is the same for every row, so one value will do.
using RowValues = Grid<Real, REDUCED_AXIS ? 1 : ROWS_PER_THREAD, REDUCED_AXIS ? VECTOR : 1>;
using Norm = Grid<Real>;
template <class Formula, class Total> struct Totals { Total of[Formula::TERMS + 1]; };  // C++ has no empty array

// Threads share a row if their numbers differ only in the bits from FIRST_BIT up to, but not including, END_BIT.
constexpr int FIRST_BIT = REDUCED_AXIS ? THREADS_N : 1;
constexpr int END_BIT = FIRST_BIT * (REDUCED_AXIS ? THREADS_M : THREADS_N);

// In a reduce-scatter, SCATTER_WIDTH neighbouring threads divide their rows among them as they sum. Each is left with
// the totals of every SCATTER_WIDTH-th row.
constexpr bool REDUCE_SCATTER = SCATTER_WIDTH > 1;

// A thread's place in the shared memory through which warps exchange their totals.
template <class Total> __device__ Total& reduction_buffer(int thread) {
    constexpr int SIZE = sizeof(Total), ALIGNMENT = SIZE % 16 ? SIZE & -SIZE : 16;
    __shared__ Pack<Total, 1, ALIGNMENT> totals[BLOCK_THREADS];
    return totals[thread].items[0];
}

// Combine the totals of every STEP-th thread of COUNT. Neighbours go first, as in the shuffles, so that the order does
// not depend on where one warp ends.
template <class Total, int STEP, int COUNT, class Combine> __device__ Total pairwise(int first, Combine combine) {
    constexpr int HALF = COUNT / 2;
    if constexpr (COUNT == STEP) return reduction_buffer<Total>(first);
    else return each(combine, pairwise<Total, STEP, HALF>(first, combine),
                     pairwise<Total, STEP, HALF>(first + HALF, combine));
}

// Combine the totals of the threads in a warp that share their rows, from that bit of their numbers on.
template <int BIT, class Total, class Combine> __device__ auto warp_reduce(const Total& total, Combine combine) {
    if constexpr (BIT >= END_BIT || BIT >= 32) {
        return total;
    } else if constexpr (REDUCE_SCATTER && Total::ROWS > 1) {  // of each two rows, keep one and hand over the other
        Grid<Real, (Total::ROWS + 1) / 2> half;
        half.for_each([&](int pair, int) {
            const Real even = total(2 * pair, 0), odd = total(min(2 * pair + 1, Total::ROWS - 1), 0);
            const bool keeps_odd = threadIdx.x & BIT;
            half(pair, 0) = combine(keeps_odd ? odd : even, __shfl_xor_sync(~0u, keeps_odd ? even : odd, BIT));
        });
        return warp_reduce<2 * BIT>(half, combine);
    } else {
        const auto both = each([&](Real mine) { return combine(mine, __shfl_xor_sync(~0u, mine, BIT)); }, total);
        return warp_reduce<2 * BIT>(both, combine);
    }
}

// Combine the totals of all the threads that share a row: into all of them, or only into those that finish it. They
// add in the same order, and so agree.
template <bool INTO_ALL, class Total, class Combine> __device__ auto row_reduce(const Total& total, Combine combine) {
    auto own = warp_reduce<FIRST_BIT>(total, combine);
    using Own = decltype(own);

    // A shuffle stays within a warp, so warps exchange their totals through shared memory.
    constexpr int STEP = FIRST_BIT > 32 ? FIRST_BIT : 32;
    if constexpr (END_BIT > STEP) {
        __syncthreads();  // other warps may still be reading the previous total from the buffer
        reduction_buffer<Own>(threadIdx.x) = own;
        __syncthreads();
        const int leader = threadIdx.x & ~(END_BIT - STEP);
        if (INTO_ALL || leader == threadIdx.x) own = pairwise<Own, STEP, END_BIT>(leader, combine);
    }
    if constexpr (INTO_ALL && Own::ROWS < Total::ROWS) {  // gather the rows that were scattered
        Total all;
        all.for_each([&](int row, int) {
            all(row, 0) = __shfl_sync(~0u, own(row / SCATTER_WIDTH, 0), row, SCATTER_WIDTH);
        });
        return all;
    } else {
        return own;
    }
}

// Evaluate one tile, hand any new matrix to `keep`, and add the terms, which are the last results, to the totals.
template <class Formula, class Total, class Held, class Keep>
__device__ void accumulate(const RowTile& tile, const Held& held, Keep keep, const Norm* norms,
                           const RowValues* probed, Total* totals) {
    using Values = Grid<Real, REDUCED_AXIS ? ROWS_PER_THREAD : Total::ROWS, REDUCED_AXIS ? Total::ELEMENTS : VECTOR>;
    Values results[Formula::RESULTS];
    Formula::evaluate(held, norms, probed, results);
    if constexpr (Formula::RESULTS > 2 * Formula::TERMS) keep(tile, results);
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k)
        Values::for_each([&](int row, int element) {
            Real& total = totals[k](row, element);
            const Values* factors = results + Formula::RESULTS - 2 * (Formula::TERMS - k);
            const Real more = Formula::combine(k, total, factors[0](row, element), factors[1](row, element));
            // Elements past the end of the summed axis do not count.
            total = (REDUCED_AXIS ? tile.has_row(row) : tile.has_element(element)) ? more : total;
        });
}

// Ask L2 for a tile of the matrix, whose stride on axis 0 is 1. In each of its rows of the tile, a thread asks for
// VECTOR neighbouring elements, one 32-byte sector at a time.
__device__ void prefetch_tile(const Arguments& args, RowTile tile, bool wanted) {
    constexpr int IN_A_SECTOR = 32 / sizeof(Matrix::Element);
    if (!VECTORIZED) tile.first.at[0] += Tile::thread_n() * (VECTOR - 1);
    Grid<Real, ROWS_PER_THREAD, (VECTOR + IN_A_SECTOR - 1) / IN_A_SECTOR>::for_each([&](int row, int sector) {
        const bool has_column =
            VECTORIZED ? tile.has_element(0) : tile.first.at[0] + sector * IN_A_SECTOR < tile.columns;
        prefetch(tile.address<Matrix>(Matrix::data(args), row, 0) + sector * IN_A_SECTOR,
                 wanted & has_column & tile.has_row(row));
    });
}

// One pass along the block's rows. Unless the kernel is LOOPED, `held` has the inputs of its one tile.
template <class Formula, class Total, bool INTO_ALL, class Held, class Keep>
__device__ auto one_pass(const Arguments& args, RowTile tile, const Held& held, Keep keep, const Norm* norms,
                         const RowValues* probed) {
    Totals<Formula, Total> totals;
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k) totals.of[k] = uniform(Formula::identity(k));
    if constexpr (LOOPED) {
        const int iterations = tile.sizes.bounds[2];
#pragma unroll 1
        for (int iteration = 0; iteration < iterations; ++iteration, tile.first.at[REDUCED_AXIS] += RowTile::LENGTH) {
            // Warps that drift apart would write their parts of a cache line at different times, at half the speed.
            if (!VECTORIZED) __syncthreads();
            if constexpr (PREFETCH_DISTANCE > 0) {
                RowTile later = tile;
                later.first.at[REDUCED_AXIS] += PREFETCH_DISTANCE * RowTile::LENGTH;
                prefetch_tile(args, later, Matrix::is_wanted(args) & (iteration + PREFETCH_DISTANCE < iterations));
            }
            const typename Formula::Inputs::template Held<RowTile> inputs(args, tile);
            accumulate<Formula>(tile, inputs, keep, norms, probed, totals.of);
        }
    } else {
        accumulate<Formula>(tile, held, keep, norms, probed, totals.of);
    }

    const auto reduced = [&](int k) {
        return row_reduce<INTO_ALL>(totals.of[k], [k](Real p, Real q) { return Formula::combine(k, p, q, 1); });
    };
    Totals<Formula, decltype(reduced(0))> combined;
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k) combined.of[k] = reduced(k);
    return combined;
}

// A thread's fragment of the row outputs: an element for each row that it finishes.
struct OutputFragment : RowTile {
    static constexpr int ROWS = (RowValues::ROWS + SCATTER_WIDTH - 1) / SCATTER_WIDTH, ELEMENTS = RowValues::ELEMENTS;
    using Values = Grid<Real, ROWS, ELEMENTS>;

    // Whether this thread has one. Of the threads that share some rows, only the first SCATTER_WIDTH finish any.
    static __device__ bool exists() { return (threadIdx.x & (END_BIT - FIRST_BIT * SCATTER_WIDTH)) == 0; }

    __device__ OutputFragment(const RowTile& tile, Offset split) : RowTile(tile) {
        first.at[REDUCED_AXIS] = split;
        first.at[1] += threadIdx.x % SCATTER_WIDTH * step;
        step *= SCATTER_WIDTH;
    }
    template <class Operand> __device__ bool has(int row, int element) const {
        const bool is_own = !REDUCE_SCATTER || threadIdx.x % SCATTER_WIDTH + row * SCATTER_WIDTH < ROWS_PER_THREAD;
        return is_own & (REDUCED_AXIS ? has_element(element) : has_row(row));
    }
};

struct Ignore { template <class... Any> __device__ void operator()(const Any&...) const {} };

// For a padding entry `is_used` is false and the tile is masked whole, so it touches no state. Its row outputs are
// still written, as zeros. `with_sums` is for a deferred matrix, whose update needs the norms and the probe's sums.
template <class Held, class Keep, class WithSums = Ignore>
__device__ void all_passes(const Arguments& args, RowTile tile, bool is_used, Offset split, const Held& held, Keep keep,
                           WithSums with_sums = {}) {
    Totals<Norms, Norm> norms;
    Totals<Probe, RowValues> probed;
    if constexpr (Norms::TERMS > 0) norms = one_pass<Norms, Norm, true>(args, tile, held, keep, nullptr, nullptr);
    if constexpr (Probe::TERMS > 0)
        probed = one_pass<Probe, RowValues, true>(args, tile, held, keep, norms.of, nullptr);
    with_sums(held, norms.of, probed.of);
    const auto totals = one_pass<Main, RowValues, false>(args, tile, held, keep, norms.of, probed.of);

    if (!OutputFragment::exists()) return;
    OutputFragment::Values results[Finish::RESULTS];
    if constexpr (LOOPED || REDUCE_SCATTER)
        Finish::evaluate(Finish::Inputs::Held<OutputFragment>(args, OutputFragment(tile, split)), nullptr, totals.of,
                         results);
    else Finish::evaluate(held, nullptr, totals.of, results);
    for (auto& result : results) result = EACH(where, uniform(is_used), result, uniform(Real(0)));
    if (Group(tile.sizes, blockIdx.x).exists) tile.kept_size() = tile.sizes.bounds[1 - REDUCED_AXIS];
    RowOutputs::write(args, OutputFragment(tile, split), results);
}
