"""The products of training, which round both factors to int8 along the dimension that is summed.

Each factor is rotated along it, and has a scale for every 128 values. Sums are in float32.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlean.backends.matrix import Matrix
from bitlean.formats.layouts import GROUP, WEIGHT_RUN_NORM, rotation_for, tiles_of
from bitlean.numerics.int8_codes import round_blocks
from bitlean.numerics.rotation import rotate
from bitlean.numerics.rounding import bits_of, from_bits


def rounded_linear(input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    """Return input * matrix^T + bias. The float columns are not rounded."""
    format, parts = matrix.format, matrix.parts
    rows = input.reshape(-1, format.columns).float()
    output = _product(format.as_stored(parts, rows), _stored(matrix), format.rotation == 1)
    if format.float_count:
        output += _exact(rows[:, parts["float_columns"]], _float_values(matrix))
    if bias is not None:
        output += bias
    return output.to(input.dtype).view(*input.shape[:-1], matrix.rows)


def rounded_backward(input: Tensor, matrix: Matrix) -> Tensor:
    """Return input * matrix."""
    format, rows = matrix.format, input.reshape(-1, matrix.rows).float()
    output = format.from_stored(_product(rows, _stored(matrix).T))
    if format.float_count:
        output[:, matrix.parts["float_columns"]] = _exact(rows, _float_values(matrix).T)
    return output.to(input.dtype).contiguous().view(*input.shape[:-1], format.columns)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """Return grad * weight, for a weight in float."""
    output = _product(grad.reshape(-1, len(weight)).float(), weight.float().T)
    return output.to(grad.dtype).view(*grad.shape[:-1], weight.shape[1])


def weight_gradient(grad: Tensor, input: Matrix, dtype: torch.dtype) -> Tensor:
    """Return grad^T * input, where the input is int8 with a row for each token."""
    format, rows = input.format, grad.reshape(input.rows, -1).float()
    of_grad, scales = balance(rows.abs().amax(1), input.parts["scales"])
    balanced = input._replace(parts=input.parts | {"scales": scales})
    output = _product((rows * of_grad[:, None]).T, _stored(balanced).T)
    return format.from_stored(output).to(dtype).contiguous()


def balance(grad_peaks: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return a factor for each token's gradient, and its input's scale divided by that.

    The rotation mixes tokens, so one with a huge input and a tiny gradient would spread its input's
    rounding error over those whose gradients count. Powers of two make both alike in size.
    """
    gaps = (bits_of(scales.abs()) >> 23) - (bits_of(grad_peaks.abs()) >> 23)
    shifts = (gaps >> 1).clamp(-126, 126)
    of_grad = from_bits(127 + shifts << 23) * (scales != 0)
    return of_grad, scales * (from_bits(127 - shifts << 23) * (grad_peaks != 0))


def _stored(matrix: Matrix) -> Tensor:
    return matrix.format.decode_stored(matrix.parts, matrix.row_numbers(slice(0, matrix.rows)))


def _float_values(matrix: Matrix) -> Tensor:
    return matrix.format.float_values(matrix.parts, matrix.row_numbers(slice(0, matrix.rows)))


def _exact(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right.T


def _product(left: Tensor, right: Tensor, needs_rotation: bool = True) -> Tensor:
    """Return left * right^T."""

    def rounded(rows: Tensor, limit_pairs: bool) -> Tensor:
        rows = pad(rows, (0, -rows.shape[1] % GROUP)).contiguous()
        rows = rotate(rows, rotation_for(rows.shape[1]) if needs_rotation else 1)
        return round_blocks(rows, WEIGHT_RUN_NORM, limit_pairs)

    left = rounded(left, True)
    return torch.cat([_exact(left, rounded(right[t], False)) for t in tiles_of(*right.shape)], 1)
