// The "tiles" walk. A thread owns one vector of columns in UNROLL rows, and reads its y once for them all.

// How far a thread moves along its row, if the row's body is rotated to begin at its first whole cache line.
template <class T> __device__ int rotation(const T* start, int body, int column) {
    const int lead = min(int(-(unsigned long long)start & 127) / int(sizeof(T)), body);
    return column + lead < body ? lead : lead - body;
}

__device__ void walk(const Arguments& args, const Geometry& g) {
    const int columns = g.bounds[0], rows = g.bounds[1], period = g.divisors[1].size;
    const auto block = g.unravel(blockIdx.x);
    const int column_tile = block.at[3] * g.divisors[0].size + block.at[0];

    // This thread's first row. Its others follow `step` apart, and are all equally misaligned.
    Index<RANK> first{{0, block.at[1] + Tile::row_in(block.at[2]) * period}};
#pragma unroll
    for (int k = 2; k < RANK; ++k) first.at[k] = block.at[k + 2];
    const int step = DOWN * period;
    const auto* start = Matrix::data(args) + g.offset<Matrix>(first);
    const Run row(start, columns);
    const int column = Tile::column_in(column_tile);
    const int origin = row.head + (ROTATED ? rotation(start + row.head, row.body, column) : 0);
    first.at[0] = origin + column;
    update(args, Tile{g, first, step, origin + row.body, rows});

    // The first tile of each row also takes the rim, one element per thread.
    if (RAGGED && column_tile == 0) {
        for (int k = Tile::across(); k < UNROLL * 2 * VECTOR; k += ACROSS) {
            Index<RANK> coord = first;
            coord.at[0] = row.rim(k % (2 * VECTOR));
            coord.at[1] += k / (2 * VECTOR) * step;
            if (coord.at[0] < columns && coord.at[1] < rows) update(args, Single{g, coord});
        }
    }
}
