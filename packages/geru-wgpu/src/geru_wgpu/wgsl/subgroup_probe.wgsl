// How a driver makes subgroups. Each thread reports their size, or 0 if its own is not a run of neighbouring threads.

@group(0) @binding(0) var<storage, read_write> sizes: array<u32, {{ threads }}>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_size) size: u32) {
    var is_a_run = true;
    for (var bit = 1u; bit < size; bit *= 2) {
        is_a_run &= subgroupShuffleXor(thread, bit) == (thread ^ bit);
    }
    sizes[thread] = select(0, size, is_a_run);
}
