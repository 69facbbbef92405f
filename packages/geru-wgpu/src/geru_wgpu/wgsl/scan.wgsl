## The end of `recurrent.wgsl` for a scan. `_recurrent.py` says what the axes after the spec's own are for.
# from "passes.wgsl" import writing with context
# set tokens = spec.tokens
# set entry_axis, token_axis, read_axis, store_axis = range(spec.rank - 2, spec.rank + 2)
# set offsets_axis = axes - 1
# if tokens.target is not none
{{ writing(main, [arrays[tokens.target]], "target") }}
// Write the state to the slot that the fragment's coordinates name.
fn save(first: Fragment, state: Held) {
    {{ for_each_tile("first") | trim }}
        let values = {{ "fetch(own).operand%d" % tokens.state if spec.looped else "state.operand0" }};
        write_target(own, main_Outcome(values, Sums()));
    }
}
# endif

# if tokens.offsets is not none
// Where packed entry `number` begins. The entry before the first begins at 0, and the one after the last ends at N.
fn bound(number: u32) -> u32 {
    var at: Coordinates;
    at[{{ offsets_axis }}] = number;
    let found = integer{{ tokens.offsets }}(at, number < given.size{{ offsets_axis }});
    return select(min(found, given.size{{ token_axis }}), 0, number == 0xffffffff);
}
# endif

// A block owns some rows of one state, and makes its passes along them once for each token. All of its threads take
// the same branches, so they reach the same barriers.
fn run_block(block: u32, thread: u32) {
    var first = first_fragment(unravel(block), thread);
    let writes_rows = thread == first_in(thread, ROW_END);
# if tokens.offsets is not none
    first.first[{{ entry_axis }}] -= 1;  // a dispatch also has a block before its entries, and one after them
# endif
    let entry = given.first{{ entry_axis }} + first.first[{{ entry_axis }}];
    let is_entry = first.first[{{ entry_axis }}] < given.size{{ entry_axis }};
# if tokens.offsets is not none
    if (!is_entry & (entry < given.size{{ offsets_axis }} - 1)) {
        return;  // it is an entry of another dispatch, and not padding
    }
    let start = bound(entry);
    let end = bound(entry + 1);
# else
    let start = 0u;
    let end = given.size{{ token_axis }};
# endif

    let slot = {{ "entry" if tokens.index is none else "integer%d(first.first, is_entry)" % tokens.index }};
# if finish.values
    if (writes_rows & (slot >= given.slots)) {
        for (var token = start; token < end; token++) {
            first.first[{{ token_axis }}] = token;
            write_rows(first, 0, finish_Outcome());
        }
    }
# endif
    // Padding has no state, and a pool that is larger than a binding takes a dispatch for each range of its slots.
    first.first[{{ read_axis }}] = slot - given.first{{ read_axis }};
    if ((first.first[{{ read_axis }}] >= given.size{{ read_axis }}) | (start >= end)) {
        return;
    }

    // Between tokens the state is in the arithmetic type: in registers, or for long rows in scratch memory. A thread
    // reads there only what it has written itself.
    var state: Held;
    {{ for_each_tile("first") | trim }}
# if spec.looped
        write_main(own, main_Outcome(fetch_state(own).operand0, Sums()));
# else
        state = fetch_state(own);
# endif
    }

    for (var token = start; token < end; token++) {
        first.first[{{ token_axis }}] = token;
# if tokens.store is not none
        first.first[{{ store_axis }}] = integer{{ tokens.store }}(first.first, true) - given.first{{ store_axis }};
# endif
        var held = fetch(first);
# if not spec.looped
        // Only the careful way can leave a subnormal number in the state, so the state is searched just once.
        state.has_subnormal |= held.has_subnormal;
        held.has_subnormal = state.has_subnormal;
        held.operand0 = state.operand0;
# endif
        let passed = all_passes(first, held, true, thread);
        state.operand0 = passed.updated.values;
# if finish.values
        if (writes_rows) {
            write_rows(first, 0, finish_pass(first, held, passed.norms, passed.updated.sums, Sums()));
        }
# endif
# if tokens.store is not none
        if (first.first[{{ store_axis }}] < given.size{{ store_axis }}) {
            save(first, state);
        }
# endif
    }
# if tokens.target is not none and tokens.store is none
    save(first, state);
# endif
}
