## These files are Jinja templates. A line that begins with one # is a statement, and one with two is a comment.
## This one begins every kernel, and each walk extends it. `_source.py` gives the names that they use.
// {{ v }}

alias Real = {{ "f64" if is_double else "f32" }};
alias Coordinates = array<u32, {{ axes }}>;

const ACROSS = {{ v.across }}u;
const DOWN = {{ v.down }}u;
const UNROLL = {{ v.unroll }}u;
const VECTOR = {{ v.vector }}u;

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
# block walk
# endblock

# if uses_subgroups
var<private> subgroup_threads: u32;
# endif

@compute @workgroup_size({{ v.threads }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
# if uses_subgroups
    @builtin(subgroup_size) subgroup_size: u32,
# endif
) {
# if uses_subgroups
    subgroup_threads = subgroup_size;
# endif
    // A dispatch has few groups to a dimension, so they are folded into two.
    let block = group.y * given.blocks_across + group.x;
    if (block < given.blocks) {
        walk(block, thread);
    }
}
