"""Codes in groups of 32 that share a scale: int4, and GGUF's block types in the same layout.

A group's codes are `bits` planes of four bytes. The planes of 16 rows, a strip, lie side by side,
so that one vector holds four columns of many rows, as integer dot products take them.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bitlean.formats import group_rounding
from bitlean.formats.group_rounding import NONLINEAR
from bitlean.formats.int8_codes import GROUP
from bitlean.formats.weight_format import Parts, PartSizes, WeightFormat, tiles_of

STRIP = 16
NEST = 8  # the groups that share a scale, where each has codes for its own


class Layout(NamedTuple):
    """A weight is its group's scale times its code's value, plus any minimum."""

    bits: int
    least: int = 0  # the value of code 0, unless the values are NONLINEAR
    is_nonlinear: bool = False
    has_minimum: bool = False
    scale_codes: int = 0  # of a group. A second is for its minimum, or else for its second half.

    @property
    def values(self) -> tuple[int, ...]:
        linear = range(self.least, self.least + 2**self.bits)
        return NONLINEAR if self.is_nonlinear else tuple(linear)


LAYOUTS = {
    "int4": Layout(4, is_nonlinear=True),
    "q4_0": Layout(4, -8),
    "q4_1": Layout(4, has_minimum=True),
    "q5_0": Layout(5, -16),
    "q5_1": Layout(5, has_minimum=True),
    "q8_0": Layout(8, -128),
    "iq4_xs": Layout(4, is_nonlinear=True, scale_codes=1),
    "q4_k": Layout(4, has_minimum=True, scale_codes=2),
    "q5_k": Layout(5, has_minimum=True, scale_codes=2),
    "q6_k": Layout(6, -32, scale_codes=2),
}


@dataclass(frozen=True)
class GroupedFormat(WeightFormat):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotation > 1 or self.float_count:
            raise ValueError(f"{self.scheme} has no rotation and no float columns")
        if self.layout.scale_codes and self.columns % (NEST * GROUP):
            raise ValueError(f"{self.scheme} needs a multiple of {NEST * GROUP} columns")

    @classmethod
    def for_shape(cls, scheme: str, rows: int, columns: int) -> Self:
        return cls(scheme, rows, columns)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.scheme]

    def _row_shapes(self) -> dict[str, tuple[torch.dtype, int, int, int]]:
        """What a row has of each part. In a strip, the rows come before the last axis."""
        layout, groups = self.layout, (self.columns + self.padding) // GROUP
        scales = groups // NEST if layout.scale_codes else groups
        shapes = {
            "codes": (torch.uint8, groups, layout.bits, 4),
            "scales": (torch.float16, scales, 1 + layout.has_minimum, 1),
        }
        if layout.scale_codes:
            shapes["scale_codes"] = (torch.int8, groups, layout.scale_codes, 1)
        return shapes

    def code_sizes(self) -> PartSizes:
        rows = self.rows + -self.rows % STRIP
        return {
            name: (kind, rows * a * b * c) for name, (kind, a, b, c) in self._row_shapes().items()
        }

    def _strips(self, parts: Parts) -> Parts:
        shapes = self._row_shapes().items()
        return {name: parts[name].view(-1, a, b, STRIP, c) for name, (_, a, b, c) in shapes}

    def rows_of(self, parts: Parts, rows: Tensor) -> Parts:
        """Each part of the rows with these numbers, row by row."""
        strips, lanes = rows.long() // STRIP, rows.long() % STRIP
        return {name: part[strips, :, :, lanes] for name, part in self._strips(parts).items()}

    def put_rows(self, parts: Parts, first: int, by_row: Parts) -> None:
        """The counterpart, from the first row of a strip on."""
        for name, strips in self._strips(parts).items():
            _, a, b, _, c = strips.shape
            rows = by_row[name].reshape(-1, a, b, c).contiguous()
            if c == 4:  # moved as one
                strips, rows = strips.view(torch.int32), rows.view(torch.int32)
            if extra := -len(rows) % STRIP:
                rows = torch.cat([rows, rows.new_zeros(extra, *rows.shape[1:])])
            rows = rows.unflatten(0, (-1, STRIP)).permute(0, 2, 3, 1, 4)
            strips[first // STRIP : first // STRIP + len(rows)] = rows

    def fill_codes(self, parts: Parts, weight: Tensor) -> None:
        for tile in tiles_of(self.rows, self.columns, STRIP):
            groups = self.as_stored(parts, weight[tile]).view(-1, GROUP)
            by_row = group_rounding.ROUNDINGS[self.scheme](groups)
            by_row["codes"] = planes_of(by_row["codes"], self.layout.bits)
            self.put_rows(parts, tile.start, by_row)

    def decode_stored(self, parts: Parts, rows: Tensor) -> Tensor:
        layout, by_row = self.layout, self.rows_of(parts, rows)
        codes, scales = codes_of(by_row["codes"]), by_row["scales"].float()
        values: Tensor
        if layout.is_nonlinear:
            values = scales.new_tensor(NONLINEAR)[codes.int()]
        else:
            values = codes.float() + layout.least
        if layout.scale_codes:
            scales = scales.repeat_interleave(NEST, 1) * by_row["scale_codes"]
        if layout.has_minimum:
            return (values * scales[:, :, 0] + scales[:, :, 1]).flatten(1)
        return (values.view(*scales.shape[:3], GROUP // scales.shape[2]) * scales).flatten(1)


def planes_of(codes: Tensor, bits: int) -> Tensor:
    """From [..., 32] codes to [..., bits, 4] bytes."""
    quads: Tensor = codes.unflatten(-1, (8, 4))
    if bits == 8:
        return quads
    shifts = torch.arange(8, dtype=torch.uint8, device=codes.device)[:, None]
    high = (((quads >> b & 1) << shifts).sum(-2, True, dtype=torch.uint8) for b in range(4, bits))
    return torch.cat([quads[..., :4, :] & 15 | quads[..., 4:, :] << 4, *high], -2)


def codes_of(planes: Tensor) -> Tensor:
    if (bits := planes.shape[-2]) == 8:
        return planes.flatten(-2)
    shifts = torch.arange(8, dtype=torch.uint8, device=planes.device)[:, None]
    quads = torch.cat([planes[..., :4, :] & 15, planes[..., :4, :] >> 4], -2)
    for bit in range(4, bits):
        quads = quads | (planes[..., bit : bit + 1, :] >> shifts & 1) << bit
    return quads.flatten(-2)
