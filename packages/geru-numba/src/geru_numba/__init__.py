"""The `numba` backend of geru. It arrives by an entry point; nothing here is public.

A call is cut into blocks of rows and columns. `_driver.py`, which Numba compiles once, walks the blocks, the tokens and
the slots. For each block it runs a few passes, which `_stages.py` makes of core's program. A pass is one `Tile`: two
loops around a formula, which `_tiles.py` writes with the vectors of llvmlite, Numba's code generator.
"""
