"""NumPy arrays, and the built-in backend that updates them."""
