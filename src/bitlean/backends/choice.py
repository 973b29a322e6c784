"""Gives a layer or an optimizer step to a backend: native, Triton, or the reference."""

from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from bitlean.backends import gpu
from bitlean.backends.cpu.linear import NativeLinear
from bitlean.backends.cpu.optimizer_step import NativeStep
from bitlean.backends.cpu.tensors import DTYPES
from bitlean.backends.matrix import BoundLinear, Matrix
from bitlean.backends.reference import linear as reference
from bitlean.backends.step import ParamStep
from bitlean.native.abi import KINDS
from bitlean.native.library import Kernels, kernels_in_use
from bitlean.numerics.weight_format import Parts, WeightFormat


class LinearBackend(Protocol):
    def quantize(self, format: WeightFormat, weight: Tensor) -> Parts: ...
    def quantize_for_step(self, format: WeightFormat, weight: Tensor) -> Parts: ...
    def linear(self, input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor: ...
    def bound_linear(self, matrix: Matrix) -> BoundLinear: ...
    def linear_backward(self, input: Tensor, matrix: Matrix) -> Tensor: ...
    def rounded_linear(self, input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor: ...
    def rounded_backward(self, input: Tensor, matrix: Matrix) -> Tensor: ...
    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor: ...
    def weight_gradient(self, grad: Tensor, input: Matrix, dtype: torch.dtype) -> Tensor: ...


def native_kernels(device: torch.device) -> Kernels | None:
    return kernels if device.type == "cpu" and (kernels := kernels_in_use()).library else None


_native_linear, _native_step = cache(NativeLinear), cache(NativeStep)


def linear_backend(tensor: Tensor, format: WeightFormat) -> LinearBackend:
    if tensor.dtype not in DTYPES or format.scheme not in KINDS:
        return reference
    if kernels := native_kernels(tensor.device):
        return _native_linear(kernels)
    on_gpu: LinearBackend | None = gpu.linear_backend(tensor.device, format, tensor.dtype)
    return on_gpu or reference


def step_backend(job: ParamStep) -> Any:
    """None stands for the reference."""
    if (kernels := native_kernels(job.param.device)) and _native_step(kernels).accepts(job):
        return _native_step(kernels)
    return gpu.optimizer_backend(job)
