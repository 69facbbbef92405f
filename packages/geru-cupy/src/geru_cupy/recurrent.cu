// The recurrent family: a kernel for steps and for updates with `reduce`, and one for scans. Both make the passes of
// row_sums.cu. See geru.toolkit.RecurrentSpec for the bounds and the divisors.

// The slot, or -1 if it is the null slot.
template <class Slot> __device__ Slot unless_null(Slot slot) {
#ifdef NULL_SLOT
    if (slot == NULL_SLOT) return -1;
#endif
    return slot;
}

#if !SCAN
// The step kernel. A block owns some rows of the matrix, or one split of them, and makes its passes along them once.

// Whether the slots that a block's entry reads and writes are inside the pool.
struct Entry { bool is_used, is_stored; };

// Point `address` at the slot of the pool that an index names for this tile. Returns whether there is such a slot.
template <class Slots> __device__ bool pick(const Arguments& args, const RowTile& tile, void*& address) {
    const Offset picked = unless_null(Slots::data(args)[tile.sizes.offset<Slots>(tile.first)].items[0]);
    address = Matrix::data(args) + picked * tile.sizes.bounds[4];
    return (picked >= 0) & (picked < tile.sizes.bounds[3]);  // && would compile to a branch
}

// The first tile of a block. With an index, this also points the arguments at that block's slots in the pool.
__device__ RowTile first_tile(Arguments& args, const LaunchArgs& sizes, const Index<RANK>& block, Entry& entry) {
    const Offset skipped = block.at[1] * sizes.bounds[2];  // the tiles of the splits before this one
    RowTile tile{{sizes, block, THREADS_M, sizes.bounds[0], sizes.bounds[1]}};
    tile.first.at[0] = Tile::column_in(REDUCED_AXIS ? block.at[0] : skipped);
    tile.first.at[1] = Tile::row_in(REDUCED_AXIS ? skipped : block.at[0]);
    entry = {true, true};
#if STORES_ELSEWHERE
    entry.is_stored = pick<SlotsToWrite>(args, tile, args.values[OUT].address);
#endif
#if INDEXED
    entry.is_used = pick<SlotsToRead>(args, tile, args.values[0].address);
#if STORES_IN_PLACE
    args.values[OUT].address = args.values[0].address;
#endif
    if (!entry.is_used) tile.kept_size() = 0;
#endif
    return tile;
}

// Ask L2 for what a later block will load.
__device__ void prefetch_later_block(Arguments args, const LaunchArgs& sizes) {
    const bool exists = gridDim.x - blockIdx.x > PREFETCH_DISTANCE;
    Entry entry;
    const RowTile tile =
        first_tile(args, sizes, Group(sizes, blockIdx.x + exists * PREFETCH_DISTANCE).coordinates(sizes), entry);
    prefetch_tile(args, tile, exists);
}

__device__ void run_block(const Arguments& given, const LaunchArgs& sizes) {
    const Group group(sizes, blockIdx.x);
    const auto block = group.coordinates(sizes);
    const Offset split = block.at[1];
    Arguments args = given;
    Entry entry;
    RowTile tile = first_tile(args, sizes, block, entry);
    if (!group.exists) tile.kept_size() = 0;
    const auto keep = [&](const RowTile& part, const auto* results) {
        if (entry.is_stored) Out::write(args, part, results);
    };

    if constexpr (LOOPED) {
        all_passes(args, tile, entry.is_used, split, nullptr, keep);
    } else {  // a short row is loaded once, and stays in registers
        const Inputs::Held<RowTile> held(args, tile);
        if constexpr (PREFETCH_DISTANCE > 0) prefetch_later_block(given, sizes);
        all_passes(args, tile, entry.is_used, split, held, keep);
    }
}

#else
// The scan kernel. A block owns some rows of one state, and makes its passes along them once for each token.

constexpr int ENTRY = RANK - 2, TOKEN = RANK - 1;

// The integer of an entry or a token, from the index, the store or the offsets. It is 0 where there is none.
template <class Integers>
__device__ Offset integer(const Arguments& args, const LaunchArgs& sizes, const Index<RANK>& at, bool exists) {
    return load<typename Integers::Element>(Integers::data(args) + sizes.offset<Integers>(at), exists).items[0];
}

