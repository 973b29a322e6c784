"""An int8 product with a float weight that is being trained."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitlean.formats.int8_weights import Int8Format
from bitlean.ops.linear import encode, in_autocast_dtype, linear_now


def trainable_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, threshold: float
) -> Tensor:
    """The weight is rounded anew in each call, and gradients pass as if it were not."""
    input = in_autocast_dtype(input)
    bias = None if bias is None else bias.to(input.dtype)
    output: Tensor = _trainable_linear(input, weight, bias, threshold)
    return output


@torch.library.custom_op("bitlean::trainable_linear", mutates_args=())
def _trainable_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, threshold: float
) -> Tensor:
    format = replace(Int8Format.for_shape("int8", *weight.shape), threshold=threshold)
    return linear_now(input, encode(format, weight), bias)


@_trainable_linear.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
    return input.new_empty((*input.shape[:-1], weight.shape[0]))


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight = inputs[:2]
    ctx.save_for_backward(input if weight.requires_grad else None, weight)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight = ctx.saved_tensors
    rows, wanted = grad.reshape(-1, weight.shape[0]), ctx.needs_input_grad
    return (
        grad @ weight.to(grad.dtype) if wanted[0] else None,
        rows.T @ input.reshape(-1, weight.shape[1]) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
        None,
    )


_trainable_linear.register_autograd(_gradients, setup_context=_keep_operands)
