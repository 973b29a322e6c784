"""Launching the kernels that read a quantized weight."""

import math
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.backends.triton.decoding_kernel import decode_rows
from bitlean.backends.triton.few_rows_kernel import multiply_few_rows
from bitlean.backends.triton.launching import Launcher, cdiv, launch, power_of_two_from
from bitlean.backends.triton.rounding import rounder
from bitlean.formats.layouts import GROUP, PARTS, STRIP
from bitlean.numerics.nibble_weights import NibbleFormat
from bitlean.numerics.weight_format import WeightFormat

_KINDS = {
    "int8": "int8",
    "int8-weight": "int8",
    "int4": "int4",
    "nf4": "nibbles",
    "fp4": "nibbles",
    "fp8": "fp8",
    "fp8-e5m2": "fp8-e5m2",
}


def decode(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    format, device = matrix.format, matrix.parts["codes"].device
    target = torch.empty((matrix.rows, format.columns), dtype=dtype, device=device)
    tile = {"HEIGHT": 16, "SPAN": 256, "TILES": 2}
    if format.rotation > 1:  # whose matrix takes as long to make as a tile takes to decode
        tile = {"HEIGHT": 64, "SPAN": 128, "TILES": 8}
    launch(
        decode_rows,
        _tiles_down(matrix, tile["HEIGHT"] * tile["TILES"])
        * cdiv(format.columns + format.padding, tile["SPAN"]),
        device,
        *(target, *describe(matrix)),
        KIND=_kind(format),
        WHOLE_GROUPS=format.columns % GROUP == 0,
        ROTATION=format.rotation,
        SIGNS=format.signs,
        **tile,
    )
    return target


class FewRowsProduct:
    """For contiguous, aligned inputs of one shape and dtype, either all with a bias or none."""

    def __init__(self, matrix: Matrix, input: Tensor) -> None:
        format, count = matrix.format, input.numel() // input.shape[-1]
        self._shape, self._prepare = (*input.shape[:-1], matrix.rows), None
        self._prepared_shape = count, format.columns + format.padding
        # Without a rotation, the codes of the float columns are zero.
        if format.rotation > 1 or format.padding:
            numbers = matrix.parts.get("float_columns")
            rows = input.view(count, -1)
            self._prepare = rounder(rows, format.rotation, format.signs, numbers, whole_rows=False)
        tile = _few_rows_tile(format, count, input.dtype)
        self._multiply = Launcher(
            multiply_few_rows,
            cdiv(count, tile["TOKENS"]) * _tiles_down(matrix, tile["HEIGHT"]),
            input.device,
            *(count, *describe(matrix)),
            KIND=_kind(format),
            **tile,
        )

    def __call__(self, input: Tensor, bias: Tensor | None) -> Tensor:
        prepared, output = input, input.new_empty(self._shape)
        if self._prepare:
            self._prepare(
                input, prepared := input.new_empty(self._prepared_shape), None, None, None
            )
        self._multiply(input, prepared, bias, output)
        return output


def _few_rows_tile(format: WeightFormat, count: int, dtype: torch.dtype) -> dict[str, int]:
    depth = 64
    if isinstance(format, NibbleFormat):
        depth = math.gcd(depth, format.block, format.columns)
    elif format.scheme == "int4" or (format.columns + format.padding) % depth:
        depth = GROUP
    tokens = 1 if count == 1 else min(max(power_of_two_from(count), 8), 32)
    # The more tokens, the more weight rows must share the reading of their bytes.
    height, span, warps = (16, 1024, 8) if tokens <= 8 else (32, 256, 4)
    if dtype is torch.float32:  # which passes through shared memory
        span = min(span // 2, 256)
    runs = span // depth
    return {
        "TOKENS": tokens,
        "HEIGHT": height,
        "RUNS": runs,
        "DEPTH": depth,
        "num_warps": min(runs, warps),
    }


def describe(matrix: Matrix) -> tuple[Any, ...]:
    """The last arguments of the kernels that read a weight."""
    format, parts, first_row, rows, _ = matrix
    block_shift = format.block.bit_length() - 1 if isinstance(format, NibbleFormat) else 0
    sizes = format.rows, format.columns, format.columns + format.padding
    return tuple(map(parts.get, PARTS)), first_row, rows, *sizes, block_shift, format.float_count


def _tiles_down(matrix: Matrix, height: int) -> int:
    """They start with a strip."""
    return cdiv(matrix.first_row % STRIP + matrix.rows, height)


def _kind(format: WeightFormat) -> str:
    if format.scheme not in _KINDS:
        raise NotImplementedError(f"the GPU's kernels have no decoder for {format.scheme} weights")
    return _KINDS[format.scheme]
