"""A linear layer over a float weight that is being trained, with all three products in int8."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from bitlean.backends.choice import linear_backend
from bitlean.backends.cpu.tensors import DTYPES
from bitlean.backends.matrix import MIN_ROWS_TO_ROUND, Matrix
from bitlean.formats.layouts import padded_width
from bitlean.numerics.int8_weights import Int8Format
from bitlean.ops.linear import (
    check_input,
    checked_bias,
    in_autocast_dtype,
    is_traced,
    is_transformed,
    linear_now,
)

# With fewer inputs or outputs, rounding the factors takes as long as int8 saves.
MIN_SIDE = 192


def uses_int8(weight: Tensor, threshold: float) -> bool:
    """A threshold asks for int8 at any size."""
    return (min(weight.shape) >= MIN_SIDE or threshold > 0) and weight.dtype in DTYPES


def trainable_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, threshold: float
) -> Tensor:
    """The weight is rounded anew in each call, and gradients pass as if nothing were rounded."""
    input = in_autocast_dtype(input)
    check_input(input, weight.shape[1], weight.device)
    bias = checked_bias(input, len(weight), bias)
    least_rows = 1 if weight.requires_grad else MIN_ROWS_TO_ROUND
    has_rows = input.numel() >= least_rows * weight.shape[1]
    fits = uses_int8(weight, threshold) and input.dtype in DTYPES and has_rows
    if not fits or is_transformed(input, weight, *(() if bias is None else (bias,))):
        return torch.nn.functional.linear(input, weight.to(input.dtype), bias)
    keeps_input = weight.requires_grad and torch.is_grad_enabled()
    is_watched = torch.compiler.is_compiling() or is_traced(input, weight)
    run = _forward_operator if is_watched else _Eager.apply
    output: Tensor = run(input, weight, bias, threshold, keeps_input)[0]
    return output


@lru_cache(maxsize=1024)
def _weight_format(rows: int, columns: int, threshold: float) -> Int8Format:
    return replace(Int8Format.for_shape("int8", rows, columns), threshold=threshold)


@lru_cache(maxsize=1024)
def _input_format(tokens: int, columns: int) -> Int8Format:
    return replace(Int8Format.for_shape("int8-weight", tokens, columns), float_count=0)


def _encoded(format: Int8Format, values: Tensor) -> Matrix:
    return Matrix.whole(format, linear_backend(values, format).quantize_for_step(format, values))


def _as_matrix(codes: Tensor, scales: Tensor, columns: int) -> Matrix:
    format, parts = _input_format(len(scales), columns), {"codes": codes, "scales": scales}
    format.check_sizes(parts)
    return Matrix.whole(format, parts)


def _forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, threshold: float, keeps_input: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the output, the input's codes and scales, and its stand-in.

    The stand-in is a zero of the input's shape whose gradient goes to the input. Added to the
    decoded codes, it lets a second derivative reach an input that was not kept.
    """
    output = linear_now(input, _encoded(_weight_format(*weight.shape, threshold), weight), bias)
    output = output.detach()  # autograd would forbid changing a view in place
    if not keeps_input:
        return output, *_room_for(input, 0)
    rows = input.reshape(-1, weight.shape[1])
    parts = _encoded(_input_format(*rows.shape), rows).parts
    return output, parts["codes"], parts["scales"], input.new_zeros(()).expand(input.shape)


def _room_for(input: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    width = padded_width(input.shape[-1])
    codes = input.new_empty(tokens * width, dtype=torch.int8)
    scales = input.new_empty(tokens, dtype=torch.float32)
    return codes, scales, input.new_zeros(()).expand(input.shape)


def _input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    check_input(grad, len(weight), weight.device)
    return linear_backend(grad, _weight_format(*weight.shape, 0.0)).input_gradient(grad, weight)


def _weight_gradient(
    grad: Tensor, codes: Tensor, scales: Tensor, columns: int, dtype: torch.dtype
) -> Tensor:
    input = _as_matrix(codes, scales, columns)
    rows = grad.reshape(input.rows, -1)
    return linear_backend(grad, input.format).weight_gradient(rows, input, dtype)


def _define(name: str, function: Callable[..., Any]) -> CustomOpDef:
    return torch.library.custom_op(name, mutates_args=())(function)


_forward_operator = _define("bitlean::trainable_linear", _forward)
_input_gradient_operator = _define("bitlean::input_gradient", _input_gradient)
_weight_gradient_operator = _define("bitlean::weight_gradient", _weight_gradient)


@_forward_operator.register_fake
def _(
    input: Tensor, weight: Tensor, bias: Tensor | None, threshold: float, keeps_input: bool
) -> tuple[Tensor, ...]:
    tokens = input.numel() // input.shape[-1] if keeps_input else 0
    return input.new_empty((*input.shape[:-1], weight.shape[0])), *_room_for(input, tokens)


@_input_gradient_operator.register_fake
def _(grad: Tensor, weight: Tensor) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], weight.shape[1]))


@_weight_gradient_operator.register_fake
def _(grad: Tensor, codes: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return grad.new_empty((grad.shape[-1], columns), dtype=dtype)


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[1], *output[1:])
    ctx.mark_non_differentiable(*output[1:3])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    of_input, of_weight, of_bias, of_stand_in = None, None, None, others[-1]
    if grad is None:
        return of_stand_in, None, None, None, None
    weight, codes, scales, stand_in = ctx.saved_tensors
    rows, columns = grad.reshape(-1, weight.shape[0]), weight.shape[1]
    is_recorded, is_watched = torch.is_grad_enabled(), is_traced(grad, weight)
    if ctx.needs_input_grad[0]:
        product = _input_gradient_operator if is_watched else _input_gradient
        of_input = grad @ weight.to(grad.dtype) if is_recorded else product(grad, weight)
        of_input = of_input if of_stand_in is None else of_input + of_stand_in
    if ctx.needs_input_grad[1] and is_recorded:
        input = _as_matrix(codes, scales, columns).decode(grad.dtype)
        of_weight = rows.T @ (input + stand_in.reshape(input.shape))
    elif ctx.needs_input_grad[1]:
        gradient = _weight_gradient_operator if is_watched else _weight_gradient
        of_weight = gradient(rows, codes, scales, columns, weight.dtype)
    if ctx.needs_input_grad[2]:
        of_bias = rows.sum(0)
    return of_input, of_weight, of_bias, None, None


_forward_operator.register_autograd(_gradients, setup_context=_keep_operands)


class _Eager(torch.autograd.Function):
    """The operator without its dispatch, which takes a tenth of a small layer's time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        _keep_operands(ctx, inputs, output := _forward(*inputs))
        return output

    backward = staticmethod(_gradients)
