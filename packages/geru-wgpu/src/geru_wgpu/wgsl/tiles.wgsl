# extends "kernel.wgsl"
# block walk
#   include "tile.wgsl"
#   include "update.wgsl"

// The "tiles" walk. A thread owns one vector of columns in UNROLL rows, and reads its y once for them all.
fn walk(block: u32, thread: u32) {
    let digits = unravel(block);  // the tile in its panel, the phase, the tile of rows, the panel, and the batch
    let period = given.divisor1;

    // This thread's first row. Its others are whole periods further on, and so are all equally misaligned.
    var first: Coordinates;
    first[1] = digits[1] + row_in(digits[2], thread) * period;
#   for d in range(2, v.rank)
    first[{{ d }}] = digits[{{ d + 2 }}];
#   endfor
    let row = run_from(first, given.size0);
    first[0] = row.head + column_in(digits[3] * given.divisor0 + digits[0], thread);
    update(Patch(first, DOWN * period, row.head + row.body, given.size1));
}
# endblock