// The slot at a place in an entry's table, or -1 if the table ends before that.
template <class Table, class Width>
__device__ Offset in_table(const Arguments& args, const LaunchArgs& sizes, Index<RANK> at, Offset place, bool exists) {
    at.at[TOKEN] = place;
    exists &= place < Offset(args.values[Width::NUMBER].number);
    const Offset slot = integer<Table>(args, sizes, at, exists);
    return exists ? slot : -1;
}

// A block's tokens, and the slot that it reads, which is -1 for padding.
struct Sequence { Offset first, end, slot; };

// With offsets, this also turns the block's coordinate into the number of its entry.
__device__ Sequence sequence_of(const Arguments& args, const LaunchArgs& sizes, Index<RANK>& block) {
    const Offset slots = sizes.bounds[3], tokens = sizes.bounds[5], entries = sizes.bounds[6];
    Offset first = 0, end = tokens;
#if HAS_OFFSETS
    const Offset next = block.at[ENTRY];
    if (next <= entries) end = integer<Offsets>(args, sizes, block, true);
    block.at[ENTRY] = next - 1;
    first = max(Offset(0), min(integer<Offsets>(args, sizes, block, next > 0), tokens));
    end = min(end, tokens);
#endif
    Offset slot = block.at[ENTRY];
    const bool is_entry = (slot >= 0) & (slot < entries);
#if HAS_ACCEPTED
    const Offset place = max(integer<Accepted>(args, sizes, block, is_entry), Offset(1)) - 1;
    slot = unless_null(in_table<SlotsToRead, IndexWidth>(args, sizes, block, place, is_entry));
#elif HAS_INDEX
    slot = unless_null(integer<SlotsToRead>(args, sizes, block, is_entry));
#endif
    return {first, end, is_entry & (slot >= 0) & (slot < slots) ? slot : -1};
}

#if HAS_STORE
// The slot that takes the state after the token at these coordinates.
__device__ Offset slot_after(const Arguments& args, const LaunchArgs& sizes, const Index<RANK>& at, Sequence own) {
#if HAS_STORE_WIDTH
    return unless_null(in_table<SlotsToWrite, StoreWidth>(args, sizes, at, at.at[TOKEN] - own.first, true));
#elif STORES_LAST
    return at.at[TOKEN] == own.end - 1 ? unless_null(integer<SlotsToWrite>(args, sizes, at, true)) : -1;
#else
    return unless_null(integer<SlotsToWrite>(args, sizes, at, true));
#endif
}
#endif

// The arguments, with a matrix moved to a slot of the pool.
template <class Pool> __device__ Arguments at_slot(Arguments args, const LaunchArgs& sizes, Offset slot) {
    args.values[Pool::NUMBER].address = Pool::data(args) + slot * sizes.bounds[4];
    return args;
}

template <class F> __device__ void for_each_tile(RowTile tile, F f) {
#pragma unroll 1
    for (int iteration = 0; iteration < (LOOPED ? int(tile.sizes.bounds[2]) : 1);
         ++iteration, tile.first.at[REDUCED_AXIS] += RowTile::LENGTH)
        f(tile);
}

// The state between tokens, in the arithmetic type: in registers, or for long rows in scratch memory.
// A thread reads there only what it has written itself.
#if IN_SCRATCH
struct Carried {
    template <class Values> __device__ void put(const Arguments& args, const RowTile& tile, const Values* values) {
        State::write(args, tile, values);
    }
    __device__ auto get(const Arguments& args, const RowTile& tile) const {
        return State::Fetched<RowTile>(args, tile);
    }
};
#else
struct Carried {
    Grid<Real, ROWS_PER_THREAD, VECTOR> parts[Matrix::PARTS];

    template <class Values> __device__ void put(const Arguments&, const RowTile&, const Values* values) {
#pragma unroll
        for (int k = 0; k < Matrix::PARTS; ++k) parts[k] = values[k];
    }
    __device__ const Carried& get(const Arguments&, const RowTile&) const { return *this; }
};
#endif

