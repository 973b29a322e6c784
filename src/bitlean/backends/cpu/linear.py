"""Products with a quantized matrix on the native kernels; the reference backend specifies them."""

import struct

import torch
from torch import Tensor

from bitlean.backends.cpu.library import DTYPES, Library, check_status
from bitlean.backends.matrix import Matrix
from bitlean.formats.int8_weights import Int8Format
from bitlean.formats.nibble_weights import NibbleFormat
from bitlean.formats.weight_format import Parts, WeightFormat

# As in api.h.
_KINDS = {"int8": 0, "int8-weight": 0, "nf4": 1, "fp4": 1, "fp8": 2, "fp8-e5m2": 3}
_PARTS = (
    *("codes", "scales", "float_columns", "float_values"),
    *("table", "scale_codes", "scale_table", "scale_offset"),
)
WEIGHT = struct.Struct(f"9q{len(_PARTS)}P")
ROWS = struct.Struct("Pqq")

# Smaller products take a few microseconds, too little to share out.
_PARALLEL_FROM = 65536


def describe(matrix: Matrix, kind: int | None = None) -> bytes:
    """Return a BitleanWeight. Make it anew for each call: torch may move a tensor's memory."""
    format, parts, first_row, rows = matrix
    run_norm = format.run_norm if type(format) is Int8Format else 0
    block_shift = format.block.bit_length() - 1 if type(format) is NibbleFormat else 0
    return WEIGHT.pack(
        *(kind or _KINDS[format.scheme], first_row, rows, format.rows, format.columns),
        *(format.rotation, run_norm, block_shift, format.float_count),
        *[parts[name].data_ptr() if name in parts else 0 for name in _PARTS],
    )


def has_kernel(format: WeightFormat) -> bool:
    return format.scheme in _KINDS


class NativeLinear:
    """Takes CPU tensors that are not empty, of the dtypes that the library knows."""

    def __init__(self, library: Library, instruction_set: str) -> None:
        self._library, self._instruction_set = library, instruction_set

    def encode(self, format: WeightFormat, weight: Tensor) -> Parts:
        if not isinstance(format, Int8Format):
            return format.encode(weight)
        parts, weight = format.parts_without_codes(weight), _dense(weight)
        rows = ROWS.pack(weight.data_ptr(), DTYPES[weight.dtype], format.rows)
        status = self._library.functions.bitlean_quantize_int8(
            self._runtime(weight.numel()), rows, describe(Matrix.whole(format, parts))
        )
        check_status(status)
        return parts

    def linear(self, input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        input, count = _dense(input), input.numel()
        bias = None if bias is None else _dense(bias)
        output = input.new_empty(*input.shape[:-1], matrix.rows)
        status = self._library.functions.bitlean_linear(
            self._runtime(count * matrix.rows),
            describe(matrix),
            ROWS.pack(input.data_ptr(), DTYPES[input.dtype], count // matrix.format.columns),
            None if bias is None else bias.data_ptr(),
            output.data_ptr(),
        )
        check_status(status)
        return output

    def linear_backward(self, input: Tensor, matrix: Matrix) -> Tensor:
        input, count = _dense(input), input.numel()
        output = input.new_empty((*input.shape[:-1], matrix.format.columns))
        status = self._library.functions.bitlean_linear_backward(
            self._runtime(count * matrix.format.columns),
            describe(matrix),
            ROWS.pack(input.data_ptr(), DTYPES[input.dtype], count // matrix.rows),
            output.data_ptr(),
        )
        check_status(status)
        return output

    def _runtime(self, work: int) -> bytes:
        threads = torch.get_num_threads() if work >= _PARALLEL_FROM else 1
        return self._library.runtime(self._instruction_set, threads)


def _dense(tensor: Tensor) -> Tensor:
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()
