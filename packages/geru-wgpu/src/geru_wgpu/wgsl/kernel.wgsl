## These files are Jinja templates. A line that begins with one # is a statement, and one with two is a comment.
## This one begins every kernel. Each family extends it with a function `run_block`.
## `_source.py` and the family's own module give the names that the templates use.
// {{ spec }}

alias Real = {{ "f64" if is_double else "f32" }};
alias Coordinates = array<u32, {{ axes }}>;

const THREADS_N = {{ tile.threads_n }}u;
const THREADS_M = {{ tile.threads_m }}u;
const ROWS_PER_THREAD = {{ tile.rows_per_thread }}u;
const VECTOR = {{ tile.vector }}u;

// The numbers of the call and the sizes of the launch. Strides are signed, and offsets wrap around at 32 bits.
struct Given {
# for k in numbers
    number{{ k }}: Real,
# endfor
# for name in fields
    {{ name }}: u32,
# endfor
}
@group(0) @binding(0) var<uniform> given: Given;

# include "bits.wgsl"
# include "arithmetic.wgsl"
# include "types.wgsl"
# include "indexing.wgsl"
# include "memory.wgsl"
# block body
# endblock

# if uses_subgroups
var<private> subgroup_threads: u32;
# endif

@compute @workgroup_size({{ spec.threads }})
fn main(
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(local_invocation_index) thread: u32,
# if uses_subgroups
    @builtin(subgroup_size) subgroup_size: u32,
# endif
) {
# if uses_subgroups
    subgroup_threads = subgroup_size;
# endif
    // A dispatch may have only so many workgroups along one dimension, so the blocks are folded into two.
    let block = workgroup.y * given.blocks_x + workgroup.x;
    if (block < given.blocks) {
        run_block(block, thread);
    }
}
