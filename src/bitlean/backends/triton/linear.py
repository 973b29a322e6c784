"""Products with a quantized matrix on a CUDA device, for tensors that are not empty.

Unlike on a CPU, a rounded factor has one scale for a whole row, so that the tensor cores sum all of
it, and with many rows an e4m3 weight rounds its input to e4m3 too.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from bitlean.backends.matrix import MIN_ROWS_TO_ROUND, Matrix
from bitlean.backends.reference.rounded_products import balance
from bitlean.backends.triton import weight_kernels
from bitlean.backends.triton.elements import IS_INTERPRETED, as_elements, launch
from bitlean.backends.triton.products import (
    FloatColumns,
    Rounded,
    product,
    rotated,
    rounded,
)
from bitlean.formats.layouts import GROUP, PARTS, padded_width, rotation_for
from bitlean.numerics.nibble_weights import NibbleFormat
from bitlean.numerics.weight_format import Parts, WeightFormat

_FEW_ROWS = 4
_DECODED_AT_ONCE = 2**26  # weights
_KINDS = {
    "int8": "int8",
    "int8-weight": "int8",
    "int4": "int4",
    "nf4": "nibbles",
    "fp4": "nibbles",
    "fp8": "fp8",
    "fp8-e5m2": "fp8-e5m2",
}


def quantize(format: WeightFormat, weight: Tensor) -> Parts:
    """What is stored must have the same bytes on every device."""
    return format.quantize(weight)


def quantize_for_step(format: WeightFormat, weight: Tensor) -> Parts:
    """int8 without the bound on its norms, which only a CPU's sums need."""
    parts = format.empty_parts(weight.device, zeroed=False)
    if format.float_count:
        format.fill_float_columns(parts, weight)
    codes, scales = rounded(weight, format.rotation, parts.get("float_columns"), signs=format.signs)
    return parts | {"codes": codes.flatten(), "scales": scales}


