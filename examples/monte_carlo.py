"""A sweep of determinant quantum Monte Carlo for the Hubbard model at half filling, with deferred updates.

An auxiliary field of ±1, on each site and time slice, stands for the interaction. Its weight is the product over both
spins of `det(I + B[-1] ... B[0])`, and the Green's function G is the inverse of that matrix. Proposing to flip one
value reads one element of G. Accepting reads a row and a column, and is a rank-1 update. The two spins are a batch.
"""

import math

import numpy as np
from arrays import Array, library_of
from scipy.linalg import expm

import geru

#: The repulsion and the step in imaginary time, in units of the hopping.
U, STEP = 4.0, 0.125
COUPLING = math.acosh(math.exp(U * STEP / 2))


def hopping_on_a_torus(side: int) -> Array:
    """`exp(-STEP K)`, where K is -1 between the neighbours of a square lattice."""
    identity = np.eye(side)
    ring = np.roll(identity, 1, 0) + np.roll(identity, -1, 0)
    return expm(STEP * (np.kron(ring, identity) + np.kron(identity, ring)))


def potential(values: Array) -> Array:
    """`exp(±COUPLING values)`, with the spin as a new first axis."""
    xp = library_of(values)
    return xp.exp(COUPLING * xp.stack([values, -values]))


def greens_function(hopping: Array, field: Array) -> Array:
    """A fresh inverse, `(2, sites, sites)`, for a `field` of `(slices, sites)`."""
    xp = library_of(field)
    product = identity = xp.eye(len(hopping), dtype=hopping.dtype, device=hopping.device)
    for values in field:
        product = (hopping * potential(values)[:, None]) @ product
    return xp.linalg.inv(identity + product)


def sweep(G: Array, hopping: Array, field: Array, uniforms: Array) -> None:
    """Propose to flip each value of `field` in turn, and keep `G` up to date. Each has a random number from 0 to 1."""
    for values, thresholds in zip(field, uniforms, strict=True):
        changes = potential(-2 * values) - 1
        with geru.Deferred(G) as D:
            for i, threshold in enumerate(thresholds):
                ratios = 1 + changes[:, i] * (1 - D[:, i, i])  # of the new determinants to the old
                if threshold < ratios.prod():
                    column = D[:, :, i]  # a new array, so changing it leaves D alone
                    column[:, i] -= 1
                    geru.geru(D, column, D[:, i, :], changes[:, i] / ratios)
                    values[i] *= -1
        # Wrapping moves G to the next slice. It magnifies rounding errors, so a long run often takes a fresh inverse.
        B = hopping * potential(values)[:, None]
        G[...] = B @ G @ library_of(B).linalg.inv(B)


if __name__ == "__main__":
    generator, torus = np.random.default_rng(0), hopping_on_a_torus(12)
    start = generator.choice([-1.0, 1.0], (8, len(torus)))
    flipped, running = start.copy(), greens_function(torus, start)
    sweep(running, torus, flipped, generator.random(start.shape))
    error = abs(running - greens_function(torus, flipped)).max()
    print(f"after {(flipped != start).sum()} of {start.size} flips were accepted, the largest error is {error:.1e}")
