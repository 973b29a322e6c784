"""Rotated int8 rows, each with a scale."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from bitlean.formats import int8_codes
from bitlean.formats.rotation import rotation_for
from bitlean.formats.weight_format import Parts, PartSizes, WeightFormat, tiles_of


def check_threshold(threshold: float) -> None:
    if not (threshold >= 0 and math.isfinite(threshold)):
        raise ValueError(f"threshold must be 0 (off) or positive, not {threshold}")


@dataclass(frozen=True)
class Int8Format(WeightFormat):
    run_norm: int = 0  # the codes' bound (see int8_codes) if inputs are int8 too, else 0
    threshold: float = 0.0  # input columns that reach it are not rounded; 0 is off

    def __post_init__(self) -> None:
        super().__post_init__()
        check_threshold(self.threshold)
        has_bound = int8_codes.WEIGHT_RUN_NORM <= self.run_norm <= int8_codes.MAX_RUN_NORM
        if not (has_bound if self.scheme == "int8" else self.run_norm == 0):
            raise ValueError(f"a run norm of {self.run_norm} does not fit {self.scheme}")

    @classmethod
    def for_shape(cls, scheme: str, rows: int, columns: int) -> Self:
        plain = super().for_shape("int8-weight", rows, columns)
        run_norm = int8_codes.WEIGHT_RUN_NORM if scheme == "int8" else 0
        rotation = rotation_for(columns + plain.padding)
        return replace(plain, scheme=scheme, rotation=rotation, run_norm=run_norm)

    def with_float_inputs(self) -> Self:
        return replace(self, scheme="int8-weight", run_norm=0, threshold=0.0)

    def code_sizes(self) -> PartSizes:
        return {
            "codes": (torch.int8, self.rows * (self.columns + self.padding)),
            "scales": (torch.float32, self.rows),
        }

    def fill_codes(self, parts: Parts, weight: Tensor) -> None:
        for tile in tiles_of(self.rows, self.columns):
            values = self.as_stored(parts, weight[tile])
            codes, scales = int8_codes.quantize(values, self.run_norm or math.inf)
            parts["codes"].view(self.rows, -1)[tile] = codes
            parts["scales"][tile] = scales.flatten()

    def decode_stored(self, parts: Parts, rows: Tensor) -> Tensor:
        codes = parts["codes"].view(self.rows, -1).index_select(0, rows)
        return codes * parts["scales"][rows, None]
