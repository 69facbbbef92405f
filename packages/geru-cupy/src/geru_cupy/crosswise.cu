// An array that lies the other way in memory. A block loads its tile down the rows, so that a warp still reads one
// run, and each thread then picks its own elements out of shared memory.

template <class Base, int PITCH> struct Crosswise : Base {
    using Element = typename Base::Element;
    static constexpr int THREADS = ACROSS * DOWN, HEIGHT = Tile::HEIGHT, LOADS = UNROLL * VECTOR;

    // The row and the column of a thread's load k, from those of its first.
    static __device__ int row_of(int k) { return k * THREADS % HEIGHT; }
    static __device__ int column_of(int k) { return k * THREADS / HEIGHT; }

    // A patch that is not a tile has no neighbours to exchange with.
    template <class Patch, class = void> struct Fetched : Base::template Fetched<Patch> {
        using Base::template Fetched<Patch>::Fetched;
    };

    template <class Void> struct Fetched<Tile, Void> {
        Element loaded[LOADS];
        Grid<Real, UNROLL, VECTOR> parts[Base::PARTS];

        __device__ Fetched(const Arguments& args, const Tile& tile) {
            Index<RANK> first = tile.first;
            first.at[0] += int(threadIdx.x / HEIGHT) - Tile::column_in(0);
            first.at[1] += int(threadIdx.x % HEIGHT) - Tile::row_in(0);
            const Element* from = Base::data(args) + tile.g.offset<Base>(first);
            const Size along = tile.g.stride<Base>(0), down = tile.g.stride<Base>(1);
            const int columns = Tile::left(tile.columns - first.at[0]), rows = Tile::left(tile.rows - first.at[1]);
            const bool wanted = Base::is_wanted(args);
#pragma unroll
            for (int k = 0; k < LOADS; ++k)
                loaded[k] = load<Element>(stepped(from + row_of(k) * Offset(down), column_of(k), along),
                                          wanted & (column_of(k) < columns) & (row_of(k) < rows));
        }

        __device__ void settle() {
            __shared__ __align__(16) Element shared[HEIGHT][PITCH];
            if (LOOPED) __syncthreads();  // other warps may still be reading the previous tile
#pragma unroll
            for (int k = 0; k < LOADS; ++k)
                shared[threadIdx.x % HEIGHT + row_of(k)][threadIdx.x / HEIGHT + column_of(k)] = loaded[k];
            __syncthreads();
            parts[0].for_each([&](int turn, int element) {
                const Element own = shared[Tile::row_in(0) + turn * DOWN][Tile::column_in(0) + element * Tile::SPACING];
#pragma unroll
                for (int k = 0; k < Base::PARTS; ++k) parts[k](turn, element) = cast<Real>(own.items[k]);
            });
        }
    };
};
