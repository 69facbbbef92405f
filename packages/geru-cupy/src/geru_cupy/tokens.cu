// The "tokens" walk. A block owns some lines of one state, and makes its passes along them for each token in turn.

constexpr int ENTRY = RANK - 2, TOKEN = RANK - 1;

// The integer of an entry or a token, from the index, the store or the offsets. It is 0 where there is none.
template <class Integers> __device__ Offset integer(const Arguments& args, const Geometry& g, const Index<RANK>& at,
                                                    bool exists) {
    return load<typename Integers::Element>(Integers::data(args) + g.offset<Integers>(at), exists).items[0];
}

// A block's tokens, and the slot that it reads, which is -1 for padding.
struct Sequence { Offset first, end, slot; };

// With offsets, this also turns the block's coordinate into the number of its entry.
__device__ Sequence sequence_of(const Arguments& args, const Geometry& g, Index<RANK>& block) {
    const Offset slots = g.bounds[3], tokens = g.bounds[5], entries = g.bounds[6];
    Offset first = 0, end = tokens;
#if HAS_OFFSETS
    const Offset next = block.at[ENTRY];
    if (next <= entries) end = integer<Offsets>(args, g, block, true);
    block.at[ENTRY] = next - 1;
    first = max(Offset(0), min(integer<Offsets>(args, g, block, next > 0), tokens));
    end = min(end, tokens);
#endif
    Offset slot = block.at[ENTRY];
    const bool is_entry = (slot >= 0) & (slot < entries);
#if HAS_INDEX
    slot = integer<SlotsToRead>(args, g, block, is_entry);
#endif
    return {first, end, is_entry & (slot >= 0) & (slot < slots) ? slot : -1};
}

// The arguments, with a matrix moved to a slot of the pool.
template <class Pool> __device__ Arguments at_slot(Arguments args, const Geometry& g, Offset slot) {
    args.values[Pool::NUMBER].address = Pool::data(args) + slot * g.bounds[4];
    return args;
}

template <class F> __device__ void for_each_chunk(Tile tile, F f) {
#pragma unroll 1
    for (int chunk = 0; chunk < (LOOPED ? int(tile.g.bounds[2]) : 1); ++chunk, tile.first.at[REDUCED] += CHUNK) f(tile);
}

// The state between tokens, in the arithmetic type: in registers, or for long lines in scratch memory.
// A thread reads there only what it has written itself.
#if IN_SCRATCH
struct Carried {
    template <class Values> __device__ void put(const Arguments& args, const Tile& tile, const Values* values) {
        State::write(args, tile, values);
    }
    __device__ auto get(const Arguments& args, const Tile& tile) const { return State::Fetched<Tile>(args, tile); }
};
#else
struct Carried {
    Grid<Real, UNROLL, VECTOR> parts[Matrix::PARTS];

    template <class Values> __device__ void put(const Arguments&, const Tile&, const Values* values) {
#pragma unroll
        for (int k = 0; k < Matrix::PARTS; ++k) parts[k] = values[k];
    }
    __device__ const Carried& get(const Arguments&, const Tile&) const { return *this; }
};

// A token's inputs, and the state as it was before that token.
struct WithState : Inputs::Held<Tile> {
    Carried state;

    template <class Operand> __device__ const auto& input(int part) const {
        if constexpr (Operand::NUMBER == State::NUMBER) return state.parts[part];
        else return Inputs::Held<Tile>::input<Operand>(part);
    }
};
#endif

__device__ void one_token(const Arguments& args, const Tile& tile, bool is_used, Carried& state) {
    const auto keep = [&](const Tile& part, const auto* results) { state.put(args, part, results); };
#if IN_SCRATCH
    all_passes(args, tile, is_used, 0, nullptr, keep);
#else
    all_passes(args, tile, is_used, 0, WithState{Inputs::Held<Tile>(args, tile), state}, keep);
#endif
}

__device__ void save(const Arguments& args, const Tile& tile, const Carried& state, Offset slot) {
#if HAS_TARGET
    if (slot < 0 || slot >= tile.g.bounds[3]) return;
    const Arguments moved = at_slot<Target>(args, tile.g, slot);
    for_each_chunk(tile, [&](const Tile& part) { Target::write(moved, part, state.get(args, part).parts); });
#endif
}

__device__ void write_zeros(const Arguments& args, Tile tile, Sequence own) {
    if (!Ends::are_here()) return;
    const Ends::Values zeros[Finish::RESULTS] = {};
    for (tile.first.at[TOKEN] = own.first; tile.first.at[TOKEN] < own.end; ++tile.first.at[TOKEN])
        LineOutputs::write(args, Ends(tile, 0), zeros);
}

__device__ void walk(const Arguments& args, const Geometry& g) {
    const Group group(g, blockIdx.x);
    auto block = group.coordinates(g);
    const Sequence own = sequence_of(args, g, block);
    Tile tile{g, block, DOWN, g.bounds[0], g.bounds[1]};
    tile.first.at[0] = Tile::column_in(REDUCED ? block.at[0] : 0);
    tile.first.at[1] = Tile::row_in(REDUCED ? 0 : block.at[0]);
    // The groups of a stack all have the same tokens. They keep in step, so those with no state go along with no lines.
    if ((STACK == 1 && own.slot < 0) || own.first >= own.end) return write_zeros(args, tile, own);
    const bool is_used = own.slot >= 0;
    if (!is_used || !group.exists) tile.lines() = 0;

    Carried state;
    const Arguments moved = at_slot<Matrix>(args, g, own.slot);
    for_each_chunk(tile, [&](const Tile& part) {
        Matrix::Fetched<Tile> fetched(moved, part);
        fetched.settle();
        state.put(args, part, fetched.parts);
    });
#pragma unroll 1
    for (tile.first.at[TOKEN] = own.first; tile.first.at[TOKEN] < own.end; ++tile.first.at[TOKEN]) {
#if HAS_STORE
        const Offset slot = integer<SlotsToWrite>(args, g, tile.first, true);
        one_token(args, tile, is_used, state);
        save(args, tile, state, slot);
#else
        one_token(args, tile, is_used, state);
#endif
    }
    if (!HAS_STORE) save(args, tile, state, own.slot);
}
