"""The block-diagonal Hadamard rotation, which spreads each outlier over its block."""

import torch
from torch import Tensor

_SIGNS = [(-1) ** (place & place >> 1).bit_count() for place in range(128)]


def with_signs(values: Tensor) -> Tensor:
    """Negate columns as the Rudin-Shapiro sequence says, anew in each 128. It is its own inverse.

    A rotation then spreads a block's mean evenly, where alone it would pile it into one element.
    """
    return (
        values * values.new_tensor(_SIGNS).repeat(-(-values.shape[-1] // 128))[: values.shape[-1]]
    )


def rotate(values: Tensor, size: int) -> Tensor:
    """Rotate each `size` elements of the last dimension. It is its own inverse.

    Sums and differences in a fixed order, unlike a matrix product, have the same bits everywhere.
    """
    if size == 1:
        return values
    rotated = values
    for stage in range(size.bit_length() - 1):
        first, second = rotated.reshape(values.numel() >> stage + 1, 2, 1 << stage).unbind(1)
        rotated = torch.stack([first + second, first - second], dim=1)
    return rotated.view(values.shape).mul(size**-0.5)
