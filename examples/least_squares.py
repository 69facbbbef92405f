"""Many recursive least-squares filters at once, with one pass over their matrices for each sample.

For an input u, a target d and a forgetting factor λ, the textbook's recursion is

    gain = P u / (λ + uᵀ P u)
    weights += gain * (d - weightsᵀ u)
    P = (P - gain (P u)ᵀ) / λ

It passes over P twice, for `P u` and for the last line. Here the last line waits until the next sample comes, and then
one call updates P and multiplies it by the new u. The weights never wait, and no value leaves the device.
"""

import numpy as np
from arrays import Array, library_of
from graphs import captured

import geru


def fit(inputs: Array, targets: Array, ridge: float, forgetting: float = 1.0) -> Array:
    """The weights `(filters, n)` for `inputs` `(samples, filters, n)` and `targets` `(samples, filters)`.

    Each new sample multiplies the weight of all earlier ones by `forgetting`.
    """
    xp, (_, filters, n) = library_of(inputs), inputs.shape
    identity = xp.eye(n, dtype=inputs.dtype, device=inputs.device)
    weights, u, d = xp.zeros_like(inputs[0]), xp.zeros_like(inputs[0]), xp.zeros_like(targets[0])
    # P is the inverse of each filter's normal matrix. The first sample finds no update waiting, but still divides
    # P by `forgetting`, which leaves the textbook's `identity / ridge`.
    P = xp.stack([identity * forgetting / ridge] * filters)
    Pu, denominator = xp.zeros_like(u), xp.ones_like(d)

    def take_sample() -> None:
        # `geru(P, Pu, Pu, ...)` would round the two triangles differently. Forgetting multiplies that
        # difference at every sample, until it swamps P. `syr` keeps P exactly symmetric.
        Pu[...] = geru.syr(P, Pu, -1 / (forgetting * denominator), beta=1 / forgetting, query=u)
        denominator[...] = forgetting + (u * Pu).sum(-1)
        gain, error = Pu / denominator[:, None], d - (weights * u).sum(-1)
        weights[...] += gain * error[:, None]

    replay = captured(take_sample, P, Pu, denominator, weights)
    for sample, target in zip(inputs, targets, strict=True):
        u[...], d[...] = sample, target
        replay()
    return weights


def solve(inputs: Array, targets: Array, ridge: float, forgetting: float = 1.0) -> Array:
    """The same weights, from the normal equations in float64, for NumPy arrays."""
    samples, _, n = inputs.shape
    weighted = inputs * forgetting ** np.arange(samples)[::-1, None, None]
    normal = np.einsum("sfi,sfj->fij", weighted, inputs) + ridge * forgetting**samples * np.eye(n)
    return np.linalg.solve(normal, np.einsum("sfi,sf->fi", weighted, targets)[..., None])[..., 0]


if __name__ == "__main__":
    random = np.random.default_rng(0).standard_normal
    truth, samples = random((512, 16), np.float32), random((200, 512, 16), np.float32)
    noisy = (samples * truth).sum(-1) + 0.1 * random((200, 512), np.float32)
    recursive, direct = (method(samples, noisy, ridge=0.01, forgetting=0.99) for method in (fit, solve))
    print(f"512 filters: the largest difference from a direct solve is {abs(recursive - direct).max():.1e}")
