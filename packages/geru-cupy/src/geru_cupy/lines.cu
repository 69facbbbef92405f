// The "lines" walk. A block owns some lines of the matrix: it can sum along them, use the sums, and sum again.

// A value for each line that a thread has a part in. A norm is the same for every line, so one value will do.
using Line = Grid<Real, REDUCED ? 1 : UNROLL, REDUCED ? VECTOR : 1>;
using Norm = Grid<Real>;
template <class Formula, class Total> struct Totals { Total of[Formula::TERMS + 1]; };  // C++ has no empty array

// What the index says of a block's entry.
struct Entry { bool is_used, is_stored; };

// Threads share a line if their numbers differ only in the bits from FIRST_BIT up to, but not including, END_BIT.
constexpr int FIRST_BIT = REDUCED ? ACROSS : 1, END_BIT = REDUCED ? ACROSS * DOWN : ACROSS;

template <class Total> __device__ Total& board(int thread) {
    __shared__ Pack<Total, 1, (sizeof(Total) < 16 ? sizeof(Total) : 16)> totals[ACROSS * DOWN];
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

// Evaluate one tile, store it if this pass does, and add its terms, which are the last results, to the totals.
template <class Formula, class Total>
__device__ void visit(const Arguments& args, const Tile& tile, Entry entry, const Inputs::Held<Tile>& held,
                      const Norm* norms, const Line* probed, Total* totals) {
    using Values = Grid<Real, REDUCED ? UNROLL : Total::TURNS, REDUCED ? Total::ELEMENTS : VECTOR>;
    Values results[Formula::RESULTS];
    Formula::evaluate(held, norms, probed, results);
    if constexpr (Formula::RESULTS > 2 * Formula::TERMS)
        if (entry.is_stored) Out::write(args, tile, results);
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
template <class Formula, class Total, bool INTO_ALL, class Fetch>
__device__ auto sweep(const Arguments& args, Tile tile, Entry entry, Fetch fetch, const Norm* norms,
                      const Line* probed) {
    Totals<Formula, Total> totals;
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k) totals.of[k] = uniform(Formula::identity(k));
#pragma unroll 1
    for (int chunk = 0; chunk < (LOOPED ? int(tile.g.bounds[2]) : 1); ++chunk) {
        visit<Formula>(args, tile, entry, fetch(tile), norms, probed, totals.of);
        tile.first.at[REDUCED] += REDUCED ? DOWN * UNROLL : ACROSS * VECTOR;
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

template <class Fetch>
__device__ void all_passes(const Arguments& args, Tile tile, Entry entry, Offset segment, Fetch fetch) {
    Totals<Norms, Norm> norms;
    Totals<Probe, Line> probed;
    if constexpr (Norms::TERMS > 0) norms = sweep<Norms, Norm, true>(args, tile, entry, fetch, nullptr, nullptr);
    if constexpr (Probe::TERMS > 0) probed = sweep<Probe, Line, true>(args, tile, entry, fetch, norms.of, nullptr);
    const auto totals = sweep<Main, Line, false>(args, tile, entry, fetch, norms.of, probed.of);

    if (threadIdx.x & (END_BIT - FIRST_BIT)) return;  // the first thread of each line writes
    Line results[Finish::RESULTS];
    if constexpr (LOOPED) Finish::evaluate(FinishInputs::Held<Tile>(args, tile), nullptr, totals.of, results);
    else Finish::evaluate(fetch(tile), nullptr, totals.of, results);
    if (FINISH_HAS_INPUTS && !entry.is_used)
        for (Line& result : results) result = uniform(Real(0));
    tile.first.at[REDUCED] = segment;
    LineOutputs::write(args, Ends{tile}, results);
}

// Point `address` at the slot of the pool that an index names for this tile. Returns whether there is such a slot.
template <class Slots> __device__ bool pick(const Arguments& args, const Tile& tile, void*& address) {
    const Offset picked = Slots::data(args)[tile.g.offset<Slots>(tile.first)].items[0];
    address = Matrix::data(args) + picked * tile.g.bounds[4];
    return (picked >= 0) & (picked < tile.g.bounds[3]);  // && would compile to a branch
}

// The first tile of a block. With an index, this also points the arguments at that block's slots in the pool.
__device__ Tile first_tile(Arguments& args, const Geometry& g, const Index<RANK>& block, Entry& entry) {
    const Offset chunk = block.at[1] * g.bounds[2];
    Tile tile{g, block, DOWN, g.bounds[0], g.bounds[1]};
    tile.first.at[0] = Tile::column_in(REDUCED ? block.at[0] : chunk);
    tile.first.at[1] = Tile::row_in(REDUCED ? chunk : block.at[0]);
    entry = {true, true};
#if STORES_ELSEWHERE
    entry.is_stored = pick<SlotsToWrite>(args, tile, args.values[OUT].address);
#endif
#if INDEXED
    entry.is_used = pick<SlotsToRead>(args, tile, args.values[0].address);
#if STORES_IN_PLACE
    args.values[OUT].address = args.values[0].address;
#endif
    // The lines of a padding entry are empty: it touches no state, and its sums are zero.
    if (!entry.is_used) (REDUCED ? tile.rows : tile.columns) = 0;
#endif
    return tile;
}

// Ask L2 for what a later block will load.
__device__ void look_ahead(Arguments args, const Geometry& g) {
    const bool exists = gridDim.x - blockIdx.x > AHEAD;
    Entry entry;
    const Tile tile = first_tile(args, g, g.unravel(blockIdx.x + exists * AHEAD), entry);
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn)
        prefetch(Matrix::data(args) + tile.offset<Matrix>(turn, 0), exists & tile.has<Matrix>(turn, 0));
}

__device__ void walk(const Arguments& given, const Geometry& g) {
    const auto block = g.unravel(blockIdx.x);
    const Offset segment = block.at[1];
    Arguments args = given;
    Entry entry;
    const Tile tile = first_tile(args, g, block, entry);

    if constexpr (LOOPED) {
        all_passes(args, tile, entry, segment, [&](const Tile& next) { return Inputs::Held<Tile>(args, next); });
    } else {  // a short line is loaded once, and stays in registers
        const Inputs::Held<Tile> held(args, tile);
        if constexpr (AHEAD > 0) look_ahead(given, g);
        all_passes(args, tile, entry, segment, [&](const Tile&) -> const auto& { return held; });
    }
}
