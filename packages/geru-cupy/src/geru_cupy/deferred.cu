// The recurrent family on a deferred matrix: a scan that begins by applying the pending updates to its state. A step is
// a scan of one token. See geru.toolkit.Deferral for what each kind of call writes.

using TileValues = Grid<Real, ROWS_PER_THREAD, VECTOR>;

// The buffer has its slots on the axis of the entries, and its updates on that of the tokens.
__device__ RowTile at_update(RowTile tile, Offset slot, Offset update) {
    tile.first.at[ENTRY] = slot;
    tile.first.at[TOKEN] = update;
    return tile;
}

// The copy that belongs to the group's first row. No other group writes that. A group with no state reads 0.
__device__ int load_count(const Arguments& args, RowTile tile, Offset slot) {
    Index<RANK> corner = at_update(tile, slot, 0).first;
    corner.at[0] -= Tile::column_in(0);
    corner.at[1] -= Tile::row_in(0);
    return integer<RowCounts>(args, tile.sizes, corner, tile.kept_size() > 0);
}

// Ask L2 for the thread's first element of each of those operands.
template <class... Operands> __device__ void prefetch_first(const Arguments& args, const RowTile& tile) {
    (prefetch(tile.address<Operands>(Operands::data(args), 0, 0), tile.has<Operands>(0, 0)), ...);
}

// S = decays[j] * S + xs[j] ys[j]^T, for each pending update j in turn.
__device__ void apply_pending(const Arguments& args, const RowTile& tile, Offset slot, int pending, Carried& state) {
    // The loop below would otherwise wait for memory once for each update.
#pragma unroll 1
    for (int update = 0; !LOOPED && update < pending; ++update)
        prefetch_first<Xs, Ys, Decays>(args, at_update(tile, slot, update));
#pragma unroll 1
    for (int update = 0; update < pending; ++update)
        for_each_tile(tile, [&](const RowTile& part) {
            TileValues results[Loop::RESULTS];
            const List<Xs, Ys, Decays>::Held<RowTile> inputs(args, at_update(part, slot, update));
            Loop::evaluate(WithState{inputs, state.get(args, part)}, nullptr, nullptr, results);
            state.put(args, part, results);
        });
}

// Many threads have each element of a vector. The one that has it in the first row or column writes it.
template <class Operand, class F> __device__ void store_once(const Arguments& args, RowTile tile, F element_at) {
    const bool is_first = (tile.kept_size() > 0) & (Operand::PER_ELEMENT || tile.first.at[0] == 0) &
                          (Operand::PER_ROW || tile.first.at[1] == 0);
    using Own = Grid<Real, Operand::PER_ROW ? ROWS_PER_THREAD : 1, Operand::PER_ELEMENT ? VECTOR : 1>;
    Own::for_each([&](int row, int element) {
        auto* const to = tile.address<Operand>(Operand::data(args), row, element);
        store<sizeof(*to)>(to, element_at(row, element), is_first & tile.has<Operand>(row, element));
    });
}

template <class Operand>
__device__ void write_once(const Arguments& args, const RowTile& tile, const TileValues* parts) {
    store_once<Operand>(args, tile, [&](int row, int element) {
        Real values[Operand::PARTS];
#pragma unroll
        for (int k = 0; k < Operand::PARTS; ++k) values[k] = parts[k](row, element);
        return rounded<typename Operand::Part>(values);
    });
}

__device__ void write_counts(const Arguments& args, const RowTile& tile, Offset slot, int count) {
    if (slot < 0 || slot >= tile.sizes.bounds[3]) return;
    for_each_tile(at_update(tile, slot, 0), [&](const RowTile& part) {
        store_once<RowCounts>(args, part, [&](int, int) { return count; });
        store_once<ColumnCounts>(args, part, [&](int, int) { return count; });
    });
}

// xs[update] = alpha * (x - probed), ys[update] = y, decays[update] = decay
template <class Held> __device__ void append(const Arguments& args, const RowTile& tile, Offset slot, int update,
                                             const Held& held, const Norm* norms, const RowValues* probed) {
#if APPENDS
    for_each_tile(tile, [&](const RowTile& part) {
        TileValues results[Append::RESULTS];
        if constexpr (LOOPED) Append::evaluate(Append::Inputs::Held<RowTile>(args, part), norms, probed, results);
        else Append::evaluate(held, norms, probed, results);
        write_once<NewXs>(args, at_update(part, slot, update), results);
        write_once<NewYs>(args, at_update(part, slot, update), results + Matrix::PARTS);
        write_once<NewDecays>(args, at_update(part, slot, update), results + 2 * Matrix::PARTS);
    });
#endif
}

// Whether a call stores the state, and the count after it.
struct Outcome { bool is_due; int count; };

__device__ Outcome outcome_of(int count, Offset tokens) {
    const int pending = count % DRAFT;
    if (IS_APPEND) return pending + tokens >= CAPACITY ? Outcome{true, 0} : Outcome{false, pending + int(tokens)};
    if (IS_FOLD) return {pending > 0, count - pending};
    if (!IS_DRAFT) return {IS_WRITE, 0};
    const bool is_due = pending > 0 && pending + tokens > CAPACITY;
    return {is_due, (is_due ? 0 : pending) + DRAFT * int(min(tokens, Offset(CAPACITY)))};
}

__device__ void run_tokens(const Arguments& args, const LaunchArgs& sizes, RowTile tile, Sequence own, bool is_used,
                           Carried& state) {
    const int count = load_count(args, tile, own.slot), pending = count % DRAFT;
    apply_pending(args, tile, own.slot, pending, state);
    __syncthreads();  // every thread has read the count before any writes it

    if (IS_STEP) own.end = own.first + 1;
    const Outcome outcome = outcome_of(count, own.end - own.first);
    if ((IS_DRAFT || IS_FOLD) && outcome.is_due) save(args, tile, state, own.slot);
    if (IS_DRAFT && HAS_OFFSETS) {
        fill_outputs(args, tile, {own.first + CAPACITY, own.end}, __int_as_float(0x7fffffff));  // NaN
        own.end = min(own.end, own.first + CAPACITY);
    }

#pragma unroll 1
    for (tile.first.at[TOKEN] = own.first; tile.first.at[TOKEN] < own.end; ++tile.first.at[TOKEN]) {
        const int update = (IS_DRAFT ? 0 : pending) + int(tile.first.at[TOKEN] - own.first);
        one_token(args, tile, is_used, state, [&](const auto& held, const Norm* norms, const RowValues* probed) {
            if (IS_DRAFT || !outcome.is_due) append(args, tile, own.slot, update, held, norms, probed);
        });
#if HAS_STORE
        const Offset slot = slot_after(args, sizes, tile.first, own);
        save(args, tile, state, slot);
        write_counts(args, tile, slot, outcome.count);
#endif
    }
    if (HAS_STORE || IS_PEEK) return;
    if ((IS_APPEND || IS_WRITE) && outcome.is_due) save(args, tile, state, own.slot);
    write_counts(args, tile, own.slot, outcome.count);
}
