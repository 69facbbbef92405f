// The "lines" walk. A block owns some lines of the matrix: it can sum along them, use the sums, and sum again.

// A value for each line that a thread has a part in.
using Line = Grid<Real, REDUCED ? 1 : UNROLL, REDUCED ? VECTOR : 1>;
template <class Formula> struct Totals { Line of[Formula::TERMS + 1]; };  // C++ has no empty array

// Threads share a line if their numbers differ only in the bits from FIRST_BIT up to, but not including, END_BIT.
constexpr int FIRST_BIT = REDUCED ? ACROSS : 1, END_BIT = REDUCED ? ACROSS * DOWN : ACROSS;

__shared__ Pack<Line, 1, (sizeof(Line) < 16 ? sizeof(Line) : 16)> board[ACROSS * DOWN];

// Combine a line's total across the threads that share it: into all of them, or only into the first. They
// add in the same order, and so agree.
template <bool INTO_ALL, class Combine> __device__ void share(Line& total, Combine combine) {
#pragma unroll
    for (int bit = FIRST_BIT; bit < min(END_BIT, 32); bit *= 2)
        total = each([&](Real mine) { return combine(mine, __shfl_xor_sync(~0u, mine, bit)); }, total);

    // A shuffle stays within a warp, so warps exchange their totals through shared memory.
    constexpr int STEP = FIRST_BIT > 32 ? FIRST_BIT : 32;
    if constexpr (END_BIT > STEP) {
        __syncthreads();  // other warps may still be reading the previous total from the board
        board[threadIdx.x].items[0] = total;
        __syncthreads();
        const int leader = threadIdx.x & ~(END_BIT - STEP);
        if (!INTO_ALL && leader != threadIdx.x) return;
        total = board[leader].items[0];
#pragma unroll
        for (int other = STEP; other < END_BIT; other += STEP)
            total = each(combine, total, Line(board[leader + other].items[0]));
    }
}

// Evaluate one tile, store it if this pass does, and add its terms, which are the last results, to the totals.
template <class Formula>
__device__ void visit(const Arguments& args, const Tile& tile, const Inputs::Held<Tile>& held,
                      const Line* probed, Line* totals) {
    using Values = Grid<Real, UNROLL, VECTOR>;
    Values results[Formula::RESULTS];
    Formula::evaluate(held, probed, results);
    if constexpr (Formula::RESULTS > 2 * Formula::TERMS) Out::write(args, tile, results);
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
template <class Formula, bool PROBING, class Fetch>
__device__ Totals<Formula> sweep(const Arguments& args, Tile tile, Fetch fetch, const Line* probed) {
    Totals<Formula> totals;
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k) totals.of[k] = uniform(Formula::identity(k));
#pragma unroll 1
    for (int chunk = 0; chunk < (LOOPED ? int(tile.g.bounds[2]) : 1); ++chunk) {
        visit<Formula>(args, tile, fetch(tile), probed, totals.of);
        tile.first.at[REDUCED] += REDUCED ? DOWN * UNROLL : ACROSS * VECTOR;
    }
#pragma unroll
    for (int k = 0; k < Formula::TERMS; ++k)
        share<PROBING>(totals.of[k], [k](Real p, Real q) { return Formula::combine(k, p, q, 1); });
    return totals;
}

// Where a thread's lines end up in the line outputs.
struct Ends : Tile {
    static constexpr int TURNS = Line::TURNS, ELEMENTS = Line::ELEMENTS;

    template <class Operand> __device__ bool has(int turn, int element) const {
        return REDUCED ? has_element(element) : has_turn(turn);
    }
};

template <class Fetch> __device__ void both_passes(const Arguments& args, Tile tile, Offset segment, Fetch fetch) {
    Totals<Probe> probed;
    if constexpr (Probe::TERMS > 0) probed = sweep<Probe, true>(args, tile, fetch, probed.of);
    const auto totals = sweep<Main, false>(args, tile, fetch, probed.of);

    if (threadIdx.x & (END_BIT - FIRST_BIT)) return;  // the first thread of each line writes
    tile.first.at[REDUCED] = segment;
    Line results[Finish::RESULTS];
    Finish::evaluate(Numbers::Held<Tile>(args, tile), totals.of, results);
    LineOutputs::write(args, Ends{tile}, results);
}

// The first tile of a block. With an index, this also points the arguments at that block's slot in the pool.
__device__ Tile first_tile(Arguments& args, const Geometry& g, const Index<RANK>& block) {
    const Offset chunk = block.at[1] * g.bounds[2];
    Tile tile{g, block, DOWN, g.bounds[0], g.bounds[1]};
    tile.first.at[0] = Tile::column_in(REDUCED ? block.at[0] : chunk);
    tile.first.at[1] = Tile::row_in(REDUCED ? chunk : block.at[0]);
#if INDEXED
    const Offset picked = Picker::data(args)[g.offset<Picker>(tile.first)].items[0];
    args.values[OUT].address = args.values[0].address = Matrix::data(args) + picked * g.bounds[4];
    // The lines of a padding entry are empty: it touches no state, and its sums are zero.
    if (picked < 0 || picked >= g.bounds[3]) (REDUCED ? tile.rows : tile.columns) = 0;
#endif
    return tile;
}

// Ask L2 for what a later block will load.
__device__ void look_ahead(Arguments args, const Geometry& g) {
    const bool exists = gridDim.x - blockIdx.x > AHEAD;
    const Tile tile = first_tile(args, g, g.unravel(blockIdx.x + exists * AHEAD));
#pragma unroll
    for (int turn = 0; turn < UNROLL; ++turn)
        prefetch(Matrix::data(args) + tile.offset<Matrix>(turn, 0), exists & tile.has<Matrix>(turn, 0));
}

__device__ void walk(const Arguments& given, const Geometry& g) {
    const auto block = g.unravel(blockIdx.x);
    const Offset segment = block.at[1];
    Arguments args = given;
    const Tile tile = first_tile(args, g, block);

    if constexpr (LOOPED) {
        both_passes(args, tile, segment, [&](const Tile& next) { return Inputs::Held<Tile>(args, next); });
    } else {  // a short line is loaded once, and stays in registers
        const Inputs::Held<Tile> held(args, tile);
        if constexpr (AHEAD > 0) look_ahead(given, g);
        both_passes(args, tile, segment, [&](const Tile&) -> const auto& { return held; });
    }
}
