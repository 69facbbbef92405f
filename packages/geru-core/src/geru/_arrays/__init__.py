"""Running a call with array operations, a block at a time. `geru.toolkit` is the public home of these names."""
