// From a thread's number to the places of its elements.

struct Divisor { Size size, multiplier, shift; };

template <int N> struct Index { Offset at[N]; };

// The run-time sizes, laid out as geru.toolkit.Geometry lists them.
struct Geometry {
    Size bounds[BOUNDS];
    Divisor divisors[DIVISORS];
    Size strides[SLOTS][RANK];

    // Coordinates, finest first. A multiply and a shift stand for each division, which would take twenty.
    __device__ Index<DIVISORS> unravel(int number) const {
        Index<DIVISORS> coordinates;
#pragma unroll
        for (int k = 0; k < DIVISORS - 1; ++k) {
            const int quotient = (long long)number * int(divisors[k].multiplier) >> int(divisors[k].shift);
            coordinates.at[k] = number - quotient * int(divisors[k].size);
            number = quotient;
        }
        coordinates.at[DIVISORS - 1] = number;
        return coordinates;
    }

    // Axes on which the slot is known to be constant cost nothing.
    template <class Slot, int N> __device__ Offset offset(const Index<N>& index) const {
        Offset total = 0;
#pragma unroll
        for (int k = 0; k < RANK; ++k)
            if (Slot::AXES >> k & 1) total += index.at[k] * (k == 0 && Slot::ALIGNMENT ? 1 : strides[Slot::NUMBER][k]);
        return total;
    }
};

// A patch is the elements that one thread holds: TURNS vectors of LANES each. It says where each one lies
// in a slot, and whether it exists there. This one is a single element.
struct Single {
    static constexpr int TURNS = 1, LANES = 1;
    const Geometry& g;
    Index<RANK> place;

    template <class Slot> __device__ Offset offset(int, int) const { return g.offset<Slot>(place); }
    template <class Slot> __device__ bool has(int, int) const { return true; }
};

// A thread's part of a tile. Neighbouring threads hold neighbouring vectors, so a warp reads one run.
struct Tile {
    static constexpr int TURNS = UNROLL, LANES = VECTOR, SPACING = PACKED ? 1 : ACROSS;
    const Geometry& g;
    Index<RANK> first;
    Offset step, columns, rows;  // the distance between turns, and where the two axes end

    static __device__ int across() { return threadIdx.x % ACROSS; }
    static __device__ int down() { return threadIdx.x / ACROSS; }
    static __device__ Offset column_in(Offset tile) {
        return tile * ACROSS * VECTOR + across() * (PACKED ? VECTOR : 1);
    }
    static __device__ Offset row_in(Offset tile) { return tile * DOWN * UNROLL + down(); }

    __device__ bool has_lane(int lane) const {
        return EVEN ? !INDEXED || columns : (PACKED ? 0 : lane * SPACING) < left(columns - first.at[0]);
    }
    __device__ bool has_turn(int turn) const {
        return EVEN ? !INDEXED || rows : turn * int(step) < left(rows - first.at[1]);
    }
    // How much of an axis remains, in 32 bits, which halves the cost of each comparison.
    static __device__ int left(Offset count) { return min(count, Offset(1 << 30)); }

    template <class Slot> __device__ Offset offset(int turn, int lane) const {
        const Size* strides = g.strides[Slot::NUMBER];
        return g.offset<Slot>(first) + turn * (step * strides[1]) + lane * (Offset(SPACING) * strides[0]);
    }
    template <class Slot> __device__ bool has(int turn, int lane) const {
        return (!Slot::BY_LANE || has_lane(lane)) && (!Slot::BY_TURN || has_turn(turn));
    }
};

// A run of elements, cut into a head before the first 16-byte boundary, a body of whole vectors, and a tail.
struct Run {
    int head, body;

    template <class T> __device__ Run(const T* first, int length) {
        head = RAGGED ? min(int(-(unsigned long long)first & 15) / int(sizeof(T)), length) : 0;
        body = PACKED ? (length - head) & -VECTOR : length;
    }
    // Head and tail together are the rim, of fewer than 2 * VECTOR elements. This is the place of one.
    __device__ int rim(int k) const { return k < head ? k : k + body; }
};
