// The passes along a block's lines, which sum along them, use the sums, and sum again.

// A value for each line that a thread has a part in. A norm is the same for every line, so one value will do.
using Line = Grid<Real, REDUCED ? 1 : UNROLL, REDUCED ? VECTOR : 1>;
using Norm = Grid<Real>;
template <class Formula, class Total> struct Totals { Total of[Formula::TERMS + 1]; };  // C++ has no empty array

// Threads share a line if their numbers differ only in the bits from FIRST_BIT up to, but not including, END_BIT.
constexpr int FIRST_BIT = (REDUCED ? ACROSS : 1) * (INTERLEAVED ? STACK : 1);
constexpr int END_BIT = FIRST_BIT * (REDUCED ? DOWN : ACROSS);

// With HALVING, so many neighbours share out their lines as they sum: each is left with every SPREAD-th of them.
constexpr int SPREAD = HALVING ? (ACROSS < 32 ? ACROSS : 32) : 1;

// How much of a line a tile holds.
constexpr int CHUNK = REDUCED ? Tile::HEIGHT : Tile::WIDTH;

template <class Total> __device__ Total& board(int thread) {
    constexpr int SIZE = sizeof(Total), ALIGNMENT = SIZE % 16 ? SIZE & -SIZE : 16;
    __shared__ Pack<Total, 1, ALIGNMENT> totals[ACROSS * DOWN * STACK];
    return totals[thread].items[0];
}

// The totals of every STEP-th thread of COUNT. Neighbours go first, as in the shuffles, so that the order does not
// depend on where one warp ends.
template <class Total, int STEP, int COUNT, class Combine> __device__ Total pairwise(int first, Combine combine) {
    constexpr int HALF = COUNT / 2;
    if constexpr (COUNT == STEP) return board<Total>(first);
    else return each(combine, pairwise<Total, STEP, HALF>(first, combine),
                     pairwise<Total, STEP, HALF>(first + HALF, combine));
}

// Combine the totals of the threads in a warp that share their lines, from that bit of their numbers on.
template <int BIT, class Total, class Combine> __device__ auto across_a_warp(const Total& total, Combine combine) {
    if constexpr (BIT >= END_BIT || BIT >= 32) {
        return total;
    } else if constexpr (HALVING && Total::TURNS > 1) {  // of each two lines, keep one and hand over the other
        Grid<Real, (Total::TURNS + 1) / 2> half;
        half.for_each([&](int pair, int) {
            const Real even = total(2 * pair, 0), odd = total(min(2 * pair + 1, Total::TURNS - 1), 0);
            const bool keeps_odd = threadIdx.x & BIT;
            half(pair, 0) = combine(keeps_odd ? odd : even, __shfl_xor_sync(~0u, keeps_odd ? even : odd, BIT));
        });
        return across_a_warp<2 * BIT>(half, combine);
    } else {
        const auto both = each([&](Real mine) { return combine(mine, __shfl_xor_sync(~0u, mine, BIT)); }, total);
        return across_a_warp<2 * BIT>(both, combine);
    }
}

// Combine a line's total across the threads that share it: into all of them, or only into those that finish it. They
// add in the same order, and so agree.
template <bool INTO_ALL, class Total, class Combine> __device__ auto share(const Total& total, Combine combine) {
    auto own = across_a_warp<FIRST_BIT>(total, combine);
    using Own = decltype(own);

    // A shuffle stays within a warp, so warps exchange their totals through shared memory.
    constexpr int STEP = FIRST_BIT > 32 ? FIRST_BIT : 32;
    if constexpr (END_BIT > STEP) {
        __syncthreads();  // other warps may still be reading the previous total from the board
        board<Own>(threadIdx.x) = own;
        __syncthreads();
        const int leader = threadIdx.x & ~(END_BIT - STEP);
        if (INTO_ALL || leader == threadIdx.x) own = pairwise<Own, STEP, END_BIT>(leader, combine);
    }
    if constexpr (INTO_ALL && Own::TURNS < Total::TURNS) {
        Total all;
        all.for_each([&](int line, int) { all(line, 0) = __shfl_sync(~0u, own(line / SPREAD, 0), line, SPREAD); });
        return all;
    } else {
        return own;
    }
}

// Evaluate one tile, hand any new matrix to `keep`, and add the terms, which are the last results, to the totals.
template <class Formula, class Total, class Held, class Keep>
__device__ void visit(const Tile& tile, const Held& held, Keep keep, const Norm* norms, const Line* probed,
                      Total* totals) {
    using Values = Grid<Real, REDUCED ? UNROLL : Total::TURNS, REDUCED ? Total::ELEMENTS : VECTOR>;
    Values results[Formula::RESULTS];
    Formula::evaluate(held, norms, probed, results);
    if constexpr (Formula::RESULTS > 2 * Formula::TERMS) keep(tile, results);
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k)
        Values::for_each([&](int turn, int element) {
            Real& total = totals[k](turn, element);
            const Values* factors = results + Formula::RESULTS - 2 * (Formula::TERMS - k);
            const Real more = Formula::combine(k, total, factors[0](turn, element), factors[1](turn, element));
            total = (REDUCED ? tile.has_turn(turn) : tile.has_element(element)) ? more : total;  // not past the end
        });
}

