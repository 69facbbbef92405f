"""Many recursive least-squares filters at once. Each one's `alpha` is computed on the device and stays there."""

import torch
from graphs import captured
from torch import Tensor

import geru


def fit(inputs: Tensor, targets: Tensor, ridge: float, forgetting: float = 1.0) -> Tensor:
    """The weights `(filters, n)` for `inputs` `(samples, filters, n)` and `targets` `(samples, filters)`.

    Each new sample multiplies the weight of all earlier ones by `forgetting`.
    """
    _, filters, n = inputs.shape
    P = (torch.eye(n).to(inputs) / ridge).repeat(filters, 1, 1)  # the inverse of each filter's normal matrix
    weights, u, d = inputs.new_zeros(filters, n), torch.zeros_like(inputs[0]), torch.zeros_like(targets[0])

    def take_sample() -> None:
        gain = (P * u[:, None]).sum(-1)
        alpha = -1 / (forgetting + (u * gain).sum(-1))
        weights.sub_((alpha * (d - (weights * u).sum(-1)))[:, None] * gain)
        # `geru(P, gain, gain, ...)` would round the two triangles differently. Forgetting multiplies that
        # difference at every sample, until it swamps P. `syr` keeps P exactly symmetric.
        geru.syr(P, gain, alpha / forgetting, beta=1 / forgetting)

    replay = captured(take_sample, P, weights)
    for sample, target in zip(inputs, targets, strict=True):
        u.copy_(sample)
        d.copy_(target)
        replay()
    return weights


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    truth, samples = torch.randn(512, 16, device=device), torch.randn(200, 512, 16, device=device)
    error = (fit(samples, (samples * truth).sum(-1), ridge=0.01, forgetting=0.99) - truth).abs().max()
    print(f"512 filters on {device}: largest error of a weight is {error:.1e}")
