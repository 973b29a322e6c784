"""Rows of 8-bit floats, each with a scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitlean.formats.weight_format import Parts, PartSizes, WeightFormat, tiles_of

FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8-e5m2": torch.float8_e5m2}


def saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to fp8, where torch's own cast may turn large values into NaN or infinity."""
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


@dataclass(frozen=True)
class Fp8Format(WeightFormat):
    # The codes are held as bytes, which nothing mistakes for floats to be cast.
    def code_sizes(self) -> PartSizes:
        return {
            "codes": (torch.uint8, self.rows * (self.columns + self.padding)),
            "scales": (torch.float32, self.rows),
        }

    def fill_codes(self, parts: Parts, weight: Tensor) -> None:
        dtype = FP8_DTYPES[self.scheme]
        for tile in tiles_of(self.rows, self.columns):
            values = self.as_stored(parts, weight[tile])
            scales = values.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
            codes = saturate(torch.where(scales > 0, values / scales, 0.0), dtype)
            parts["codes"].view(self.rows, -1)[tile] = codes.view(torch.uint8)
            parts["scales"][tile] = scales.flatten()

    def decode_stored(self, parts: Parts, rows: Tensor) -> Tensor:
        codes = parts["codes"].view(self.rows, -1).index_select(0, rows)
        return codes.view(FP8_DTYPES[self.scheme]).float() * parts["scales"][rows, None]
