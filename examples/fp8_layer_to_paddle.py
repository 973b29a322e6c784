"""Moves a linear layer with fp8 weights from torch to Paddle, and runs it in both.

Needs the paddle extra.
"""

import numpy as np
import paddle
import torch

from bitlean.interop import to_numpy, to_paddle

torch.manual_seed(0)
layer = torch.nn.Linear(256, 64).requires_grad_(False)
scale = layer.weight.abs().amax(dim=1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
state = {
    "weight": (layer.weight / scale).to(torch.float8_e4m3fn),
    "scale": scale,
    "bias": layer.bias,
}
inputs = torch.randn(8, 256)
in_torch = inputs @ (state["weight"].float() * state["scale"]).T + state["bias"]

moved = to_paddle(state)  # shares the memory; the weight stays in fp8
weight = moved["weight"].astype("float32") * moved["scale"]
in_paddle = paddle.nn.functional.linear(to_paddle(inputs), weight.T, moved["bias"])

assert to_numpy(moved["weight"]).tobytes() == to_numpy(state["weight"]).tobytes()
# The two libraries may add up the products in another order.
np.testing.assert_allclose(to_numpy(in_paddle), to_numpy(in_torch), atol=1e-5)
print(f"The weight has the same bits, as {to_numpy(moved['weight']).dtype}, and the outputs agree.")
