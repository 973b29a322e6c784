"""Inputs and runs that the CPU's tests share with the GPU's, which must not need hypothesis."""

from functools import lru_cache

import torch
from torch.nn.functional import linear

from bitlean.backends.choice import linear_backend
from bitlean.nn.weight_state import from_tensors
from bitlean.ops import linear as ops
from bitlean.ops.trainable_linear import _input_format
from tests.helpers import make, quantized, use_kernels

SHAPES = [(), (1,), (255,), (1025,), (3, 300), (3, 288), (5, 64), (70, 7), (2, 3, 11)]
OPTIONS = {
    "8 bits": {},
    "32 bits": {"optim_bits": 32},
    "one scale": {"block_wise": False},
    "nearest": {"stochastic_rounding": False, "skip_zeros": True},
    "all": {"skip_zeros": True, "block_wise": False, "max_unorm": 0.01, "percentile_clipping": 5},
}


def awkward_gradient(shape, generator, step):
    def draw():
        return torch.rand(shape, generator=generator)

    decades = (0, 3, 14, 40)[step % 4]
    grad = torch.randn(shape, generator=generator) * 10 ** (2 - decades * draw())
    grad = torch.where(draw() < 0.2, 0.0, grad)
    for special in (float("nan"), float("inf"), -1e30, 3e38):
        grad = torch.where(draw() < 0.001 * (step == 3), special, grad)
    return grad * (step != 0 or len(shape) != 2)


@lru_cache(maxsize=4)
def weights_and_gradients(shapes, steps):
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(shape, generator=generator) for shape in shapes]
    return weights, [[awkward_gradient(shape, generator, s) for shape in shapes] for s in steps]


def outcome(
    kernels,
    variant,
    dtype,
    options,
    shapes=SHAPES,
    layout=lambda tensor: tensor,
    device="cpu",
    steps=range(6),
):
    weights, gradients = weights_and_gradients(tuple(map(tuple, shapes)), steps)
    params = [torch.nn.Parameter(layout(weight.to(device, dtype, copy=True))) for weight in weights]
    with use_kernels(kernels):
        optimizer = make(variant, params, min_8bit_size=0, **options)
        for grads in gradients:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.to(device, dtype, copy=True)
            optimizer.step()
    return params, optimizer.state_dict()["state"]


def forward_and_backward(weight, input, bias, grad):
    input = input.detach().requires_grad_()
    output = linear(input, weight, bias)
    return output, torch.autograd.grad(output, input, grad)[0]


def unrotated(codes):
    state = {"weight": codes.to(torch.int8), "SCB": torch.full((len(codes),), 127.0)}
    return from_tensors(state, "weight", torch.float32, transposed=False)


def products(input, weight, grad, matrix, bias=None):
    backend = linear_backend(input, matrix.format)
    kept = ops.quantize(_input_format(*input.shape), input)
    return (
        backend.rounded_linear(input, matrix, bias),
        backend.rounded_backward(grad, matrix),
        backend.input_gradient(grad, weight),
        backend.weight_gradient(grad, kept, weight.dtype),
    )


def operands(rows, inputs, outputs, scheme="nf4", dtype=torch.float32):
    shapes = (rows, inputs), (outputs, inputs), (rows, outputs), (outputs,)
    input, weight, grad, bias = (torch.randn(shape).to(dtype) for shape in shapes)
    return input, weight, grad, quantized(weight, scheme).matrix, bias


def padded_ids():
    lengths = torch.tensor([[1], [5], [16], [17], [41]])
    return torch.randint(4, 12, (5, 41)), torch.arange(41) < lengths, torch.randint(0, 2, (5, 41))
