"""torch tensors for geru, and the `torch` backend. Both arrive by entry points; nothing here is public."""