// The inputs of a token or of a pending update, and the state as it was before that.
template <class Held, class Before> struct WithState : Held {
    Before state;

    template <class Operand> __device__ const auto& input(int part) const {
        if constexpr (Operand::NUMBER == State::NUMBER) return state.parts[part];
        else return Held::template input<Operand>(part);
    }
};
template <class Held, class Before> WithState(Held, Before) -> WithState<Held, Before>;

template <class WithSums = Ignore> __device__ void one_token(const Arguments& args, const RowTile& tile, bool is_used,
                                                             Carried& state, WithSums with_sums = {}) {
    const auto keep = [&](const RowTile& part, const auto* results) { state.put(args, part, results); };
#if IN_SCRATCH
    all_passes(args, tile, is_used, 0, nullptr, keep, with_sums);
#else
    all_passes(args, tile, is_used, 0, WithState{Inputs::Held<RowTile>(args, tile), state}, keep, with_sums);
#endif
}

// Write the state to a slot, unless that is outside the pool.
__device__ void save(const Arguments& args, const RowTile& tile, const Carried& state, Offset slot) {
#if HAS_TARGET
    if (slot < 0 || slot >= tile.sizes.bounds[3]) return;
    const Arguments moved = at_slot<Target>(args, tile.sizes, slot);
    for_each_tile(tile, [&](const RowTile& part) { Target::write(moved, part, state.get(args, part).parts); });
#endif
}

// Give a value to the row outputs of tokens that do not run. Those of a padding entry are zeros.
__device__ void fill_outputs(const Arguments& args, RowTile tile, Sequence own, Real value) {
    if (!OutputFragment::exists()) return;
    OutputFragment::Values values[Finish::RESULTS];
    for (auto& part : values) part = uniform(value);
    for (tile.first.at[TOKEN] = own.first; tile.first.at[TOKEN] < own.end; ++tile.first.at[TOKEN])
        RowOutputs::write(args, OutputFragment(tile, 0), values);
}

// The loop over the tokens. It is below, or for a deferred matrix in deferred.cu.
__device__ void run_tokens(const Arguments&, const LaunchArgs&, RowTile, Sequence, bool is_used, Carried&);

__device__ void run_block(const Arguments& args, const LaunchArgs& sizes) {
    const Group group(sizes, blockIdx.x);
    auto block = group.coordinates(sizes);
    const Sequence own = sequence_of(args, sizes, block);
    RowTile tile{{sizes, block, THREADS_M, sizes.bounds[0], sizes.bounds[1]}};
    tile.first.at[0] = Tile::column_in(REDUCED_AXIS ? block.at[0] : 0);
    tile.first.at[1] = Tile::row_in(REDUCED_AXIS ? 0 : block.at[0]);
    // The groups of a block all have the same tokens, and must reach the same shuffles and barriers. So if there are
    // several, one that has no state does not return early, but goes through the tokens with its tile masked.
    if ((GROUPS_PER_BLOCK == 1 && own.slot < 0) || own.first >= own.end) return fill_outputs(args, tile, own, 0);
    const bool is_used = own.slot >= 0;
    if (!is_used || !group.exists) tile.kept_size() = 0;

    Carried state;
    const Arguments moved = at_slot<Matrix>(args, sizes, own.slot);
    for_each_tile(tile, [&](const RowTile& part) {
        Matrix::Fetched<RowTile> fetched(moved, part);
        state.put(args, part, fetched.parts);
    });
    run_tokens(args, sizes, tile, own, is_used, state);
}

#if !DEFERRED
__device__ void run_tokens(const Arguments& args, const LaunchArgs& sizes, RowTile tile, Sequence own, bool is_used,
                           Carried& state) {
#pragma unroll 1
    for (tile.first.at[TOKEN] = own.first; tile.first.at[TOKEN] < own.end; ++tile.first.at[TOKEN]) {
#if HAS_STORE
        const Offset slot = slot_after(args, sizes, tile.first, own);
        one_token(args, tile, is_used, state);
        save(args, tile, state, slot);
#else
        one_token(args, tile, is_used, state);
#endif
    }
    if (!HAS_STORE) save(args, tile, state, own.slot);
}
#endif
#endif
