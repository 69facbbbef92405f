// The "flat" walk. A block takes the next vectors in memory, whatever rows and matrices they fall in.

struct Stretch {
    static constexpr int TURNS = UNROLL, ELEMENTS = VECTOR;
    const Geometry& g;
    Run run;

    // Counted from the start of the body. In each turn a warp reads one run.
    __device__ int start(int turn) const { return ((blockIdx.x * UNROLL + turn) * ACROSS + threadIdx.x) * VECTOR; }

    template <class Operand, class T> __device__ T* address(T* data, int turn, int element) const {
        const int number = run.head + start(turn);
        if (Operand::IS_RUN) return data + (number + element);
        // A ragged vector may straddle rows, so each of its elements needs coordinates of its own.
        if (RAGGED) return data + g.offset<Operand>(g.unravel<true>(number + element));
        return data + (g.offset<Operand>(g.unravel<true>(number)) + element * g.stride<Operand>(0));
    }
    template <class Operand> __device__ bool has(int turn, int) const {
        return !Operand::BY_TURN || start(turn) < run.body;
    }
};

__device__ void walk(const Arguments& args, const Geometry& g) {
    const int count = g.bounds[0];
    const Run run(Matrix::data(args), count);
    update(args, Stretch{g, run});
    const int edge = run.rim(threadIdx.x);
    if (RAGGED && blockIdx.x == 0 && edge < count) update(args, Single{g, g.unravel(edge)});
}
