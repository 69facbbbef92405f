# extends "kernel.wgsl"
# block walk
#   from "passes.wgsl" import evaluation, writing with context
#   include "tile.wgsl"
#   include "sums.wgsl"

#   for f in (norms, probe, main, finish) if f.results
{{ evaluation(f) }}
#   endfor
{{ writing(main, [arrays[v.out]]) if main.values else "" }}
{{ writing(finish, line_outputs) if finish.values else "" }}

// One pass along the block's lines. A short line is loaded once, and stays in registers as `held`.
#   for f in (norms, probe, main) if f.results
fn sweep_{{ f.name }}(first: Patch, held: Held, norms: Sums, totals: Sums, is_stored: bool, thread: u32) -> Sums {
    var sums: Sums;
#     for k, line in product(range(f.reductions | length), range(f.lines))
    sums[{{ k }}][{{ line }}] = {{ f.identity(k) }};
#     endfor
    var own = first;
    {{ "for (var chunk = 0u; chunk < given.chunks; chunk++) " if v.looped else "" }}{
        let outcome = {{ f.name }}_pass(own, {{ "fetch(own)" if v.looped else "held" }}, norms, totals, sums);
#     if f.values
        if (is_stored) {
            write_main(own, outcome);
        }
#     endif
        sums = outcome.sums;
        own.first[{{ v.reduced }}] += {{ "DOWN * UNROLL" if v.reduced else "ACROSS * VECTOR" }};
    }
#     for how in f.reductions
    sums[{{ loop.index0 }}] = share_{{ how }}_{{ f.lines }}(sums[{{ loop.index0 }}], thread);
#     endfor
    return sums;
}
#   endfor

// The slot that an index names, or one that is outside every pool.
#   for k in (v.index, v.store) if k is not none
fn slot_in{{ k }}(at: Coordinates) -> u32 {
    let words = load{{ k }}(at, true);
    return {{ "select(0xffffffff, words[0], words[1] == 0)" if arrays[k].words == 2 else "words[0]" }};
}
#   endfor

// The "lines" walk. A block owns some lines of the matrix, and makes its passes along them.
fn walk(block: u32, thread: u32) {
    let digits = unravel(block);  // the tile on the other axis, the segment, and the batch
    let chunk = digits[1] * given.chunks;
    var own = Patch(Coordinates(), DOWN, given.size0, given.size1);
    own.first[0] = column_in({{ "digits[0]" if v.reduced else "chunk" }}, thread);
    own.first[1] = row_in({{ "chunk" if v.reduced else "digits[0]" }}, thread);
#   for d in range(2, v.rank)
    own.first[{{ d }}] = digits[{{ d }}];
#   endfor

    var is_padding = false;
    var is_stored = true;
    // A pool that is larger than a binding takes several launches, each for the entries that use some of its slots.
    var is_here = true;
#   for k in (v.index, v.store) if k is not none
#     set axis = v.rank + loop.index0
    let slot{{ k }} = slot_in{{ k }}(own.first);
    own.first[{{ axis }}] = slot{{ k }} - given.first_slot{{ axis }};
    is_here &= (slot{{ k }} >= given.slots) | (own.first[{{ axis }}] < given.size{{ axis }});
    is_stored &= slot{{ k }} < given.slots;
#   endfor
#   if v.index is not none
    is_padding = slot{{ v.index }} >= given.slots;
    if (is_padding | !is_here) {
        own.{{ "rows" if v.reduced else "columns" }} = 0;  // empty lines touch no state
    }
#   endif

    let held = {{ "Held()" if v.looped and not finish.values else "fetch(own)" }};
    let norms = {{ "sweep_norms(own, held, Sums(), Sums(), false, thread)" if norms.results else "Sums()" }};
    let probed = {{ "sweep_probe(own, held, norms, Sums(), false, thread)" if probe.results else "Sums()" }};
    let totals = sweep_main(own, held, norms, probed, is_stored, thread);

#   if finish.values
    if (is_here & (thread == first_in(thread, LINE_END))) {
        var outcome = finish_pass(own, held, norms, totals, Sums());
        if (is_padding) {
            outcome = finish_Outcome();
        }
        // A line output has one element for each segment.
        own.first[{{ v.reduced }}] = digits[1];
        own.{{ "rows" if v.reduced else "columns" }} = digits[1] + 1;
        write_finish(own, outcome);
    }
#   endif
}
# endblock
