"""Rows of 8-bit floats, each with a scale."""

import torch
from torch import Tensor

from bitlean.formats.layouts import Fp8Layout, tiles_of
from bitlean.numerics.weight_format import Parts, WeightFormat

FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8-e5m2": torch.float8_e5m2}


def saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to fp8, where torch's own cast may turn large values into NaN or infinity."""
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


class Fp8Format(Fp8Layout, WeightFormat):
    def fill_codes(self, parts: Parts, weight: Tensor) -> None:
        dtype = FP8_DTYPES[self.scheme]
        for tile in tiles_of(self.rows, self.columns, on_cpu=weight.is_cpu):
            values = self.as_stored(parts, weight[tile])
            scales = values.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
            codes = saturate(torch.where(scales > 0, values / scales, 0.0), dtype)
            parts["codes"].view(self.rows, -1)[tile] = codes.view(torch.uint8)
            parts["scales"][tile] = scales.flatten()

    def decode_stored(self, parts: Parts, rows: Tensor) -> Tensor:
        codes = parts["codes"].view(self.rows, -1).index_select(0, rows)
        return codes.view(FP8_DTYPES[self.scheme]).float() * parts["scales"][rows, None]
