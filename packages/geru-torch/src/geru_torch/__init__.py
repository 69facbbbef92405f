"""torch tensors for geru, and the `torch` backend. Both arrive by entry points; `operators` alone is public."""
