# extends "kernel.wgsl"
# block walk
// The "flat" walk. A block takes the next vectors in memory, whatever rows and matrices they fall in.
struct Patch {
    first: u32,  // the number of the thread's first element
    end: u32,
}

fn coordinates(own: Patch, turn: u32, element: u32) -> Coordinates {
    let number = own.first + turn * ACROSS * VECTOR;
#   if v.ragged
    return unravel(number + element);  // a vector may straddle rows
#   else
    var at = unravel(number);
    at[0] += element;
    return at;
#   endif
}
fn has_turn(own: Patch, turn: u32) -> bool { return own.first + turn * ACROSS * VECTOR < own.end; }
fn has_element(own: Patch, element: u32) -> bool { return true; }

#   include "update.wgsl"

fn walk(block: u32, thread: u32) {
    let run = run_from(Coordinates(), given.count);
    update(Patch(run.head + (block * UNROLL * ACROSS + thread) * VECTOR, run.head + run.body));
}
# endblock
