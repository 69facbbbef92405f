// A thread's fragment of a tile. Neighbouring threads hold neighbouring vectors, so their loads coalesce.
struct Fragment {
    first: Coordinates,
    step: u32,  // how far apart the fragment's rows are
    columns: u32,  // where the two axes end
    rows: u32,
}

const SPACING = {{ "1u" if tile.vectorized else "THREADS_N" }};

fn column_in(tile: u32, thread: u32) -> u32 {
    return tile * THREADS_N * VECTOR + thread % THREADS_N * {{ "VECTOR" if tile.vectorized else "1" }};
}
fn row_in(tile: u32, thread: u32) -> u32 { return tile * THREADS_M * ROWS_PER_THREAD + thread / THREADS_N; }

fn coordinates(own: Fragment, row: u32, element: u32) -> Coordinates {
    var at = own.first;
    at[0] += element * SPACING;
    at[1] += row * own.step;
    return at;
}
fn has_row(own: Fragment, row: u32) -> bool { return own.first[1] + row * own.step < own.rows; }
fn has_element(own: Fragment, element: u32) -> bool {
    return own.first[0]{{ "" if tile.vectorized else " + element * SPACING" }} < own.columns;
}
