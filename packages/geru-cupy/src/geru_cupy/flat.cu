// The "flat" walk. A block takes the next vectors in memory, whatever rows and matrices they fall in.

using Geometry = GeometryOf<1, RANK>;

extern "C" __global__ void __launch_bounds__(ACROSS)
flat(A a, X x, Y y, Alpha alpha, Beta beta, Out out, const Geometry g) {
    const Operands operands{a, x, y, alpha, beta, out};
    const Run run(a.data, g.bounds[0]);
    const int start = (blockIdx.x * UNROLL * ACROSS + threadIdx.x) * VECTOR, step = ACROSS * VECTOR;

    // Every load of a is issued before the first store: bytes in flight are what fill the memory bus.
    Vector held[UNROLL] = {};
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
        const int first = run.head + start + u * step;
        if (start + u * step < run.body && !beta.known_zero<Value>())
            held[u] = a.pack<VECTOR>(RAGGED ? first : g.unravel(first).dot(g.a));
    }

#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
        // A thread past the end gathers for element 0 and stores nothing, so that no branch holds loads back.
        const int first = start + u * step < run.body ? run.head + start + u * step : 0;
        if (RAGGED && run.body == 0) break;
        Value ys[VECTOR];
        if (!RAGGED) operands.load_y(ys, g.unravel(first).dot(g.y), g.y.at[0]);
#pragma unroll
        for (int k = 0; k < VECTOR; ++k) {
            // A ragged vector may straddle rows, so each element needs coordinates of its own.
            const auto at = g.unravel(RAGGED ? first + k : first);
            held[u].items[k] = Out::encode(combine(
                A::decode<Value>(held[u].items[k]), x.at<Value>(at.dot(g.x)),
                RAGGED ? y.at<Value>(at.dot(g.y)) : ys[k],
                alpha.at<Value>(at.dot(g.alpha)), beta.at<Value>(at.dot(g.beta))));
        }
    }

#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
        const int first = run.head + start + u * step;
        if (start + u * step < run.body) out.pack<VECTOR>(RAGGED ? first : g.unravel(first).dot(g.out)) = held[u];
    }

    if (RAGGED && blockIdx.x == 0 && run.rim(threadIdx.x) < run.length)
        operands.update_one(g, g.unravel(run.rim(threadIdx.x)));
}
