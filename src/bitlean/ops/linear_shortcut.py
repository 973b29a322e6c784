"""The commonest call of a quantized layer, in few steps.

While a model generates, its weights push the interpreter out of the caches between any two layers,
and the general path's checks then take as long as a small layer's kernel.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from bitlean.backends.choice import linear_backend
from bitlean.backends.cpu.tensors import DTYPES
from bitlean.backends.matrix import Matrix
from bitlean.native.library import select_kernels

Shortcut = Callable[[Tensor, Tensor | None], Tensor | None]


def make_shortcut(matrix: Matrix) -> Shortcut:
    """Its call gives what `linear` would, or None for all that needs the general path."""
    format, kernels, codes = matrix.format, select_kernels(), matrix.parts["codes"]
    if type(codes) is not Tensor or getattr(format, "threshold", None):
        return lambda input, bias: None
    device, bias_shape = codes.device, (matrix.rows,)
    runs: dict[torch.dtype, Shortcut] = {}  # a GPU's kernels are checked for each dtype

    def shortcut(input: Tensor, bias: Tensor | None) -> Tensor | None:
        if (
            type(input) is not Tensor
            or not _is_ready(input, device)
            or _is_any_autocast_enabled()
            or _len_torch_dispatch_stack()
            or _are_functorch_transforms_active()
            or _is_tracing()
            or forward_ad._current_level >= 0
            or select_kernels() is not kernels
        ):
            return None
        if not (run := runs.get(input.dtype)):
            run = runs[input.dtype] = linear_backend(input, format).bound_linear(matrix)
        if bias is None:
            return run(input, None)
        is_plain = type(bias) in (Tensor, torch.nn.Parameter) and _is_ready(bias, device)
        if is_plain and bias.dtype is input.dtype and bias.shape == bias_shape:
            return run(input, bias)
        return None

    return shortcut


def _is_ready(tensor: Tensor, device: torch.device) -> bool:
    """A kernel can read it as it lies, and autograd has no interest in it."""
    return (
        tensor.device == device
        and tensor.dtype in DTYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.is_contiguous()
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )
