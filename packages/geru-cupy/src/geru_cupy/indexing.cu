// From a thread's number to the coordinates of its elements.

struct Divisor { Size size, multiplier, shift; };

template <int N> struct Index { Offset at[N]; };

// The run-time sizes, laid out as geru.toolkit.Geometry lists them.
struct Geometry {
    Size bounds[BOUNDS];
    Divisor divisors[DIVISORS];
    Size strides[OPERANDS][RANK];

    // Coordinates, finest first. Each division is a multiply and a shift; a real one takes some twenty instructions.
    // In C++ the compiler takes five for the multiply, so a walk that divides FOR_EACH vector has it in PTX. The
    // others do not, as PTX there makes the compiler choose a slower loop for the walk "product".
    template <bool FOR_EACH = false> __device__ Index<DIVISORS> unravel(int number) const {
        Index<DIVISORS> coordinates;
#pragma unroll
        for (int k = 0; k < DIVISORS - 1; ++k) {
            const int multiplier = divisors[k].multiplier;
            long long product;
            if constexpr (FOR_EACH) asm("mul.wide.s32 %0, %1, %2;" : "=l"(product) : "r"(number), "r"(multiplier));
            else product = (long long)number * multiplier;
            const int quotient = product >> int(divisors[k].shift);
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

// A block may have a stack of groups of threads, each with lines of its own.
struct Group {
    // The number of the block's first group, and how many it has. Groups past the end repeat the last one with their
    // accesses masked, so that every thread reaches a barrier.
    int first, count, place;
    bool exists;

    static __device__ int own() { return INTERLEAVED ? threadIdx.x % STACK : threadIdx.x / (ACROSS * DOWN); }
    // A thread's number within its group.
    static __device__ int member() {
        return STACK == 1 ? threadIdx.x : INTERLEAVED ? threadIdx.x / STACK : threadIdx.x % (ACROSS * DOWN);
    }

    __device__ Group(const Geometry& g, int block) : first(block * STACK), count(1), place(0), exists(true) {
        if constexpr (STACK > 1) {
#pragma unroll
            for (int k = 0; k < DIVISORS; ++k) count *= int(g.divisors[k].size);
            count = min(count - first, STACK);
            place = min(own(), count - 1);
            exists = own() < count;
        }
    }

    // Its band, its segment, and then its place in the batch.
    __device__ Index<DIVISORS> coordinates(const Geometry& g) const {
        const auto found = g.unravel(first + place);
        Index<DIVISORS> in_order;
#pragma unroll
        for (int k = 0; k < DIVISORS; ++k) in_order.at[(k + 2 * INTERLEAVED) % DIVISORS] = found.at[k];
        return in_order;
    }
};

// A patch is what one thread holds: TURNS vectors, each ELEMENTS long. It says where each one lies
// in an operand, and whether it exists there. This one is a single element.
struct Single {
    static constexpr int TURNS = 1, ELEMENTS = 1;
    const Geometry& g;
    Index<RANK> coord;

    template <class Operand, class T> __device__ T* address(T* data, int, int) const {
        return data + g.offset<Operand>(coord);
    }
    template <class Operand> __device__ bool has(int, int) const { return true; }
};

// A thread's part of a tile. Neighbouring threads hold neighbouring vectors, so a warp reads one run.
struct Tile {
    static constexpr int TURNS = UNROLL, ELEMENTS = VECTOR, SPACING = PACKED ? 1 : ACROSS;
    static constexpr int WIDTH = ACROSS * VECTOR, HEIGHT = DOWN * UNROLL;
    const Geometry& g;
    Index<RANK> first;
    Offset step, columns, rows;  // the distance between turns, and where the two axes end

    static __device__ int across() { return unsigned(Group::member()) % ACROSS; }
    static __device__ int down() { return unsigned(Group::member()) / ACROSS; }
    static __device__ Offset column_in(Offset tile) { return tile * WIDTH + across() * (PACKED ? VECTOR : 1); }
    static __device__ Offset row_in(Offset tile) { return tile * HEIGHT + down(); }

    // Where the lines end that the block sums along. With none, it touches no element of the matrix.
    __device__ Offset& lines() { return REDUCED ? columns : rows; }

    __device__ bool has_element(int element) const {
        if (SNUG && !REDUCED && element < VECTOR - 1) return true;
        if (EVEN) return !(INDEXED && REDUCED) || columns;
        return (PACKED ? 0 : element * SPACING) < left(columns - first.at[0]);
    }
    __device__ bool has_turn(int turn) const {
        if (SNUG && REDUCED && turn < UNROLL - 1) return true;
        if (EVEN) return !(INDEXED && !REDUCED) || rows;
        return turn * int(step) < left(rows - first.at[1]);
    }
    // How much of an axis remains, in 32 bits, which halves the cost of each comparison.
    static __device__ int left(Offset count) { return min(count, Offset(1 << 30)); }

    template <class Operand, class T> __device__ T* address(T* data, int turn, int element) const {
        const Size along = g.stride<Operand>(0), down = g.stride<Operand>(1);
        if (PACKED) return data + (g.offset<Operand>(first) + turn * (step * down) + element * Offset(along));
        // Single elements need many addresses, and so each must be cheap.
        data += g.offset<Operand>(first);
        if (turn) data = stepped(data, turn * int(step), down);
        return Operand::HAS_UNIT_STRIDE || !element ? data + element * SPACING : stepped(data, element * SPACING, along);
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
