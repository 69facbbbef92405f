"""CuPy arrays for geru, and the `cupy` backend. Both arrive by entry points; nothing here is public."""
