## The `recurrent` family. The rows that it sums are the caller's, and run along `spec.reduced_axis`. For a column-major
## matrix they are thus the columns of a tile, and of a `Fragment`.
# extends "kernel.wgsl"
# block body
#   from "passes.wgsl" import evaluation, writing with context
#   include "tile.wgsl"

// Combining the totals of the threads that share a row. They are paired off as in a binary tree, so the result has
// the same bits whether it goes through a subgroup or through shared memory.

// A total for each row that a thread has a part in, and such totals for each term of a formula.
alias Totals = array<Real, {{ main.totals }}>;
alias Sums = array<Totals, {{ most_terms }}>;

// Threads share a row if their numbers differ only in the bits from ROW_START up to, but not including, ROW_END.
// The bits above those tell the groups of a block apart, so no total passes from one group to another.
const ROW_START = {{ row_start }}u;
const ROW_END = {{ row_end }}u;

fn first_in(thread: u32, end: u32) -> u32 { return thread & ~(end - ROW_START); }

// Up to four totals travel together.
#   set width = [main.totals, 4] | min
#   set parts = [".x", ".y", ".z", ".w"][:width] if width > 1 else [""]
alias Cell = {{ "vec%d<Real>" % width if width > 1 else "Real" }};
var<workgroup> reduction_buffer: array<Cell, {{ spec.threads }}>;

## The cells of `count` threads, which begin `offset` after `first` and are `step` apart, combined.
#   macro tree(how, offset, count, step)
#     if count == 1
reduction_buffer[first + {{ offset }}]
#     else
#       set half = count // 2
{{ how }}_of_cells({{ tree(how, offset, half, step) | trim }}, {{ tree(how, offset + half * step, half, step) | trim }})
#     endif
#   endmacro

#   for how in reductions | map("first") | unique
fn {{ how }}_of_cells(p: Cell, q: Cell) -> Cell {
    return Cell({% for part in parts %}op_{{ "add" if how == "sum" else how }}(p{{ part }}, q{{ part }}), {% endfor %});
}