@cache
def has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def linear(input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    format, rows = matrix.format, _rows(input)
    is_fp8 = format.scheme == "fp8" and len(rows) >= MIN_ROWS_TO_ROUND and has_fp8(input.device)
    if format.scheme == "int8" or is_fp8:
        output = _rounded_linear(rows, _stored_codes(matrix), format.rotation, matrix, bias)
    elif len(rows) <= _FEW_ROWS and (format.columns + format.padding) % GROUP == 0:
        output = _few_rows(rows, matrix, bias)
    else:
        with torch.autocast(input.device.type, enabled=False):
            pieces = [
                torch.nn.functional.linear(
                    rows, decode(piece, input.dtype), None if bias is None else bias[span]
                )
                for span, piece in _pieces(matrix)
            ]
        output = torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
    return output.view(*input.shape[:-1], matrix.rows)


def linear_backward(input: Tensor, matrix: Matrix) -> Tensor:
    rows = _rows(input)
    with torch.autocast(input.device.type, enabled=False):
        products = (rows[:, span] @ decode(piece, input.dtype) for span, piece in _pieces(matrix))
        output = next(products)
        for other in products:
            output = output.float() + other
    return output.to(input.dtype).view(*input.shape[:-1], matrix.format.columns)


def rounded_linear(input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    if matrix.format.scheme.startswith("int8"):
        weight, rotation = _stored_codes(matrix), matrix.format.rotation
    else:
        rotation = _rotation(matrix.format.columns)
        weight = rounded(
            decode(matrix, _scratch(input)), rotation, matrix.parts.get("float_columns")
        )
    output = _rounded_linear(_rows(input), weight, rotation, matrix, bias)
    return output.view(*input.shape[:-1], matrix.rows)


def rounded_backward(input: Tensor, matrix: Matrix) -> Tensor:
    return input_gradient(input, decode(matrix, _scratch(input)))


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    rotation = _rotation(len(weight))
    output = product(rounded(_rows(grad), rotation), rounded(weight.T, rotation), grad.dtype)
    return output.view(*grad.shape[:-1], weight.shape[1])


def weight_gradient(grad: Tensor, input: Matrix, dtype: torch.dtype) -> Tensor:
    rows, rotation = _rows(grad), _rotation(input.rows)
    peaks = torch.linalg.vector_norm(rows, float("inf"), dim=1).float()
    factors, scales = balance(peaks, input.parts["scales"])
    inputs = decode(input._replace(parts=input.parts | {"scales": scales}), _scratch(grad))
    return product(rounded(rows.T, rotation, factors=factors), rounded(inputs.T, rotation), dtype)


def decode(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    format, device = matrix.format, matrix.parts["codes"].device
    target = torch.empty((matrix.rows, format.columns), dtype=dtype, device=device)
    span, height = format.rotation if format.rotation > 1 else 128, 32
    launch(
        weight_kernels.decode_rows,
        cdiv(matrix.rows, height) * cdiv(format.columns + format.padding, span),
        device,
        *(*describe(matrix), as_elements(target)),
        KIND=_kind(format),
        WHOLE_GROUPS=format.columns % GROUP == 0,
        ROTATION=format.rotation,
        SIGNS=format.signs,
        HEIGHT=height,
        SPAN=span,
    )
    return target


def describe(matrix: Matrix) -> tuple[Any, ...]:
    """The first arguments of the kernels that read a weight."""
    format, parts, first_row, rows, _ = matrix
    block_shift = format.block.bit_length() - 1 if isinstance(format, NibbleFormat) else 0
    sizes = format.rows, format.columns, format.columns + format.padding
    return tuple(map(parts.get, PARTS)), first_row, rows, *sizes, block_shift, format.float_count


def _few_rows(rows: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    format, prepared = matrix.format, rows
    # Without a rotation, the codes of the float columns are zero.
    if format.rotation > 1 or format.padding:
        prepared = rotated(rows, format.rotation, format.signs, matrix.parts.get("float_columns"))
    output, height = rows.new_empty((len(rows), matrix.rows)), 64 if IS_INTERPRETED else 4
    launch(
        weight_kernels.multiply_few_rows,
        len(rows) * cdiv(matrix.rows, height),
        rows.device,
        *(*describe(matrix), as_elements(rows), as_elements(prepared), len(rows)),
        *(None if bias is None else as_elements(bias.contiguous()), as_elements(output)),
        KIND=_kind(format),
        HEIGHT=height,
        DEPTH=1024,
    )
    return output


def _rounded_linear(
    rows: Tensor, weight: Rounded, rotation: int, matrix: Matrix, bias: Tensor | None
) -> Tensor:
    numbers, floats = matrix.parts.get("float_columns"), None
    if numbers is not None:
        values = matrix.parts["float_values"].view(len(numbers), -1)
        floats = FloatColumns(rows, numbers, values.narrow(1, matrix.first_row, matrix.rows))
    kind = "int8" if weight.codes.dtype is torch.int8 else "fp8"
    return product(
        rounded(rows, rotation, numbers, kind=kind, signs=matrix.format.signs),
        weight,
        rows.dtype,
        bias,
        floats,
    )


def _stored_codes(matrix: Matrix) -> Rounded:
    codes = matrix.parts["codes"].view(matrix.format.rows, -1)
    codes = codes if codes.dtype is torch.int8 else codes.view(torch.float8_e4m3fn)
    span = slice(matrix.first_row, matrix.first_row + matrix.rows)
    return Rounded(codes[span], matrix.parts["scales"][span])


def _pieces(matrix: Matrix) -> list[tuple[slice, Matrix]]:
    step = max(_DECODED_AT_ONCE // matrix.format.columns, 1)
    return [
        (
            slice(first, first + step),
            matrix._replace(
                first_row=matrix.first_row + first, rows=min(step, matrix.rows - first)
            ),
        )
        for first in range(0, matrix.rows, step)
    ]


def _kind(format: WeightFormat) -> str:
    if format.scheme not in _KINDS:
        raise NotImplementedError(f"the GPU's kernels have no decoder for {format.scheme} weights")
    return _KINDS[format.scheme]


def _rotation(depth: int) -> int:
    return rotation_for(padded_width(depth))


def _scratch(like: Tensor) -> torch.dtype:
    """float16 lacks the range."""
    return torch.float32 if like.dtype is torch.float32 else torch.bfloat16


def _rows(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().reshape(-1, tensor.shape[-1]).contiguous()
