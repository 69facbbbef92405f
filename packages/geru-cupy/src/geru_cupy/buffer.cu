// The buffer family: appending an update to a deferred matrix's buffer, and reading a line of its value. A thread has
// one lane, which is one element of every pending vector. See geru.toolkit.BufferSpec for the two kernels.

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
    template <class Counts> __device__ int count(const Arguments& args) const {
        return load<typename Counts::Element>(address<Counts>(Counts::data(args), 0, 0), has<Counts>(0, 0)).items[0];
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
    const int count = lane.count<Counts>(args);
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

#else
constexpr int PARTS = Decays::PARTS;

__device__ void run_block(const Arguments& args, const LaunchArgs& sizes) {
    const Lane lane = own_lane(sizes);
    const int capacity = sizes.bounds[2];
    const int earlier = max(lane.count<RowCounts>(args), lane.count<ColumnCounts>(args));
    const int count = earlier + HAS_UPDATE;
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
    lane.set_count<RowCounts>(args, is_due ? 0 : count);
    lane.set_count<ColumnCounts>(args, is_due ? 0 : count);
}
#endif