// Ask L2 for a tile of the matrix, whose stride along a row is 1. A thread asks for a run of each of its rows.
__device__ void prefetch_tile(const Arguments& args, Tile tile, bool wanted) {
    constexpr int IN_A_SECTOR = 32 / sizeof(Matrix::Element);
    if (!PACKED) tile.first.at[0] += Tile::across() * (VECTOR - 1);
    Grid<Real, UNROLL, (VECTOR + IN_A_SECTOR - 1) / IN_A_SECTOR>::for_each([&](int turn, int sector) {
        const bool has_column = PACKED ? tile.has_element(0) : tile.first.at[0] + sector * IN_A_SECTOR < tile.columns;
        prefetch(tile.address<Matrix>(Matrix::data(args), turn, 0) + sector * IN_A_SECTOR,
                 wanted & has_column & tile.has_turn(turn));
    });
}

// One pass along the block's lines. Unless the variant is looped, `held` has the inputs of the one tile.
template <class Formula, class Total, bool INTO_ALL, class Held, class Keep>
__device__ auto sweep(const Arguments& args, Tile tile, const Held& held, Keep keep, const Norm* norms,
                      const Line* probed) {
    Totals<Formula, Total> totals;
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k) totals.of[k] = uniform(Formula::identity(k));
    if constexpr (LOOPED) {
        const int chunks = tile.g.bounds[2];
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; ++chunk, tile.first.at[REDUCED] += CHUNK) {
            // Warps that drift apart would write their parts of a cache line at different times, at half the speed.
            if (!PACKED) __syncthreads();
            if constexpr (AHEAD > 0) {
                Tile later = tile;
                later.first.at[REDUCED] += AHEAD * CHUNK;
                prefetch_tile(args, later, Matrix::is_wanted(args) & (chunk + AHEAD < chunks));
            }
            const typename Formula::Inputs::template Held<Tile> inputs(args, tile);
            visit<Formula>(tile, inputs, keep, norms, probed, totals.of);
        }
    } else {
        visit<Formula>(tile, held, keep, norms, probed, totals.of);
    }

    const auto shared = [&](int k) {
        return share<INTO_ALL>(totals.of[k], [k](Real p, Real q) { return Formula::combine(k, p, q, 1); });
    };
    Totals<Formula, decltype(shared(0))> combined;
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k) combined.of[k] = shared(k);
    return combined;
}

// The lines that a thread finishes, and where they end up in the line outputs.
struct Ends : Tile {
    static constexpr int TURNS = (Line::TURNS + SPREAD - 1) / SPREAD, ELEMENTS = Line::ELEMENTS;
    using Values = Grid<Real, TURNS, ELEMENTS>;

    // Whether this thread is among the first of those that share its lines. The others finish none.
    static __device__ bool are_here() { return (threadIdx.x & (END_BIT - FIRST_BIT * SPREAD)) == 0; }

    __device__ Ends(const Tile& tile, Offset segment) : Tile(tile) {
        first.at[REDUCED] = segment;
        first.at[1] += threadIdx.x % SPREAD * step;
        step *= SPREAD;
    }
    template <class Operand> __device__ bool has(int turn, int element) const {
        const bool is_own = !HALVING || threadIdx.x % SPREAD + turn * SPREAD < UNROLL;
        return is_own & (REDUCED ? has_element(element) : has_turn(turn));
    }
};

// A padding entry, which is one that is not used, has no lines: it touches no state. Its line outputs are zeros.
template <class Held, class Keep> __device__ void all_passes(const Arguments& args, Tile tile, bool is_used,
                                                             Offset segment, const Held& held, Keep keep) {
    Totals<Norms, Norm> norms;
    Totals<Probe, Line> probed;
    if constexpr (Norms::TERMS > 0) norms = sweep<Norms, Norm, true>(args, tile, held, keep, nullptr, nullptr);
    if constexpr (Probe::TERMS > 0) probed = sweep<Probe, Line, true>(args, tile, held, keep, norms.of, nullptr);
    const auto totals = sweep<Main, Line, false>(args, tile, held, keep, norms.of, probed.of);

    if (!Ends::are_here()) return;
    Ends::Values results[Finish::RESULTS];
    if constexpr (LOOPED || HALVING)
        Finish::evaluate(Finish::Inputs::Held<Ends>(args, Ends(tile, segment)), nullptr, totals.of, results);
    else Finish::evaluate(held, nullptr, totals.of, results);
    for (auto& result : results) result = EACH(where, uniform(is_used), result, uniform(Real(0)));
    if (Group(tile.g, blockIdx.x).exists) tile.lines() = tile.g.bounds[1 - REDUCED];
    LineOutputs::write(args, Ends(tile, segment), results);
}
