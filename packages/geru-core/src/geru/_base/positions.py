"""The positions of the six operands that every call begins with. An operation may add more after them."""

A, X, Y, ALPHA, BETA, OUT = range(6)
