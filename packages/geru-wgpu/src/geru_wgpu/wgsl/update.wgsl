# from "passes.wgsl" import evaluation, writing with context
alias Sums = u32;  // there are none

{{ evaluation(main) }}
{{ writing(main, [arrays[v.out]]) }}
// The whole of an elementwise call, for whatever patch a walk gives a thread.
fn update(own: Patch) {
    write_main(own, main_pass(own, fetch(own), 0, 0, 0));
}