fn {{ how }}_of_row(own: Cell, thread: u32) -> Cell {
    var cell = own;
#     if uses_subgroups
    // A driver may give each kernel subgroups of another size.
    if (subgroup_threads >= ROW_END) {
#       for bit in range(10) if row_start <= 2 ** bit < row_end
        cell = {{ how }}_of_cells(cell, subgroupShuffleXor(cell, {{ 2 ** bit }}u));
#       endfor
        return cell;
    }
#     endif
    // In each round a thread takes in the totals of up to eight.
#     for step in (row_start, row_start * 8, row_start * 64, row_start * 512) if step < row_end
#       set end = [step * 8, row_end] | min
    {
        reduction_buffer[thread] = cell;
        workgroupBarrier();
        let first = first_in(thread, {{ end }});
        cell = {{ tree(how, 0, end // step, step) | trim }};
        workgroupBarrier();
    }
#     endfor
    return cell;
}
#   endfor

#   for how, count in reductions
fn reduce_{{ how }}_{{ count }}(own: Totals, thread: u32) -> Totals {
    var totals = own;
#     for some in range(count) | batch(width)
    {
        let cell = {{ how }}_of_row(Cell({% for k in range(width) %}own[{{ some[0] + k }}], {% endfor %}), thread);
#       for row in some
        totals[{{ row }}] = cell{{ parts[loop.index0] }};
#       endfor
    }
#     endfor
    return totals;
}
#   endfor

#   for f in (norms, probe, main, finish) if f.results
{{ evaluation(f) }}
#   endfor
{{ writing(main, [arrays[spec.out]]) if spec.out is not none else "" }}
{{ writing(finish, row_outputs) if finish.values else "" }}

## Begins a block that runs for each tile along the group's rows, with `own` as the thread's fragment of it.
#   macro for_each_tile(first)
#     if spec.looped
    for (var iteration = 0u; iteration < given.iterations; iteration++) {
        var own = {{ first }};
        own.first[{{ spec.reduced_axis }}] += iteration * {{ tile.m if spec.reduced_axis else tile.n }};
#     else
    {
        let own = {{ first }};
#     endif
#   endmacro

// One pass along the group's rows. A short row is loaded once, and stays in registers as `held`.
#   for f in (norms, probe, main) if f.results
fn sweep_{{ f.name }}(
    first: Fragment, held: Held, norms: Sums, totals: Sums, is_stored: bool, thread: u32
) -> {{ f.name }}_Outcome {
    var outcome: {{ f.name }}_Outcome;
#     for k, row in product(range(f.reductions | length), range(f.totals))
    outcome.sums[{{ k }}][{{ row }}] = {{ f.identity(k) }};
#     endfor
    {{ for_each_tile("first") | trim }}
        outcome = {{ f.name }}_pass(own, {{ "fetch(own)" if spec.looped else "held" }}, norms, totals, outcome.sums);
#     if f.values and spec.out is not none
        if (is_stored) {
            write_main(own, outcome);
        }
#     endif
    }
#     for how in f.reductions
    outcome.sums[{{ loop.index0 }}] = reduce_{{ how }}_{{ f.totals }}(outcome.sums[{{ loop.index0 }}], thread);
#     endfor
    return outcome;
}
#   endfor

#   if finish.values
// A row output has one element for each split. Only the first of a row's threads should call this.
fn write_rows(first: Fragment, split: u32, outcome: finish_Outcome) {
    var own = first;
    own.first[{{ spec.reduced_axis }}] = split;
    own.{{ "rows" if spec.reduced_axis else "columns" }} = split + 1;
    write_finish(own, outcome);
}
#   endif

// The number that an index, a store or the offsets hold. If it is negative or huge, it is outside every range.
#   for k in integers
fn integer{{ k }}(at: Coordinates, is_wanted: bool) -> u32 {
    let words = load{{ k }}(at, is_wanted);
    return select(0xffffffff, words[0], is_wanted{{ " & (words[1] == 0)" if arrays[k].words == 2 else "" }});
}
#   endfor

// The digits are the tile on the axis that is not summed, the split, and the batch.
fn first_fragment(digits: array<u32, {{ divisors }}>, thread: u32) -> Fragment {
    let first_tile = digits[1] * given.iterations;
    var own = Fragment(Coordinates(), THREADS_M, given.size0, given.size1);
    own.first[0] = column_in({{ "digits[0]" if spec.reduced_axis else "first_tile" }}, thread);
    own.first[1] = row_in({{ "first_tile" if spec.reduced_axis else "digits[0]" }}, thread);
#   for d in range(2, spec.rank)
    own.first[{{ d }}] = digits[{{ d }}];
#   endfor
    return own;
}

// What the passes of a step or of a token leave: the new values of a short row, and the sums that `finish` reads.
struct Passed { updated: main_Outcome, norms: Sums }

fn all_passes(own: Fragment, held: Held, is_stored: bool, thread: u32) -> Passed {
    let norms = {{ "sweep_norms(own, held, Sums(), Sums(), false, thread).sums" if norms.results else "Sums()" }};
    let probed = {{ "sweep_probe(own, held, norms, Sums(), false, thread).sums" if probe.results else "Sums()" }};
    return Passed(sweep_main(own, held, norms, probed, is_stored, thread), norms);
}

#   if spec.tokens
#     include "scan.wgsl"
#   else
// A group of threads owns some rows of the matrix, and makes its passes along them. Only for small matrices does a
// block have more than one group.
fn run_block(block: u32, thread: u32) {
#     set is_grouped = spec.groups_per_block > 1
#     if is_grouped
    // Groups past the end repeat the last one, with their stores masked, so that every thread reaches the barriers.
    let group = block * {{ spec.groups_per_block }} + thread / (THREADS_N * THREADS_M);
#     endif
    let digits = unravel({{ "min(group, given.groups - 1)" if is_grouped else "block" }});
    var own = first_fragment(digits, {{ "thread % (THREADS_N * THREADS_M)" if is_grouped else "thread" }});

    var is_padding = false;
    var is_stored = true;
    // Whether this dispatch is to do the group's work. A pool that is larger than a binding takes several dispatches,
    // each for the entries that use some of its slots.
    var is_here = {{ "group < given.groups" if is_grouped else "true" }};
#     for k in integers
#       set axis = spec.rank + loop.index0
    let slot{{ k }} = integer{{ k }}(own.first, true);
    own.first[{{ axis }}] = slot{{ k }} - given.first{{ axis }};
    is_here &= (slot{{ k }} >= given.slots) | (own.first[{{ axis }}] < given.size{{ axis }});
    is_stored &= slot{{ k }} < given.slots;
#     endfor
#     if spec.index is not none
    is_padding = slot{{ spec.index }} >= given.slots;
#     endif
#     if spec.index is not none or is_grouped
    if (is_padding | !is_here) {
        own.{{ "rows" if spec.reduced_axis else "columns" }} = 0;  // empty rows touch no state
    }
#     endif

    let held = {{ "Held()" if spec.looped and not finish.values else "fetch(own)" }};
    let passed = all_passes(own, held, is_stored, thread);

#     if finish.values
    if (is_here & (thread == first_in(thread, ROW_END))) {
        var outcome = finish_pass(own, held, passed.norms, passed.updated.sums, Sums());
        if (is_padding) {
            outcome = finish_Outcome();
        }
        write_rows(own, digits[1], outcome);
    }
#     endif
}
#   endif
# endblock
