"""The short convolution and the gated delta rule on the native kernels, forward and backward."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from bitlean.engine.description import describe_convolution, describe_rule
from bitlean.fused.workspace import Workspace, address
from bitlean.models.sublayers import DeltaNet, ShortConvolution
from bitlean.native import training_abi as jobs

Starts = NDArray[np.int64]


def convolution(
    work: Workspace,
    sublayer: ShortConvolution | DeltaNet,
    starts: Starts,
    rows: Tensor,
    taps: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """As `Sublayers.convolve`. All are float32."""
    output: Tensor = _Convolution.apply(
        work, sublayer, starts, rows.contiguous(), taps[:, 0].T.contiguous(), bias
    )
    return output


def delta_rule(
    work: Workspace, net: DeltaNet, starts: Starts, qkv: Tensor, gates: Tensor
) -> Tensor:
    """As `Sublayers.recur`."""
    output: Tensor = _DeltaRule.apply(work, net, starts, qkv.contiguous(), gates.contiguous())
    return output


def _convolution_job(
    ctx: Any, rows: Tensor, taps: Tensor, bias: Tensor | None, *results: Tensor
) -> jobs.ConvolutionPass:
    described = describe_convolution(ctx.sublayer, address(taps), address(bias))
    sequences = ctx.starts.ctypes.data, len(ctx.starts) - 1
    return jobs.ConvolutionPass(described, *sequences, *map(address, (rows, *results)))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        work: Workspace,
        sublayer: Any,
        starts: Starts,
        rows: Tensor,
        taps: Tensor,
        bias: Any,
    ) -> Tensor:
        ctx.work, ctx.sublayer, ctx.starts = work, sublayer, starts
        output = rows.new_empty(len(rows), sublayer.channels)
        work.run("convolution_forward", _convolution_job(ctx, rows, taps, bias, output))
        ctx.save_for_backward(rows, taps, bias)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, taps, bias), grad = ctx.saved_tensors, grad.contiguous()
        grads = torch.empty_like(rows), torch.zeros_like(taps), torch.zeros_like(taps[0])
        ctx.work.run("convolution_backward", _convolution_job(ctx, rows, taps, bias, grad, *grads))
        return None, None, None, *grads[:2], None if bias is None else grads[2]


def _delta_job(ctx: Any, *tensors: Tensor | None) -> jobs.DeltaPass:
    sequences = ctx.starts.ctypes.data, len(ctx.starts) - 1
    return jobs.DeltaPass(describe_rule(ctx.net), *sequences, *map(address, tensors))


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, work: Workspace, net: DeltaNet, starts: Starts, qkv: Tensor, gates: Tensor
    ) -> Tensor:
        ctx.work, ctx.net, ctx.starts = work, net, starts
        output = qkv.new_empty(len(qkv), net.qkv_sizes[2])
        errors = torch.empty_like(output) if any(ctx.needs_input_grad) else None
        work.run("delta_forward", _delta_job(ctx, qkv, gates, output, errors))
        ctx.save_for_backward(qkv, gates, errors)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, gates, errors), grad = ctx.saved_tensors, grad.contiguous()
        grads = torch.empty_like(qkv), torch.empty_like(gates)
        ctx.work.run("delta_backward", _delta_job(ctx, qkv, gates, grad, errors, *grads))
        return None, None, None, *grads
