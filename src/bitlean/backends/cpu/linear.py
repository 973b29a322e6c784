"""Products with a quantized matrix on the native kernels; the reference backend specifies them."""

import math
import struct
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.cpu.library import DTYPES, Library, check_status
from bitlean.backends.matrix import MIN_ROWS_TO_ROUND, PARTS, Matrix
from bitlean.formats.int8_weights import Int8Format
from bitlean.formats.nibble_weights import NibbleFormat
from bitlean.formats.weight_format import Parts, WeightFormat

# As in api.h.
_KINDS = {"int8": 0, "int8-weight": 0, "nf4": 1, "fp4": 1, "fp8": 2, "fp8-e5m2": 3}
_FLOAT_ROWS = 6
_PLACES = {name: place for place, name in enumerate(PARTS)}
WEIGHT = struct.Struct(f"9q{len(PARTS)}P")
ROWS = struct.Struct("Pqq")

# What torch's own compiled code allocates with: a third of the time that the dispatcher takes.
_empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

# Smaller products take a few microseconds, too little to share out.
_PARALLEL_FROM = 65536


def describe(matrix: Matrix, kind: int | None = None) -> bytes:
    """Return a BitleanWeight. Make it anew for each call: torch may move a tensor's memory."""
    addresses = [0] * len(PARTS)
    for name, part in matrix.parts.items():
        addresses[_PLACES[name]] = part.data_ptr()
    return WEIGHT.pack(*_sizes(matrix, kind), *addresses)


def _sizes(matrix: Matrix, kind: int | None = None) -> tuple[int, ...]:
    format, _, first_row, rows, _ = matrix
    run_norm = format.run_norm if type(format) is Int8Format else 0
    block_shift = format.block.bit_length() - 1 if type(format) is NibbleFormat else 0
    return (
        kind or _KINDS[format.scheme], first_row, rows, format.rows, format.columns,
        format.rotation, run_norm, block_shift, format.float_count,
    )  # fmt: skip


def has_kernel(format: WeightFormat) -> bool:
    return format.scheme in _KINDS


class NativeLinear:
    """Takes CPU tensors that are not empty, of the dtypes that the library knows."""

    def __init__(self, library: Library, instruction_set: str) -> None:
        self._library, self._instruction_set = library, instruction_set
        self._functions = library.functions

    def encode(self, format: WeightFormat, weight: Tensor) -> Parts:
        if not isinstance(format, Int8Format):
            return format.encode(weight)
        parts, weight = format.empty_parts(weight.device, zeroed=False), _dense(weight)
        runtime, rows = self._runtime(weight.numel()), _rows(weight)
        target = describe(Matrix.whole(format, parts))
        check_status(self._functions.bitlean_quantize_int8(runtime, rows, target))
        return parts

    encode_for_step = encode

    def linear(self, input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        return self._forward(self._functions.bitlean_linear, input, matrix, bias)

    def bound_linear(self, matrix: Matrix) -> Callable[[Tensor, int | None], Tensor | None]:
        """`linear` for a dense input and a bias's address. None unless a few rows that fit."""
        layout = "9q" + "".join("P" if name in matrix.parts else "8x" for name in PARTS)
        pack_weight = partial(struct.Struct(layout).pack, *_sizes(matrix))
        parts = [matrix.parts[name] for name in PARTS if name in matrix.parts]
        function, width, depth = self._functions.bitlean_linear, matrix.rows, matrix.format.columns

        def call(input: Tensor, bias: int | None) -> Tensor | None:
            plan = _plan(self, input.shape, depth, width, torch.get_num_threads())
            if plan is None:
                return None
            runtime, count, shape, strides = plan
            output: Tensor = _empty_strided_cpu(shape, strides, dtype := input.dtype)
            weight = pack_weight(*map(Tensor.data_ptr, parts))
            rows = ROWS.pack(input.data_ptr(), DTYPES[dtype], count)
            check_status(function(runtime, weight, rows, bias, output.data_ptr()))
            return output

        return call

    def rounded_linear(self, input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        return self._forward(self._functions.bitlean_rounded_linear, input, matrix, bias)

    def linear_backward(self, input: Tensor, matrix: Matrix) -> Tensor:
        function = self._functions.bitlean_linear_backward
        return self._product(function, input, describe(matrix), matrix.format.columns)

    def rounded_backward(self, input: Tensor, matrix: Matrix) -> Tensor:
        function = self._functions.bitlean_rounded_backward
        return self._product(function, input, describe(matrix), matrix.format.columns)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        weight, (rows, columns) = _dense(weight), weight.shape
        sizes = (_FLOAT_ROWS + DTYPES[weight.dtype], 0, rows, rows, columns, 1, 0, 0, 0)
        floats = WEIGHT.pack(*sizes, weight.data_ptr(), *[0] * (len(PARTS) - 1))
        return self._product(self._functions.bitlean_rounded_backward, grad, floats, columns)

    def weight_gradient(self, grad: Tensor, input: Matrix, dtype: torch.dtype) -> Tensor:
        grad = _dense(grad)
        output = grad.new_empty((grad.shape[-1], input.format.columns), dtype=dtype)
        status = self._functions.bitlean_weight_gradient(
            self._runtime(output.numel() * input.rows), describe(input), _rows(grad), _rows(output)
        )
        check_status(status)
        return output

    def _forward(self, function: Any, input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else _dense(bias)
        address = None if bias is None else bias.data_ptr()
        return self._product(function, input, describe(matrix), matrix.rows, address)

    def _product(
        self, function: Any, input: Tensor, weight: bytes, width: int, *bias: int | None
    ) -> Tensor:
        input, count, (*batch, depth) = _dense(input), input.numel(), input.shape
        output = input.new_empty(*batch, width)
        rows = ROWS.pack(input.data_ptr(), DTYPES[input.dtype], count // depth)
        check_status(function(self._runtime(count * width), weight, rows, *bias, output.data_ptr()))
        return output

    def _runtime(self, work: int) -> bytes:
        threads = torch.get_num_threads() if work >= _PARALLEL_FROM else 1
        return self._library.runtime(self._instruction_set, threads)


@lru_cache(maxsize=256)
def _plan(
    backend: NativeLinear, shape: torch.Size, depth: int, width: int, threads: int
) -> tuple[bytes, int, tuple[int, ...], tuple[int, ...]] | None:
    """The runtime for that many threads, the count of rows, and the output's shape and strides."""
    if not (shape and shape[-1] == depth and 0 < shape.numel() < MIN_ROWS_TO_ROUND * depth):
        return None
    size = (*shape[:-1], width)
    strides = tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))
    return backend._runtime(shape.numel() * width), shape.numel() // depth, size, strides


def _dense(tensor: Tensor) -> Tensor:
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def _rows(tensor: Tensor) -> bytes:
    """Return a BitleanRows."""
    return ROWS.pack(tensor.data_ptr(), DTYPES[tensor.dtype], tensor.numel() // tensor.shape[-1])
