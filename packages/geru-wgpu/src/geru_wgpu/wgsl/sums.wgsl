// Combining the totals of the threads that share a line. They are paired off as in a binary tree, so the result has
// the same bits whether it goes through a subgroup or through shared memory.

// A total for each line that a thread has a part in, and such totals for each term of a formula.
alias Totals = array<Real, {{ main.lines }}>;
alias Sums = array<Totals, {{ most_terms }}>;

// Threads share a line if their numbers differ only in the bits from LINE_START up to, but not including, LINE_END.
const LINE_START = {{ line_start }}u;
const LINE_END = {{ line_end }}u;

fn first_in(thread: u32, end: u32) -> u32 { return thread & ~(end - LINE_START); }

// Up to four totals travel together.
# set abreast = [main.lines, 4] | min
# set parts = [".x", ".y", ".z", ".w"][:abreast] if abreast > 1 else [""]
alias Cell = {{ "vec%d<Real>" % abreast if abreast > 1 else "Real" }};
var<workgroup> board: array<Cell, {{ v.threads }}>;

## The cells of `count` threads, which begin `offset` after `first` and are `step` apart, combined.
# macro tree(how, offset, count, step)
#   if count == 1
board[first + {{ offset }}]
#   else
#     set half = count // 2
{{ how }}_of_cells({{ tree(how, offset, half, step) | trim }}, {{ tree(how, offset + half * step, half, step) | trim }})
#   endif
# endmacro

# for how in shares | map("first") | unique
fn {{ how }}_of_cells(p: Cell, q: Cell) -> Cell {
    return Cell({% for part in parts %}op_{{ "add" if how == "sum" else how }}(p{{ part }}, q{{ part }}), {% endfor %});
}

fn {{ how }}_of_line(own: Cell, thread: u32) -> Cell {
    var cell = own;
#   if uses_subgroups
    // A driver may give each kernel subgroups of another size.
    if (subgroup_threads >= LINE_END) {
#     for bit in range(10) if line_start <= 2 ** bit < line_end
        cell = {{ how }}_of_cells(cell, subgroupShuffleXor(cell, {{ 2 ** bit }}u));
#     endfor
        return cell;
    }
#   endif
    // In each round a thread takes in the totals of up to eight.
#   for step in (line_start, line_start * 8, line_start * 64, line_start * 512) if step < line_end
#     set end = [step * 8, line_end] | min
    {
        board[thread] = cell;
        workgroupBarrier();
        let first = first_in(thread, {{ end }});
        cell = {{ tree(how, 0, end // step, step) | trim }};
        workgroupBarrier();
    }
#   endfor
    return cell;
}
# endfor

# for how, lines in shares
fn share_{{ how }}_{{ lines }}(own: Totals, thread: u32) -> Totals {
    var totals = own;
#   for some in range(lines) | batch(abreast)
    {
        let cell = {{ how }}_of_line(Cell({% for k in range(abreast) %}own[{{ some[0] + k }}], {% endfor %}), thread);
#     for line in some
        totals[{{ line }}] = cell{{ parts[loop.index0] }};
#     endfor
    }
#   endfor
    return totals;
}
# endfor
