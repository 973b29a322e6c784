"""Synthetic gradients that show how far an optimizer's path drifts from that of 32-bit state.

Each stream feeds 4,096 weights that start at zero. n is fresh standard normal noise, mu is 0.3
times a fixed standard normal vector, and s is fixed per weight, log-uniform from 1e-4 to 1.
"""

import math
from collections.abc import Callable, Iterator

import torch

SIZE = 4096
STREAMS = {
    "steady": "0.01 (mu + n)",
    "wide": "s (mu + n)",
    "quiet": "steady; after step 100, every second weight's is multiplied by 0.05",
    "spike": "steady; at step 200, every 256th is 100",
    "rare": "0.01 (1 + n) with probability 0.01, else 0",
    "two scales": "mu + n, times 1e-4 for every second weight",
    "wide, rare": "s (1 + n) with probability 0.05, else 0",
    "wide, fading": "wide, shrinking tenfold every 1,000 steps",
    "wide, growing": "wide, growing tenfold every 1,000 steps",
    "wide, swinging": "s (mu cos(step / 500) + mu + n)",
    "wide, heavy tails": "s (mu + t), with t from Student's distribution of 3 degrees",
    "wide, no signal": "s n",
    "1e4 once": "steady; at step 200, every 256th is 1e4",
    "1e4 always": "steady; every 256th is 1e4",
    "1e-12 always": "steady; every 256th is 1e-12",
}
OUTLIER_STREAMS = ("1e4 once", "1e4 always", "1e-12 always")


def gradients(name: str, steps: int) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, SIZE, generator=generator)

    def uniform():
        return torch.rand(SIZE, generator=generator)

    mu, s = 0.3 * normal(), 10 ** (-4 * uniform())
    for step in range(1, steps + 1):
        n = normal()
        grad = 0.01 * (mu + n)
        match name:
            case "wide":
                grad = s * (mu + n)
            case "quiet" if step > 100:
                grad[::2] *= 0.05
            case "spike" if step == 200:
                grad[::256] = 100
            case "rare":
                grad = 0.01 * (1 + n) * (uniform() < 0.01)
            case "two scales":
                grad = mu + n
                grad[::2] *= 1e-4
            case "wide, rare":
                grad = s * (1 + n) * (uniform() < 0.05)
            case "wide, fading":
                grad = s * (mu + n) * 10 ** (-step / 1000)
            case "wide, growing":
                grad = s * (mu + n) * 10 ** (step / 1000)
            case "wide, swinging":
                grad = s * (mu * math.cos(step / 500) + mu + n)
            case "wide, heavy tails":
                grad = s * (mu + n / normal(3).square().mean(dim=0).sqrt())
            case "wide, no signal":
                grad = s * n
            case "1e4 once" if step == 200:
                grad[::256] = 1e4
            case "1e4 always":
                grad[::256] = 1e4
            case "1e-12 always":
                grad[::256] = 1e-12
        yield grad


def final_weights(make_optimizer: Callable, name: str, steps: int) -> torch.Tensor:
    """Run the stream. Of a stream with extreme outliers, only their neighbours are returned."""
    param = torch.nn.Parameter(torch.zeros(SIZE))
    optimizer = make_optimizer([param])
    for param.grad in gradients(name, steps):
        optimizer.step()
    weights = param.detach()
    return weights.view(-1, 256)[:, 1:] if name in OUTLIER_STREAMS else weights


def drift(make_optimizer: Callable, make_exact: Callable, name: str, steps: int = 2000) -> float:
    """Return |p - p_exact| / |p_exact| at the end, both runs left to themselves throughout."""
    exact = final_weights(make_exact, name, steps).double()
    return float((final_weights(make_optimizer, name, steps) - exact).norm() / exact.norm())
