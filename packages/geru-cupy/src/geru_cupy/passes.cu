// The passes along a block's lines, which sum along them, use the sums, and sum again.

// A value for each line that a thread has a part in. A norm is the same for every line, so one value will do.
using Line = Grid<Real, REDUCED ? 1 : UNROLL, REDUCED ? VECTOR : 1>;
using Norm = Grid<Real>;
template <class Formula, class Total> struct Totals { Total of[Formula::TERMS + 1]; };  // C++ has no empty array

// Threads share a line if their numbers differ only in the bits from FIRST_BIT up to, but not including, END_BIT.
constexpr int FIRST_BIT = (REDUCED ? ACROSS : 1) * (INTERLEAVED ? STACK : 1);
constexpr int END_BIT = FIRST_BIT * (REDUCED ? DOWN : ACROSS);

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

// Combine a line's total across the threads that share it: into all of them, or only into the first. They
// add in the same order, and so agree.
template <bool INTO_ALL, class Total, class Combine> __device__ void share(Total& total, Combine combine) {
#pragma unroll
    for (int bit = FIRST_BIT; bit < min(END_BIT, 32); bit *= 2)
        total = each([&](Real mine) { return combine(mine, __shfl_xor_sync(~0u, mine, bit)); }, total);

    // A shuffle stays within a warp, so warps exchange their totals through shared memory.
    constexpr int STEP = FIRST_BIT > 32 ? FIRST_BIT : 32;
    if constexpr (END_BIT > STEP) {
        __syncthreads();  // other warps may still be reading the previous total from the board
        board<Total>(threadIdx.x) = total;
        __syncthreads();
        const int leader = threadIdx.x & ~(END_BIT - STEP);
        if (!INTO_ALL && leader != threadIdx.x) return;
        total = pairwise<Total, STEP, END_BIT>(leader, combine);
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

// One pass along the block's lines. `fetch` gives the inputs of a tile.
template <class Formula, class Total, bool INTO_ALL, class Fetch, class Keep>
__device__ auto sweep(Tile tile, Fetch fetch, Keep keep, const Norm* norms, const Line* probed) {
    Totals<Formula, Total> totals;
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k) totals.of[k] = uniform(Formula::identity(k));
#pragma unroll 1
    for (int chunk = 0; chunk < (LOOPED ? int(tile.g.bounds[2]) : 1); ++chunk) {
        tile.peel([&](const Tile& part) { visit<Formula>(part, fetch(part), keep, norms, probed, totals.of); });
        tile.first.at[REDUCED] += CHUNK;
    }
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k)
        share<INTO_ALL>(totals.of[k], [k](Real p, Real q) { return Formula::combine(k, p, q, 1); });
    return totals;
}

// Where a thread's lines end up in the line outputs.
struct Ends : Tile {
    static constexpr int TURNS = Line::TURNS, ELEMENTS = Line::ELEMENTS;

    template <class Operand> __device__ bool has(int turn, int element) const {
        return REDUCED ? has_element(element) : has_turn(turn);
    }
};

// A padding entry, which is one that is not used, has no lines: it touches no state. Its line outputs are zeros.
template <class Fetch, class Keep>
__device__ void all_passes(const Arguments& args, Tile tile, bool is_used, Offset segment, Fetch fetch, Keep keep) {
    Totals<Norms, Norm> norms;
    Totals<Probe, Line> probed;
    if constexpr (Norms::TERMS > 0) norms = sweep<Norms, Norm, true>(tile, fetch, keep, nullptr, nullptr);
    if constexpr (Probe::TERMS > 0) probed = sweep<Probe, Line, true>(tile, fetch, keep, norms.of, nullptr);
    const auto totals = sweep<Main, Line, false>(tile, fetch, keep, norms.of, probed.of);

    if (threadIdx.x & (END_BIT - FIRST_BIT)) return;  // the first thread of each line writes
    Line results[Finish::RESULTS];
    if constexpr (LOOPED) Finish::evaluate(FinishInputs::Held<Tile>(args, tile), nullptr, totals.of, results);
    else Finish::evaluate(fetch(tile), nullptr, totals.of, results);
    for (Line& result : results) result = EACH(where, uniform(is_used), result, uniform(Real(0)));
    if (Group(tile.g, blockIdx.x).exists) tile.lines() = tile.g.bounds[1 - REDUCED];
    tile.first.at[REDUCED] = segment;
    LineOutputs::write(args, Ends{tile}, results);
}
