// The buffer family: appending to a deferred matrix's buffer, reading a line of its value, and accepting drafts. A
// thread has one lane, which is one element of every pending vector. See geru.toolkit.BufferSpec for the kernels.

using Value = Grid<Real>;

// The fragment for a thread's element of one update. Its coordinates are the lane, the update, and then the batch.
struct Lane {
    static constexpr int ROWS = 1, ELEMENTS = 1;
    const LaunchArgs& sizes;
    Index<RANK> coord;
    bool has_shared = true;  // whether to access the operands that have no lanes

    template <class Operand, class T> __device__ T* address(T* data, int, int) const {
        return data + sizes.offset<Operand>(coord);
    }
    template <class Operand> __device__ bool has(int, int) const {
        return Operand::PER_ELEMENT ? coord.at[0] < sizes.bounds[OF_COLUMNS >> Operand::NUMBER & 1] : has_shared;
    }

    __device__ Lane at(int update) const {
        Lane moved = *this;
        moved.coord.at[1] = update;
        return moved;
    }

    template <class Formula>
    __device__ void evaluate(const Arguments& args, const Value* carried, Value* results) const {
        Formula::evaluate(typename Formula::Inputs::template Held<Lane>(args, *this), nullptr, carried, results);
    }

    // Each operand takes as many results as it has parts. The first lane writes those that have no lanes.
    template <class... Operands> __device__ void write(const Arguments& args, const Value* results) const {
        List<Operands...>::write(args, Lane{sizes, coord, coord.at[0] == 0}, results);
    }

    // A lane past the end reads 0.
    template <class Integers> __device__ auto integer(const Arguments& args) const {
        const auto* from = address<Integers>(Integers::data(args), 0, 0);
        return load<typename Integers::Element>(from, has<Integers>(0, 0)).items[0];
    }
    template <class Counts> __device__ void set_count(const Arguments& args, int count) const {
        store<sizeof(int)>(address<Counts>(Counts::data(args), 0, 0), count, has<Counts>(0, 0));
    }
};

__device__ Lane own_lane(const LaunchArgs& sizes) {
    const auto block = sizes.unravel(blockIdx.x);
    Lane lane{sizes, {{block.at[0] * BLOCK_THREADS + threadIdx.x, 0}}};
#pragma unroll
    for (int k = 2; k < RANK; ++k) lane.coord.at[k] = block.at[k - 1];
    return lane;
}

#if IS_READ
__device__ void run_block(const Arguments& args, const LaunchArgs& sizes) {
    const Lane lane = own_lane(sizes);
    const int count = lane.integer<Counts>(args) % DRAFT;
    Value value[Main::RESULTS], results[Finish::RESULTS];
    lane.evaluate<Main>(args, nullptr, value);
    // The loads do not depend on the value, so unrolling puts those of several updates in flight together.
#pragma unroll 8
    for (int update = 0; update < count; ++update) {
        // value = decays[update] * value + factors[update] * vectors[update]
        lane.at(update).evaluate<Loop>(args, value, value);
    }
    lane.evaluate<Finish>(args, value, results);
    lane.write<Result>(args, results);
}

#elif IS_ACCEPT
__device__ void run_block(const Arguments& args, const LaunchArgs& sizes) {
    Lane lane = own_lane(sizes);
#if COUNTS_ARE_A_NUMBER
    const Offset wanted = args.values[Counts::NUMBER].number;
#else
    const Offset wanted = lane.integer<Counts>(args);
#endif
#if HAS_INDEX
    const Offset slot = lane.integer<Slots>(args);
    if (slot < 0 || slot >= sizes.bounds[3]) return;
    lane.coord.at[2] = slot;
#endif
    const int held = max(lane.integer<RowCounts>(args), lane.integer<ColumnCounts>(args));
    const int pending = held % DRAFT, accepted = max(Offset(0), min(wanted, Offset(held / DRAFT)));
#pragma unroll 1
    for (int draft = 0; draft < accepted; ++draft) {
        const List<DraftXs, DraftYs, DraftDecays>::Held<Lane> own(args, lane.at(draft));
        const Lane after = lane.at(pending + draft);
        after.write<Xs>(args, &own.input<DraftXs>(0));
        after.write<Ys>(args, &own.input<DraftYs>(0));
        after.write<Decays>(args, &own.input<DraftDecays>(0));
    }
    lane.set_count<RowCounts>(args, pending + accepted);
    lane.set_count<ColumnCounts>(args, pending + accepted);
}

#else
constexpr int PARTS = Decays::PARTS;

__device__ void run_block(const Arguments& args, const LaunchArgs& sizes) {
    const Lane lane = own_lane(sizes);
    const int capacity = sizes.bounds[2];
    const int held = max(lane.integer<RowCounts>(args), lane.integer<ColumnCounts>(args));
    const int earlier = held % DRAFT, count = earlier + HAS_UPDATE;
    const Value zeros[2 * PARTS] = {}, one[2] = {uniform(Real(1)), uniform(Real(0))};

    // These are an update's x, its y, and its weight, which is the product of the decays that came after it.
    Value results[3 * PARTS];
    Value* const weight = results + 2 * PARTS;
    lane.evaluate<Main>(args, nullptr, results);
    const bool is_due = HAS_UPDATE ? count == capacity : count > 0 && results[0](0, 0) != 0;
    if (HAS_UPDATE) {
        lane.at(earlier).write<Xs, Ys, Decays>(args, results);  // alpha * x, y and beta
    } else {
        for (int k = 0; k < PARTS; ++k) weight[k] = one[k];
    }

    if (is_due) {
#pragma unroll 1
        for (int update = earlier - 1; update >= 0; --update) {
            lane.at(update).evaluate<Loop>(args, weight, results);
            lane.at(update).write<Xs, Ys>(args, results);
        }
#pragma unroll 1
        for (int update = count; update < capacity; ++update) lane.at(update).write<Xs, Ys>(args, zeros);
        lane.write<Due>(args, one);
        lane.write<Scale>(args, weight);
    } else {
        lane.write<Due>(args, zeros);
        lane.write<Scale>(args, one);
    }
    const int next = (is_due ? 0 : count) + (HAS_UPDATE ? 0 : held - earlier);  // a settle keeps the drafts
    lane.set_count<RowCounts>(args, next);
    lane.set_count<ColumnCounts>(args, next);
}
#endif
