"""torch tensors for geru, and the `torch` backend. Both arrive by entry points. `decode` and `operators` are public."""
