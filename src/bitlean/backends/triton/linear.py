"""Products with a quantized matrix on a CUDA device, for tensors that are not empty.

Unlike on a CPU, a rounded factor has one scale for a whole row, so that the tensor cores sum all of
it, and with many rows an e4m3 weight rounds its input to e4m3 too.
"""

from functools import cache

import torch
from torch import Tensor

from bitlean.backends.matrix import MIN_ROWS_TO_ROUND, BoundLinear, Matrix
from bitlean.backends.reference.rounded_products import balance
from bitlean.backends.triton.products import FloatColumns, product
from bitlean.backends.triton.rounding import Rounded, rounded
from bitlean.backends.triton.weights import FewRowsProduct, decode
from bitlean.formats.layouts import GROUP, padded_width, rotation_for
from bitlean.numerics.weight_format import Parts, WeightFormat

_FEW_ROWS = 64  # each 32 decode the weight anew
_DECODED_AT_ONCE = 2**26  # weights
_SHAPES_KEPT = 8


def quantize(format: WeightFormat, weight: Tensor) -> Parts:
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


def _rounds_input(format: WeightFormat, count: int, device: torch.device) -> bool:
    is_fp8 = format.scheme == "fp8" and has_fp8(device)
    return count >= MIN_ROWS_TO_ROUND and (format.scheme == "int8" or is_fp8)


def _is_few(format: WeightFormat, count: int, device: torch.device) -> bool:
    has_whole_groups = (format.columns + format.padding) % GROUP == 0
    return 0 < count <= _FEW_ROWS and has_whole_groups and not _rounds_input(format, count, device)


def bound_linear(matrix: Matrix) -> BoundLinear:
    """`linear` for a dense input and bias. None unless a few rows that fit."""
    format, device = matrix.format, matrix.parts["codes"].device
    products: dict[object, FewRowsProduct] = {}

    def call(input: Tensor, bias: Tensor | None) -> Tensor | None:
        if input.data_ptr() % 16:
            return None
        if not (few_rows := products.get(key := (input.shape, input.dtype, bias is None))):
            count = input.numel() // format.columns
            if input.shape[-1:] != (format.columns,) or not _is_few(format, count, device):
                return None
            if len(products) == _SHAPES_KEPT:
                products.clear()
            few_rows = products[key] = FewRowsProduct(matrix, input)
        return few_rows(input, bias)

    return call


def linear(input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    format, rows = matrix.format, _rows(input)
    if _is_few(format, len(rows), input.device):
        output = FewRowsProduct(matrix, rows)(rows, None if bias is None else bias.contiguous())
    elif _rounds_input(format, len(rows), input.device):
        output = _rounded_linear(rows, _stored_codes(matrix), format.rotation, matrix, bias)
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


def _rounded_linear(
    rows: Tensor, weight: Rounded, rotation: int, matrix: Matrix, bias: Tensor | None
) -> Tensor:
    numbers, floats = matrix.parts.get("float_columns"), None
    if numbers is not None:
        values = matrix.parts["float_values"].view(len(numbers), -1)
        floats = FloatColumns(rows, numbers, values.narrow(1, matrix.first_row, matrix.rows))
    return product(
        rounded(rows, rotation, numbers, code=weight.codes.dtype, signs=matrix.format.signs),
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


def _rotation(depth: int) -> int:
    return rotation_for(padded_width(depth))


def _scratch(like: Tensor) -> torch.dtype:
    """float16 lacks the range."""
    return torch.float32 if like.dtype is torch.float32 else torch.bfloat16


def _rows(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().reshape(-1, tensor.shape[-1]).contiguous()
