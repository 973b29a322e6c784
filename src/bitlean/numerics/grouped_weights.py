"""Codes in groups of 32 that share a scale: int4, and GGUF's block types in the same layout.

A group's codes are `bits` planes of four bytes. The planes of 16 rows, a strip, lie side by side,
so that one vector holds four columns of many rows, as integer dot products take them.
"""

import torch
from torch import Tensor

from bitlean.formats.layouts import GROUP, GROUP_NEST, STRIP, GroupedLayout, tiles_of
from bitlean.numerics import group_rounding
from bitlean.numerics.weight_format import Parts, WeightFormat


class GroupedFormat(GroupedLayout, WeightFormat):
    def _strips(self, parts: Parts) -> Parts:
        shapes = self.row_shapes().items()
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

    def fill_codes(self, parts: Parts, weight: Tensor, importance: Tensor | None = None) -> None:
        """`importance` is for int4: what an error in each of the padded columns costs."""
        for tile in tiles_of(self.rows, self.columns, STRIP, weight.is_cpu):
            groups = self.as_stored(parts, weight[tile]).view(-1, GROUP)
            if importance is None:
                by_row = group_rounding.ROUNDINGS[self.scheme](groups)
            else:
                factors = importance.repeat(len(weight[tile])).view(-1, GROUP)
                by_row = group_rounding.searched_int4(groups, factors)
            by_row["codes"] = planes_of(by_row["codes"], self.group_type.bits)
            self.put_rows(parts, tile.start, by_row)

    def decode_stored(self, parts: Parts, rows: Tensor) -> Tensor:
        kind, by_row = self.group_type, self.rows_of(parts, rows)
        codes, scales = codes_of(by_row["codes"]), by_row["scales"].float()
        values = scales.new_tensor(kind.values)[codes.int()]
        if kind.scale_codes:
            common = scales.repeat_interleave(GROUP_NEST, 1)
            scales = common * by_row["scale_codes"].view(
                *common.shape[:3], kind.scale_codes // common.shape[2]
            )
        # By now `scales` is [row, group, scale or minimum, half].
        terms = (
            values.view(*scales.shape[:2], scales.shape[3], GROUP // scales.shape[3])
            * scales[:, :, 0, :, None]
        )
        return (terms + scales[:, :, 1, :, None] if kind.has_minimum else terms).flatten(1)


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
    low = 4 if bits >= 4 else 2  # so many planes have so many low bits of each code
    fields = [planes[..., :low, :] >> shift & 2**low - 1 for shift in range(0, 8, low)]
    quads = torch.cat(fields, -2)
    for bit in range(low, bits):
        quads = quads | (planes[..., bit : bit + 1, :] >> shifts & 1) << bit
    return quads.flatten(-2)
