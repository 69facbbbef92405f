// The "lines" walk. A block owns some lines of the matrix, and makes its passes along them once.

// What the index says of a block's entry.
struct Entry { bool is_used, is_stored; };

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
    if (!entry.is_used) tile.lines() = 0;
#endif
    return tile;
}

// Ask L2 for what a later block will load.
__device__ void look_ahead(Arguments args, const Geometry& g) {
    const bool exists = gridDim.x - blockIdx.x > AHEAD;
    Entry entry;
    const Tile tile = first_tile(args, g, Group(g, blockIdx.x + exists * AHEAD).coordinates(g), entry);
    prefetch_tile(args, tile, exists);
}

__device__ void walk(const Arguments& given, const Geometry& g) {
    const Group group(g, blockIdx.x);
    const auto block = group.coordinates(g);
    const Offset segment = block.at[1];
    Arguments args = given;
    Entry entry;
    Tile tile = first_tile(args, g, block, entry);
    if (!group.exists) tile.lines() = 0;
    const auto keep = [&](const Tile& part, const auto* results) {
        if (entry.is_stored) Out::write(args, part, results);
    };

    if constexpr (LOOPED) {
        all_passes(args, tile, entry.is_used, segment, nullptr, keep);
    } else {  // a short line is loaded once, and stays in registers
        const Inputs::Held<Tile> held(args, tile);
        if constexpr (AHEAD > 0) look_ahead(given, g);
        all_passes(args, tile, entry.is_used, segment, held, keep);
    }
}
