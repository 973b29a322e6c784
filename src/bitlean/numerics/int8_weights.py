"""Rotated int8 rows, each with a scale."""

import math

from torch import Tensor

from bitlean.formats.layouts import Int8Layout, tiles_of
from bitlean.numerics import int8_codes
from bitlean.numerics.weight_format import Parts, WeightFormat


class Int8Format(Int8Layout, WeightFormat):
    def fill_codes(self, parts: Parts, weight: Tensor) -> None:
        for tile in tiles_of(self.rows, self.columns, on_cpu=weight.is_cpu):
            values = self.as_stored(parts, weight[tile])
            codes, scales = int8_codes.quantize(values, self.run_norm or math.inf)
            parts["codes"].view(self.rows, -1)[tile] = codes
            parts["scales"][tile] = scales.flatten()

    def decode_stored(self, parts: Parts, rows: Tensor) -> Tensor:
        codes = parts["codes"].view(self.rows, -1).index_select(0, rows)
        return codes * parts["scales"][rows, None]
