// From a thread's number to the coordinates of its elements.

struct Divisor { Size size, multiplier, shift; };

template <int N> struct Index { Offset at[N]; };

// The run-time sizes, laid out as geru.toolkit.Geometry lists them.
struct Geometry {
    Size bounds[BOUNDS];
    Divisor divisors[DIVISORS];
    Size strides[OPERANDS][RANK];

    // Coordinates, finest first. Each division is a multiply and a shift; a real one takes some twenty instructions.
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

    template <class Operand> __device__ Size stride(int axis) const {
        return axis == 0 && Operand::HAS_UNIT_STRIDE ? 1 : strides[Operand::NUMBER][axis];
    }

    // Axes on which the operand is known to be constant cost nothing.
    template <class Operand, int N> __device__ Offset offset(const Index<N>& index) const {
        Offset total = 0;
#pragma unroll
        for (int k = 0; k < RANK; ++k)
            if (Operand::AXES >> k & 1)
                total += index.at[k] * stride<Operand>(k);
        return total;
    }
};

// A patch is what one thread holds: TURNS vectors, each ELEMENTS long. It says where each one lies
// in an operand, and whether it exists there. This one is a single element.
struct Single {
    static constexpr int TURNS = 1, ELEMENTS = 1;
    const Geometry& g;
    Index<RANK> coord;

    template <class Operand> __device__ Offset offset(int, int) const { return g.offset<Operand>(coord); }
    template <class Operand> __device__ bool has(int, int) const { return true; }
};

// A thread's part of a tile. Neighbouring threads hold neighbouring vectors, so a warp reads one run.
struct Tile {
    static constexpr int TURNS = UNROLL, ELEMENTS = VECTOR, SPACING = PACKED ? 1 : ACROSS;
    const Geometry& g;
    Index<RANK> first;
    Offset step, columns, rows;  // the distance between turns, and where the two axes end

    static __device__ int across() { return threadIdx.x % ACROSS; }
    static __device__ int down() { return STACK > 1 ? threadIdx.x / ACROSS % DOWN : threadIdx.x / ACROSS; }
    static __device__ Offset column_in(Offset tile) {
        return tile * ACROSS * VECTOR + across() * (PACKED ? VECTOR : 1);
    }
    static __device__ Offset row_in(Offset tile) { return tile * DOWN * UNROLL + down(); }

    __device__ bool has_element(int element) const {
        return EVEN ? !INDEXED || columns : (PACKED ? 0 : element * SPACING) < left(columns - first.at[0]);
    }
    __device__ bool has_turn(int turn) const {
        return EVEN ? !INDEXED || rows : turn * int(step) < left(rows - first.at[1]);
    }
    // How much of an axis remains, in 32 bits, which halves the cost of each comparison.
    static __device__ int left(Offset count) { return min(count, Offset(1 << 30)); }

    template <class Operand> __device__ Offset offset(int turn, int element) const {
        const Size along = g.stride<Operand>(0), down = g.stride<Operand>(1);
        return g.offset<Operand>(first) + turn * (step * down) + element * (Offset(SPACING) * along);
    }
    template <class Operand> __device__ bool has(int turn, int element) const {
        return (!Operand::BY_ELEMENT || has_element(element)) && (!Operand::BY_TURN || has_turn(turn));
    }
};

// A run of elements, cut into a head before the first 16-byte boundary, a body of whole vectors, and a tail.
struct Run {
    int head, body;

    template <class T> __device__ Run(const T* first, int length) {
        head = RAGGED ? min(int(-(unsigned long long)first & 15) / int(sizeof(T)), length) : 0;
        body = PACKED ? (length - head) & -VECTOR : length;
    }
    // Head and tail together are the rim, of fewer than 2 * VECTOR elements. This is the position of number k.
    __device__ int rim(int k) const { return k < head ? k : k + body; }
};
