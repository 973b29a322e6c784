"""GEMMs with a quantized matrix on the native kernels; the reference backend specifies them."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.cpu.tensors import DTYPES, rows_of, torch_runtime
from bitlean.backends.matrix import MIN_ROWS_TO_ROUND, BoundLinear, Matrix
from bitlean.native import abi, matrices
from bitlean.native.abi import check_status
from bitlean.native.library import Kernels
from bitlean.numerics.weight_format import Parts, WeightFormat

# What torch's own compiled code allocates with: a third of the time that the dispatcher takes.
_empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

# Smaller products take a few microseconds, too little to share out.
_PARALLEL_FROM = 65536
_IDENTITY = 0  # a BitleanActivation


def describe(matrix: Matrix) -> abi.Weight:
    """Make it anew for each call: torch may move a tensor's memory."""
    format, parts, first_row, rows, _ = matrix
    addresses = {name: part.data_ptr() for name, part in parts.items()}
    return matrices.describe(format, addresses, first_row, rows)


def describe_floats(weight: Tensor) -> abi.Weight:
    """Of a contiguous matrix."""
    rows, columns = weight.shape
    kind = abi.FLOAT_ROWS + DTYPES[weight.dtype]
    return abi.Weight(kind, 0, rows, rows, columns, 1, codes=weight.data_ptr())


class NativeLinear:
    """Takes CPU tensors that are not empty, of the dtypes that the library knows."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._functions = kernels, kernels.functions

    def quantize(self, format: WeightFormat, weight: Tensor) -> Parts:
        if format.scheme not in matrices.QUANTIZED_NATIVELY:
            return format.quantize(weight)
        parts, weight = format.empty_parts(weight.device, zeroed=False), _dense(weight)
        runtime, rows = self._runtime(weight.numel()), rows_of(weight)
        target = describe(Matrix.whole(format, parts))
        check_status(self._functions.bitlean_quantize(runtime, rows, target, None))
        return parts

    quantize_for_step = quantize

    def linear(self, input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        return self._forward(self._functions.bitlean_linear, input, matrix, bias, _IDENTITY)

    def bound_linear(self, matrix: Matrix) -> BoundLinear:
        """`linear` for a dense input and bias. None unless a few rows that fit."""
        parts, described = list(matrix.parts.values()), [([0], abi.Weight())]
        function, width, depth = self._functions.bitlean_linear, matrix.rows, matrix.format.columns

        def call(input: Tensor, bias: Tensor | None) -> Tensor | None:
            plan = _plan(self, input.shape, depth, width, torch.get_num_threads())
            if plan is None:
                return None
            runtime, count, shape, strides = plan
            output: Tensor = _empty_strided_cpu(shape, strides, dtype := input.dtype)
            addresses, weight = described[0]
            if addresses != (now := [*map(Tensor.data_ptr, parts)]):
                described[0] = now, (weight := describe(matrix))
            rows = abi.Rows(input.data_ptr(), DTYPES[dtype], count)
            added = None if bias is None else bias.data_ptr()
            check_status(function(runtime, weight, rows, added, _IDENTITY, output.data_ptr()))
            return output

        return call

    def rounded_linear(self, input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        return self._forward(self._functions.bitlean_rounded_linear, input, matrix, bias)

    def linear_backward(self, input: Tensor, matrix: Matrix) -> Tensor:
        function = self._functions.bitlean_linear_backward
        return self._gemm(function, input, describe(matrix), matrix.format.columns)

    def rounded_backward(self, input: Tensor, matrix: Matrix) -> Tensor:
        function = self._functions.bitlean_rounded_backward
        return self._gemm(function, input, describe(matrix), matrix.format.columns)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        weight, function = _dense(weight), self._functions.bitlean_rounded_backward
        return self._gemm(function, grad, describe_floats(weight), weight.shape[1])

    def weight_gradient(self, grad: Tensor, input: Matrix, dtype: torch.dtype) -> Tensor:
        grad = _dense(grad)
        output = grad.new_empty((grad.shape[-1], input.format.columns), dtype=dtype)
        status = self._functions.bitlean_weight_gradient(
            self._runtime(output.numel() * input.rows),
            describe(input),
            rows_of(grad),
            rows_of(output),
        )
        check_status(status)
        return output

    def _forward(
        self, function: Any, input: Tensor, matrix: Matrix, bias: Tensor | None, *more: int
    ) -> Tensor:
        bias = None if bias is None else _dense(bias)
        address = None if bias is None else bias.data_ptr()
        return self._gemm(function, input, describe(matrix), matrix.rows, address, *more)

    def _gemm(
        self, function: Any, input: Tensor, weight: abi.Weight, width: int, *more: int | None
    ) -> Tensor:
        input = _dense(input)
        output, rows = input.new_empty(*input.shape[:-1], width), rows_of(input)
        check_status(
            function(self._runtime(input.numel() * width), weight, rows, *more, output.data_ptr())
        )
        return output

    def _runtime(self, work: int) -> abi.Runtime:
        threads = torch.get_num_threads() if work >= _PARALLEL_FROM else 1
        return torch_runtime(self._kernels, threads)


@lru_cache(maxsize=256)
def _plan(
    backend: NativeLinear, shape: torch.Size, depth: int, width: int, threads: int
) -> tuple[abi.Runtime, int, tuple[int, ...], tuple[int, ...]] | None:
    """The runtime for that many threads, the count of rows, and the output's shape and strides."""
    if not (shape and shape[-1] == depth and 0 < shape.numel() < MIN_ROWS_TO_ROUND * depth):
        return None
    size = (*shape[:-1], width)
    strides = tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))
    return backend._runtime(shape.numel() * width), shape.numel() // depth, size, strides


def _dense(tensor: Tensor) -> Tensor:
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()
