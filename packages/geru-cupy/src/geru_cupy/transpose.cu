// An operand of the tiled ger kernel whose columns, not its rows, are contiguous. A block loads its tile with
// neighbouring threads on neighbouring rows, so that the loads coalesce. Each thread then picks its own fragment out of
// shared memory.

template <class Base, int PITCH> struct Transposed : Base {
    using Element = typename Base::Element;
    static constexpr int LOADS = ROWS_PER_THREAD * VECTOR;

    // The row and the column of a thread's load k, relative to those of its first load.
    static __device__ int row_of(int k) { return k * Tile::THREADS % Tile::M; }
    static __device__ int column_of(int k) { return k * Tile::THREADS / Tile::M; }

    // The single elements of a head or a tail are not part of a tile, and are loaded as in any other operand.
    template <class Fragment, class = void> struct Fetched : Base::template Fetched<Fragment> {
        using Base::template Fetched<Fragment>::Fetched;
    };

    template <class Void> struct Fetched<Tile, Void> {
        Element loaded[LOADS];
        Grid<Real, ROWS_PER_THREAD, VECTOR> parts[Base::PARTS];

        __device__ Fetched(const Arguments& args, const Tile& tile) {
            Index<RANK> first = tile.first;
            first.at[0] += int(threadIdx.x / Tile::M) - Tile::column_in(0);
            first.at[1] += int(threadIdx.x % Tile::M) - Tile::row_in(0);
            const Element* from = Base::data(args) + tile.sizes.offset<Base>(first);
            const Size stride_n = tile.sizes.stride<Base>(0), stride_m = tile.sizes.stride<Base>(1);
            const int columns = Tile::remaining(tile.columns - first.at[0]);
            const int rows = Tile::remaining(tile.rows - first.at[1]);
            const bool wanted = Base::is_wanted(args);
#pragma unroll
            for (int k = 0; k < LOADS; ++k)
                loaded[k] = load<Element>(stepped(from + row_of(k) * Offset(stride_m), column_of(k), stride_n),
                                          wanted & (column_of(k) < columns) & (row_of(k) < rows));
        }

        __device__ void finish_loading() {
            __shared__ __align__(16) Element shared[Tile::M][PITCH];
#pragma unroll
            for (int k = 0; k < LOADS; ++k)
                shared[threadIdx.x % Tile::M + row_of(k)][threadIdx.x / Tile::M + column_of(k)] = loaded[k];
            __syncthreads();
            parts[0].for_each([&](int row, int element) {
                const Element own =
                    shared[Tile::row_in(0) + row * THREADS_M][Tile::column_in(0) + element * Tile::SPACING];
#pragma unroll
                for (int k = 0; k < Base::PARTS; ++k) parts[k](row, element) = cast<Real>(own.items[k]);
            });
        }
    };
};
