"""Many recursive least-squares filters at once. Each one's `alpha` is computed on the device and stays there."""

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
    P = xp.stack([identity / ridge] * filters)  # the inverse of each filter's normal matrix
    weights, u, d = xp.zeros_like(inputs[0]), xp.zeros_like(inputs[0]), xp.zeros_like(targets[0])

    def take_sample() -> None:
        gain = (P * u[:, None]).sum(-1)
        alpha = -1 / (forgetting + (u * gain).sum(-1))
        weights[...] -= (alpha * (d - (weights * u).sum(-1)))[:, None] * gain
        # `geru(P, gain, gain, ...)` would round the two triangles differently. Forgetting multiplies that
        # difference at every sample, until it swamps P. `syr` keeps P exactly symmetric.
        geru.syr(P, gain, alpha / forgetting, beta=1 / forgetting)

    replay = captured(take_sample, P, weights)
    for sample, target in zip(inputs, targets, strict=True):
        u[...], d[...] = sample, target
        replay()
    return weights


if __name__ == "__main__":
    random = np.random.default_rng(0).standard_normal
    truth, samples = random((512, 16), np.float32), random((200, 512, 16), np.float32)
    error = abs(fit(samples, (samples * truth).sum(-1), ridge=0.01, forgetting=0.99) - truth).max()
    print(f"512 filters: the largest error of a weight is {error:.1e}")
