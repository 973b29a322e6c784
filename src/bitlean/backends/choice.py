"""The one place where work is given to a backend: native, Triton, or the reference."""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from bitlean.backends import gpu
from bitlean.backends.cpu.abi import DTYPES, KINDS
from bitlean.backends.cpu.library import Kernels, kernels_in_use
from bitlean.backends.cpu.linear import NativeLinear
from bitlean.backends.cpu.optimizer_step import NativeStep
from bitlean.backends.cpu.transformer import NativeDense, NativeEngine
from bitlean.backends.matrix import Matrix
from bitlean.backends.reference import linear as reference
from bitlean.backends.reference.transformer import ReferenceDense, ReferenceEngine
from bitlean.backends.step import Job
from bitlean.backends.threads import safe_from_fork
from bitlean.backends.transformer import Engine, Floats, NamedWeights, Rank, Weight
from bitlean.formats.weight_format import Parts, WeightFormat
from bitlean.models.spec import ModelSpec

_CPU = torch.device("cpu")


class LinearBackend(Protocol):
    def quantize(self, format: WeightFormat, weight: Tensor) -> Parts: ...
    def quantize_for_step(self, format: WeightFormat, weight: Tensor) -> Parts: ...
    def linear(self, input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor: ...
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


def step_backend(job: Job) -> Any:
    """None stands for the reference."""
    if (kernels := native_kernels(job.param.device)) and _native_step(kernels).accepts(job):
        return _native_step(kernels)
    return gpu.optimizer_backend(job)


def new_engine(
    spec: ModelSpec, weights: NamedWeights, rank: Rank, device: torch.device, dtype: torch.dtype
) -> Engine:
    if kernels := native_kernels(device):
        return NativeEngine(spec, weights, rank, kernels)
    if not gpu.wants_triton(device):
        return ReferenceEngine(spec, weights, rank, device, dtype)
    from bitlean.backends.gpu_transformer import GpuEngine  # its attention is slow to import

    return GpuEngine(spec, weights, rank, device, dtype)


class DenseLayer:
    """A layer of a head, on the CPU. Unpickled, it takes the kernels of its new machine."""

    def __init__(self, weight: Weight, bias: Tensor | None, activation: str = "identity") -> None:
        def build() -> NativeDense | ReferenceDense:
            offsets = None if bias is None else bias.to(torch.float32, copy=True)
            if kernels := native_kernels(_CPU):
                return NativeDense(weight, offsets, activation, kernels)
            return ReferenceDense(weight, offsets, activation)

        self._layer = safe_from_fork(build)

    def __call__(self, rows: Floats) -> Floats:
        return self._layer(rows)

    def __reduce__(self) -> tuple[Callable[..., "DenseLayer"], tuple[Any, ...]]:
        return DenseLayer, safe_from_fork(self._layer.arguments)
