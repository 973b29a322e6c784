"""Products with a quantized matrix, which is decoded a tile at a time."""

import torch
from torch import Tensor

from bitlean.backends.matrix import BoundLinear, Matrix
from bitlean.backends.reference.rounded_products import input_gradient as input_gradient
from bitlean.backends.reference.rounded_products import rounded_backward as rounded_backward
from bitlean.backends.reference.rounded_products import rounded_linear as rounded_linear
from bitlean.backends.reference.rounded_products import weight_gradient as weight_gradient
from bitlean.formats.layouts import tiles_of
from bitlean.numerics.grouped_weights import GroupedFormat
from bitlean.numerics.int8_codes import round_groups, round_inputs, round_rows
from bitlean.numerics.int8_weights import Int8Format
from bitlean.numerics.weight_format import Parts, WeightFormat


def quantize(format: WeightFormat, weight: Tensor) -> Parts:
    return format.quantize(weight)


quantize_for_step = quantize


def linear(input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    """Return input * matrix^T + bias, summed in float32."""
    format, parts = matrix.format, matrix.parts
    rows = input.reshape(-1, format.columns).float()
    output = rows.new_zeros(len(rows), matrix.rows)
    with torch.autocast(input.device.type, enabled=False):
        if format.float_count:
            values = format.float_values(parts, matrix.row_numbers(slice(0, matrix.rows)))
            output += rows[:, parts["float_columns"]] @ values.T
        rows = format.as_stored(parts, rows)
        if isinstance(format, Int8Format) and format.run_norm:
            rows = round_rows(rows) if format.signs else round_inputs(rows, format.run_norm)
        if isinstance(format, GroupedFormat):
            rows = round_groups(rows, format.group_type.bits)
        for tile in tiles_of(matrix.rows, format.columns, on_cpu=input.is_cpu):
            output[:, tile] += rows @ format.decode_stored(parts, matrix.row_numbers(tile)).T
    if bias is not None:
        output += bias
    return output.to(input.dtype).view(*input.shape[:-1], matrix.rows)


def bound_linear(matrix: Matrix) -> BoundLinear:
    """No call is short here."""
    return lambda input, bias: None


def linear_backward(input: Tensor, matrix: Matrix) -> Tensor:
    """Return input * matrix."""
    format, rows = matrix.format, input.reshape(-1, matrix.rows).float()
    output = rows.new_zeros(len(rows), format.columns)
    with torch.autocast(input.device.type, enabled=False):
        for tile in tiles_of(matrix.rows, format.columns, on_cpu=input.is_cpu):
            output.addmm_(rows[:, tile], format.decode(matrix.parts, matrix.row_numbers(tile)))
    return output.to(input.dtype).view(*input.shape[:-1], format.columns)
