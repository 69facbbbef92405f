# extends "kernel.wgsl"
# block walk
// The heads and tails that the vectors of a ragged walk leave out, one element to a thread. They have a dispatch of
// their own, because a binding that is written in vectors cannot also be written in smaller units.
struct Patch { at: Coordinates }

fn coordinates(own: Patch, turn: u32, element: u32) -> Coordinates { return own.at; }
fn has_turn(own: Patch, turn: u32) -> bool { return true; }
fn has_element(own: Patch, element: u32) -> bool { return true; }

#   include "update.wgsl"

// The position in a run of element k of its rim.
fn on_rim(run: Run, k: u32) -> u32 { return select(k + run.body, k, k < run.head); }

fn walk(block: u32, thread: u32) {
    let number = block * ACROSS + thread;
#   if v.walk == "flat"
    let position = on_rim(run_from(Coordinates(), given.count), number);
    if (position < given.count) {
        update(Patch(unravel(position)));
    }
#   else
    var at = unravel(number);  // the element of the rim, the row, and the batch
    let k = at[0];
    at[0] = 0;
    at[0] = on_rim(run_from(at, given.size0), k);
    if ((number < given.count) & (at[0] < given.size0)) {
        update(Patch(at));
    }
#   endif
}
# endblock
