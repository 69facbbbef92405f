// An array of which a block's part is one run of memory. The block moves that run 16 bytes at a time, wherever its rows
// begin and end, and each thread reaches its own elements in shared memory.

// The staged arrays take turns with one buffer. A run lies as far past a 16-byte boundary there as it does in memory.
__device__ char* stage() {
    __shared__ __align__(16) char bytes[STACK * Tile::WIDTH * Tile::HEIGHT * STAGED_ITEMSIZE + 16];
    return bytes;
}

template <class Base> struct Staged : Base {
    using Element = typename Base::Element;
    using Vector = Pack<unsigned, 4>;
    static constexpr int THREADS = ACROSS * DOWN * STACK, N = sizeof(Vector) / sizeof(Element);
    static constexpr int COPIES = (UNROLL * VECTOR + N - 1) / N;

    // The block's run: a head before the first 16-byte boundary, a body of whole vectors, and a tail.
    struct Span {
        Element *memory, *shared;
        int count, head, body, own, along, down;

        __device__ Span(const Arguments& args, Tile tile) {
            const Geometry& g = tile.g;
            const Group group(g, blockIdx.x);
            along = g.stride<Base>(0), down = g.stride<Base>(1);
            own = int(Tile::column_in(0)) * along + int(Tile::row_in(0)) * down;
            if constexpr (STACK > 1) {  // each group has a whole matrix
                const int size = int(g.bounds[0]) * int(g.bounds[1]);
                own += group.place * size;
                count = group.count * size;
            } else {
                const Offset corner = tile.first.at[1 - REDUCED] - (REDUCED ? Tile::column_in(0) : Tile::row_in(0));
                const int lines = min(Tile::left(tile.lines() - corner), REDUCED ? Tile::WIDTH : Tile::HEIGHT);
                count = max(lines, 0) * int(g.bounds[REDUCED]);
            }
            memory = Base::data(args) + (g.offset<Base>(tile.first) - own);
            const int phase = (unsigned long long)memory & 15;
            shared = reinterpret_cast<Element*>(stage() + phase);
            head = min((-phase & 15) / int(sizeof(Element)), count);
            body = (count - head) & -N;
        }

        // Where a thread's vectors start in the run, and where its one element of the head or the tail lies.
        __device__ int vector(int copy) const { return head + (copy * THREADS + int(threadIdx.x)) * N; }
        __device__ bool has_vector(int copy) const { return (copy * THREADS + int(threadIdx.x)) * N < body; }
        __device__ int rim() const { return int(threadIdx.x) < head ? threadIdx.x : threadIdx.x + body; }

        // One of the thread's own elements. One that does not exist still lies within the buffer.
        __device__ Element& mine(int turn, int element) const {
            return shared[own + turn * DOWN * down + element * Tile::SPACING * along];
        }
    };

    template <class Patch> struct Fetched {
        const Span span;
        Vector vectors[COPIES];
        Element rim;
        Grid<Real, UNROLL, VECTOR> parts[Base::PARTS];

        __device__ Fetched(const Arguments& args, const Tile& tile) : span(args, tile) {
            const bool wanted = Base::is_wanted(args);
#pragma unroll
            for (int k = 0; k < COPIES; ++k)
                vectors[k] = load<Vector>(span.memory + span.vector(k), wanted & span.has_vector(k));
            rim = load<Element>(span.memory + span.rim(), wanted & (span.rim() < span.count));
        }

        __device__ void settle() {
            __syncthreads();  // other warps may still be using the buffer for another array
#pragma unroll
            for (int k = 0; k < COPIES; ++k)
                if (span.has_vector(k)) *reinterpret_cast<Vector*>(span.shared + span.vector(k)) = vectors[k];
            if (span.rim() < span.count) span.shared[span.rim()] = rim;
            __syncthreads();
            parts[0].for_each([&](int turn, int element) {
                const Element own = span.mine(turn, element);
#pragma unroll
                for (int k = 0; k < Base::PARTS; ++k) parts[k](turn, element) = cast<Real>(own.items[k]);
            });
        }
    };

    template <class Values> static __device__ void write(const Arguments& args, const Tile& tile, const Values* parts) {
        const Span span(args, tile);
        __syncthreads();
        Grid<Real, UNROLL, VECTOR>::for_each([&](int turn, int element) {
            Real values[Base::PARTS];
#pragma unroll
            for (int k = 0; k < Base::PARTS; ++k) values[k] = parts[k](turn, element);
            const auto value = bit_cast<Element>(rounded<typename Base::Part>(values));
            if (tile.has<Base>(turn, element)) span.mine(turn, element) = value;
        });
        __syncthreads();
        Vector vectors[COPIES];
#pragma unroll
        for (int k = 0; k < COPIES; ++k)
            vectors[k] = *reinterpret_cast<Vector*>(span.has_vector(k) ? span.shared + span.vector(k) : (Element*)stage());
#pragma unroll
        for (int k = 0; k < COPIES; ++k) store<16>(span.memory + span.vector(k), vectors[k], span.has_vector(k));
        if (span.rim() < span.count) store<sizeof(Element)>(span.memory + span.rim(), span.shared[span.rim()], true);
    }
};
