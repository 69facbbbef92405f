// A thread's patch of a tile. Neighbouring threads hold neighbouring vectors, so together they read one run.
struct Patch {
    first: Coordinates,
    step: u32,  // the rows between two turns
    columns: u32,  // where the two axes end
    rows: u32,
}

const SPACING = {{ "1u" if v.packed else "ACROSS" }};

fn column_in(tile: u32, thread: u32) -> u32 {
    return tile * ACROSS * VECTOR + thread % ACROSS * {{ "VECTOR" if v.packed else "1" }};
}
fn row_in(tile: u32, thread: u32) -> u32 { return tile * DOWN * UNROLL + thread / ACROSS; }

fn coordinates(own: Patch, turn: u32, element: u32) -> Coordinates {
    var at = own.first;
    at[0] += element * SPACING;
    at[1] += turn * own.step;
    return at;
}
fn has_turn(own: Patch, turn: u32) -> bool { return own.first[1] + turn * own.step < own.rows; }
fn has_element(own: Patch, element: u32) -> bool {
    return own.first[0]{{ "" if v.packed else " + element * SPACING" }} < own.columns;
}
