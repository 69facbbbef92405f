"""The four families of GPU kernels: from a problem to its launches. `geru.toolkit` has the public names."""
