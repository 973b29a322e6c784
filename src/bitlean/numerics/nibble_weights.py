"""NF4 and FP4: codes of four bits into a table, in blocks that share a scale.

Blocks run on from row to row, and nested scales are coded, as bitsandbytes has them, so that its
checkpoints keep their values and their size.
"""

import math
from functools import cache

import torch
from torch import Tensor

from bitlean.formats.layouts import NIBBLE_NEST, NibbleLayout, tiles_of
from bitlean.numerics.weight_format import Parts, WeightFormat

_FP4 = [0, 0.0625, 8, 12, 4, 6, 2, 3]
TABLES = {
    "nf4": [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
    "fp4": [sign * value / 12 for sign in (1, -1) for value in _FP4],
}
_CELLS = 4096


class NibbleFormat(NibbleLayout, WeightFormat):
    def fill_codes(self, parts: Parts, weight: Tensor) -> None:
        table = parts["table"].copy_(torch.tensor(TABLES[self.scheme]))
        cells = _codes_by_cell(self.scheme).to(weight.device)
        multiple = self.block // math.gcd(self.block, self.columns)
        tiles = tiles_of(self.rows, self.columns, multiple, weight.is_cpu)

        def blocks_of(tile: slice) -> Tensor:
            values = self.as_stored(parts, weight[tile]).flatten()
            return torch.nn.functional.pad(values, (0, -len(values) % self.block)).view(
                -1, self.block
            )

        self._store_scales(parts, torch.cat([_fit(blocks_of(t), table[cells]) for t in tiles]))
        # Codes are chosen last, for the scales as they were rounded.
        for tile in tiles:
            blocks, first = blocks_of(tile), tile.start * self.columns // self.block
            numbers = torch.arange(first, first + len(blocks), device=weight.device)
            codes = _look_up(cells.to(torch.uint8), blocks / self._scales(parts, numbers)[:, None])
            parts["codes"].view(-1, self.block // 2)[numbers] = codes[:, 0::2] << 4 | codes[:, 1::2]

    def _store_scales(self, parts: Parts, scales: Tensor) -> None:
        if not self.nested:
            parts["scales"][:] = scales
            return
        # Steps of 3%, which the choice of codes makes up for, reach down to 1/1800 of the greatest.
        table = parts["scale_table"]
        table[1:] = torch.tensor([1.03 ** (code - 255) for code in range(1, 256)])
        nests = torch.nn.functional.pad(scales, (0, -len(scales) % NIBBLE_NEST)).view(
            -1, NIBBLE_NEST
        )
        parts["scales"][:] = nests.amax(1)
        shares = (nests / parts["scales"][:, None]).nan_to_num(0.0).flatten()[: len(scales)]
        edges = (table[:-1] * table[1:]).sqrt()
        parts["scale_codes"][:] = torch.bucketize(shares, edges)

    def _scales(self, parts: Parts, blocks: Tensor) -> Tensor:
        if not self.nested:
            return parts["scales"][blocks]
        shares = parts["scale_table"][parts["scale_codes"][blocks].int()]
        return shares * parts["scales"][blocks // NIBBLE_NEST] + parts["scale_offset"]

    def decode_stored(self, parts: Parts, rows: Tensor) -> Tensor:
        # A piece is as long as can be without crossing a row or a block.
        length = math.gcd(self.columns, self.block)
        starts = torch.arange(0, self.columns, length, device=rows.device)
        places = (rows.long()[:, None] * self.columns + starts).flatten()
        if length == 1:
            codes = (parts["codes"][places // 2] >> 4 * (1 - places % 2) & 15)[:, None]
        else:
            pairs = parts["codes"].view(-1, length // 2).index_select(0, places // length)
            codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten(1)
        values = parts["table"].index_select(0, codes.int().flatten()).view(codes.shape)
        scales = self._scales(parts, places // self.block)
        return (values * scales[:, None]).view(len(rows), self.columns)


@cache
def _codes_by_cell(scheme: str) -> Tensor:
    """The nearest code to each of many cells from -1 to 1: a look-up is faster than a search."""
    centres = (torch.arange(_CELLS, device="cpu") + 0.5) * (2 / _CELLS) - 1
    return (centres[:, None] - centres.new_tensor(TABLES[scheme])).abs().argmin(1)


def _look_up(by_cell: Tensor, scaled: Tensor) -> Tensor:
    """Uses up `scaled`, where NaN stands for zero."""
    cells = scaled.nan_to_num_(0.0).add_(1).mul_(_CELLS / 2).clamp_(0, _CELLS - 1).int()
    return by_cell.index_select(0, cells.flatten()).view(cells.shape)


def _fit(blocks: Tensor, values_by_cell: Tensor) -> Tensor:
    """Each block's scale: its greatest magnitude, corrected by least squares."""
    peaks = blocks.abs().amax(1)
    scaled = blocks / peaks[:, None]
    rounded = _look_up(values_by_cell, scaled.clone())
    corrections = (scaled * rounded).sum(1) / rounded.square().sum(1)
    return (peaks * corrections.nan_to_num(0.0)).clamp(max=torch.finfo(torch.float32).max)
