// A thread's fragment of a tile. Neighbouring threads hold neighbouring vectors, so their loads coalesce.
struct Fragment {
    first: Coordinates,
    step: u32,  // how far apart the fragment's rows are
    columns: u32,  // where the two axes end
    rows: u32,
}

// A thread's elements in a row fall into runs of neighbours, and the runs of the row's threads take turns.
const RUN = {{ tile.run }}u;

fn column_in(tile: u32, thread: u32) -> u32 { return tile * THREADS_N * VECTOR + thread % THREADS_N * RUN; }
fn row_in(tile: u32, thread: u32) -> u32 { return tile * THREADS_M * ROWS_PER_THREAD + thread / THREADS_N; }
fn start_of_run(element: u32) -> u32 { return element / RUN * RUN * THREADS_N; }

fn coordinates(own: Fragment, row: u32, element: u32) -> Coordinates {
    var at = own.first;
    at[0] += start_of_run(element) + element % RUN;
    at[1] += row * own.step;
    return at;
}
fn has_row(own: Fragment, row: u32) -> bool {
    return {{ "true" if unmasked_axis == 1 else "own.first[1] + row * own.step < own.rows" }};
}
fn has_element(own: Fragment, element: u32) -> bool {
    return {{ "true" if unmasked_axis == 0 else "own.first[0] + start_of_run(element) < own.columns" }};
}
