"""A quantized matrix, as the backends take it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bitlean.formats.layouts import tiles_of
from bitlean.numerics.weight_format import Parts, WeightFormat

# For fewer rows, rounding a weight anew takes longer than its product in float.
MIN_ROWS_TO_ROUND = 48

# Of an input and a bias. It gives None for a call that must take the usual way.
BoundLinear = Callable[[Tensor, Tensor | None], Tensor | None]


class Matrix(NamedTuple):
    """Some consecutive rows of it. Whoever makes one has checked the sizes of its parts."""

    format: WeightFormat
    parts: Parts
    first_row: int
    rows: int
    int8_matmuls: bool = False  # large products round both factors to int8, forward and backward

    @classmethod
    def whole(cls, format: WeightFormat, parts: Parts) -> "Matrix":
        return cls(format, parts, 0, format.rows)

    def row_numbers(self, rows: slice) -> Tensor:
        device = self.parts["codes"].device
        return torch.arange(rows.start, rows.stop, device=device) + self.first_row

    def decode(self, dtype: torch.dtype) -> Tensor:
        values = self.parts["codes"].new_empty((self.rows, self.format.columns), dtype=dtype)
        for tile in tiles_of(self.rows, self.format.columns, on_cpu=values.is_cpu):
            values[tile] = self.format.decode(self.parts, self.row_numbers(tile))
        return values
