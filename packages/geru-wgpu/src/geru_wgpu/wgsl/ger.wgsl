## The `ger` family. `kernel` says which of its three kernels this is: "tiled", "flat" or "head_and_tail".
# extends "kernel.wgsl"
# block body
#   from "passes.wgsl" import evaluation, writing with context

// Contiguous elements of the matrix are cut into a head before the first 16-byte boundary, a body of whole vectors,
// and a tail.
struct Span { head: u32, body: u32 }

fn span_from(first: Coordinates, count: u32) -> Span {
#   if spec.unaligned
    let head = min((0 - offset0(first)) % {{ body_vector }}, count);
    return Span(head, (count - head) / {{ body_vector }} * {{ body_vector }});
#   else
    return Span(0, count);
#   endif
}

alias Sums = u32;  // there are none

{{ evaluation(main) }}
{{ writing(main, [arrays[spec.out]]) }}
// Load a thread's fragment, evaluate the formula on it, and store the results.
fn update(own: Fragment) {
    write_main(own, main_pass(own, fetch(own), 0, 0, 0));
}

#   if kernel == "tiled"
#     include "tile.wgsl"

// The tiled kernel. A thread owns one vector of columns in each of its rows, and reads its y once for them all.
fn run_block(block: u32, thread: u32) {
    let digits = unravel(block);  // the tile in its panel, the phase, the row tile, the panel, and the batch
    let period = given.divisor1;

    // This thread's first row. Its others are whole periods further on, and so are all equally misaligned.
    var first: Coordinates;
    first[1] = digits[1] + row_in(digits[2], thread) * period;
#     for d in range(2, spec.rank)
    first[{{ d }}] = digits[{{ d + 2 }}];
#     endfor
    let span = span_from(first, given.size0);
    first[0] = span.head + column_in(digits[3] * given.divisor0 + digits[0], thread);
    update(Fragment(first, THREADS_M * period, span.head + span.body, given.size1));
}

#   elif kernel == "flat"
// The flat kernel. A block takes the next vectors in memory, whatever rows and matrices they fall in.
// Each row of a fragment is one of those vectors.
struct Fragment {
    first: u32,  // the number of the thread's first element
    end: u32,
}

fn coordinates(own: Fragment, row: u32, element: u32) -> Coordinates {
    let number = own.first + row * THREADS_N * VECTOR;
#     if spec.unaligned
    return unravel(number + element);  // a vector may straddle rows of the matrix
#     else
    var at = unravel(number);
    at[0] += element;
    return at;
#     endif
}
fn has_row(own: Fragment, row: u32) -> bool { return own.first + row * THREADS_N * VECTOR < own.end; }
fn has_element(own: Fragment, element: u32) -> bool { return true; }

fn run_block(block: u32, thread: u32) {
    let span = span_from(Coordinates(), given.count);
    update(Fragment(span.head + (block * ROWS_PER_THREAD * THREADS_N + thread) * VECTOR, span.head + span.body));
}

#   else
// The heads and tails that the vectors of an unaligned kernel leave out, one element to a thread. They have a dispatch
// of their own, because a binding that is written in vectors cannot also be written in smaller units.
struct Fragment { at: Coordinates }

fn coordinates(own: Fragment, row: u32, element: u32) -> Coordinates { return own.at; }
fn has_row(own: Fragment, row: u32) -> bool { return true; }
fn has_element(own: Fragment, element: u32) -> bool { return true; }

// The position in a span of element k, counting only those of its head and its tail.
fn in_head_or_tail(span: Span, k: u32) -> u32 { return select(k + span.body, k, k < span.head); }

fn run_block(block: u32, thread: u32) {
    let number = block * THREADS_N + thread;
#     if spec.flat
    let position = in_head_or_tail(span_from(Coordinates(), given.count), number);
    if (position < given.count) {
        update(Fragment(unravel(position)));
    }
#     else
    var at = unravel(number);  // the element of the head and the tail, the row, and the batch
    let k = at[0];
    at[0] = 0;
    at[0] = in_head_or_tail(span_from(at, given.size0), k);
    if ((number < given.count) & (at[0] < given.size0)) {
        update(Fragment(at));
    }
#     endif
}
#   endif
# endblock
