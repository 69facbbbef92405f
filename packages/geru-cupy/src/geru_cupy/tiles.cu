// The "tiles" walk. A thread owns one vector of columns in UNROLL rows, and keeps its y in registers.

using Geometry = GeometryOf<2, RANK + 2>;

extern "C" __global__ void __launch_bounds__(ACROSS * DOWN)
tiles(A a, X x, Y y, Alpha alpha, Beta beta, Out out, const Geometry g) {
    const Operands operands{a, x, y, alpha, beta, out};
    const int columns = g.bounds[0], rows = g.bounds[1], period = g.divisors[1].size;
    const auto block = g.unravel(blockIdx.x);
    const int phase = block.at[1], row_tile = block.at[2];
    const int column_tile = block.at[3] * g.divisors[0].size + block.at[0];
    const int across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS;

    // This thread's first row. Its others follow `step` apart, and are all equally misaligned.
    Index<RANK> at{{0, phase + (row_tile * DOWN * UNROLL + down) * period}};
#pragma unroll
    for (int k = 2; k < RANK; ++k) at.at[k] = block.at[k + 2];
    const int first_row = at.at[1], step = DOWN * period;
    if (first_row >= rows) return;
    const Run row(a.data + at.dot(g.a), columns);
    const int column = (column_tile * ACROSS + across) * VECTOR;

    if (column < row.body) {
        at.at[0] = row.head + column;
        // Every load is issued before the first store: bytes in flight are what fill the memory bus.
        Vector old[UNROLL] = {};
        Value xs[UNROLL] = {}, ys[VECTOR];
#pragma unroll
        for (int r = 0; r < UNROLL; ++r) {
            if (first_row + r * step >= rows) continue;
            if (!beta.known_zero<Value>()) old[r] = a.pack<VECTOR>(at.dot(g.a) + r * step * g.a.at[1]);
            xs[r] = x.at<Value>(at.dot(g.x) + r * step * g.x.at[1]);
        }
        operands.load_y(ys, at.dot(g.y), g.y.at[0]);
        const Value p = alpha.at<Value>(at.dot(g.alpha)), q = beta.at<Value>(at.dot(g.beta));

#pragma unroll
        for (int r = 0; r < UNROLL; ++r) {
            Vector result;
#pragma unroll
            for (int k = 0; k < VECTOR; ++k)
                result.items[k] = Out::encode(combine(A::decode<Value>(old[r].items[k]), xs[r], ys[k], p, q));
            if (first_row + r * step < rows) out.pack<VECTOR>(at.dot(g.out) + r * step * g.out.at[1]) = result;
        }
    }

    // The first tile of each row also takes the rim, one element per thread.
    if (RAGGED && column_tile == 0) {
        for (int k = across; k < UNROLL * 2 * VECTOR; k += ACROSS) {
            at.at[0] = row.rim(k % (2 * VECTOR));
            at.at[1] = first_row + k / (2 * VECTOR) * step;
            if (at.at[0] < columns && at.at[1] < rows) operands.update_one(g, at);
        }
    }
}
