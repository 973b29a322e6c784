"""Products with a frozen quantized matrix, for autograd and for tracers such as torch.compile.

Only tracers get the operators of torch.library, whose dispatch is slow. Results are detached, since
a backend may return a view, and autograd would forbid changing that in place.
"""

from typing import Any, cast

import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.numerics.schemes import from_text, to_text
from bitlean.ops.linear import (
    backward_now,
    check_input,
    checked_operands,
    is_traced,
    is_transformed,
    linear_now,
)


def linear(input: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
    """Return input * matrix^T + bias, in the input's dtype."""
    operands = (input,) if bias is None else (input, bias)
    if is_transformed(*operands):
        bias = checked_operands(input, matrix, bias)
        return torch.nn.functional.linear(input, matrix.decode(input.dtype), bias)
    if torch.compiler.is_compiling() or is_traced(*operands, matrix.parts["codes"]):
        bias = checked_operands(input, matrix, bias)
        return cast(Tensor, _linear(input, bias, *_flatten(matrix)))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
        return cast(Tensor, _Eager.apply(input, checked_operands(input, matrix, bias), matrix))
    return linear_now(input, matrix, bias)


def linear_backward(input: Tensor, matrix: Matrix) -> Tensor:
    """Return input * matrix."""
    if is_transformed(input):
        return input @ matrix.decode(input.dtype)
    is_recorded = torch.is_grad_enabled() and input.requires_grad
    if is_recorded or torch.compiler.is_compiling() or is_traced(input, matrix.parts["codes"]):
        check_input(input, matrix.rows, matrix.parts["codes"].device)
        return cast(Tensor, _linear_backward(input, *_flatten(matrix)))
    return backward_now(input, matrix)


def _flatten(matrix: Matrix) -> tuple[list[Tensor], str, int, int, bool]:
    parts = [matrix.parts[name] for name in matrix.format.part_sizes()]
    return parts, to_text(matrix.format), matrix.first_row, matrix.rows, matrix.int8_matmuls


def _unflatten(tensors: list[Tensor], text: str, first_row: int, rows: int, int8: bool) -> Matrix:
    format = from_text(text)
    parts = dict(zip(format.part_sizes(), tensors, strict=True))
    format.check_sizes(parts)
    if not 0 <= first_row < first_row + rows <= format.rows:
        raise ValueError(f"{rows} rows from {first_row} on lie outside the {format.rows} there are")
    return Matrix(format, parts, first_row, rows, int8)


@torch.library.custom_op("bitlean::linear", mutates_args=())
def _linear(
    input: Tensor,
    bias: Tensor | None,
    parts: list[Tensor],
    format: str,
    first_row: int,
    rows: int,
    int8: bool,
) -> Tensor:
    return linear_now(input, _unflatten(parts, format, first_row, rows, int8), bias).detach()


@torch.library.custom_op("bitlean::linear_backward", mutates_args=())
def _linear_backward(
    input: Tensor, parts: list[Tensor], format: str, first_row: int, rows: int, int8: bool
) -> Tensor:
    return backward_now(input, _unflatten(parts, format, first_row, rows, int8)).detach()


@_linear.register_fake
def _(
    input: Tensor,
    bias: Tensor | None,
    parts: list[Tensor],
    format: str,
    first_row: int,
    rows: int,
    int8: bool,
) -> Tensor:
    return input.new_empty((*input.shape[:-1], rows))


@_linear_backward.register_fake
def _(
    input: Tensor, parts: list[Tensor], format: str, first_row: int, rows: int, int8: bool
) -> Tensor:
    return input.new_empty((*input.shape[:-1], from_text(format).columns))


def _keep_matrix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[-5])
    ctx.view = inputs[-4:]


def _linear_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    parts = list(ctx.saved_tensors)
    matrix = _unflatten(parts, *ctx.view)
    of_input = linear_backward(grad, matrix) if ctx.needs_input_grad[0] else None
    of_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
    return of_input, of_bias, [None] * len(parts), *[None] * len(ctx.view)


def _linear_backward_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    parts = list(ctx.saved_tensors)
    return _linear(grad, None, parts, *ctx.view), [None] * len(parts), *[None] * len(ctx.view)


_linear.register_autograd(_linear_gradients, setup_context=_keep_matrix)
_linear_backward.register_autograd(_linear_backward_gradients, setup_context=_keep_matrix)


class _Eager(torch.autograd.Function):
    """The operator `bitlean::linear`, without its dispatch."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, matrix: Matrix) -> Tensor:
        output = linear_now(input, matrix, bias).detach()
        _keep_matrix(ctx, _flatten(matrix), output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_linear_gradients(ctx, grad)[:2], None
