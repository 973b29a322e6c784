"""Weights packed as the microkernels read them, for an engine that owns its memory."""

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.cpu import abi
from bitlean.backends.cpu.linear import describe
from bitlean.backends.matrix import Matrix
from bitlean.backends.transformer import Weight
from bitlean.formats.int8_codes import padded_width

_PLUS_128 = 0x80808080 - 2**32  # flips the sign bits of four codes
_LINE = 64


class PanelMemory:
    """One buffer for many weights. A GEMM's prefetching then runs on into the next weight, and
    NumPy asks for huge pages. Only what is taken becomes resident."""

    def __init__(self, weights: list[Weight], width: int) -> None:
        self.width = width
        # Each may be in two halves, with a last panel each.
        size = sum(
            (rows + 2 * width) * lanes * 4 + 2 * _LINE for rows, lanes in map(_lanes, weights)
        )
        self._bytes = torch.from_numpy(np.empty(size + _LINE, np.uint8))
        self._used = 0

    def pack(self, lanes: Tensor) -> Tensor:
        """From [row][lane] to [panel][lane][row], with zeros after the last row."""
        if len(lanes) % self.width:
            lanes = torch.nn.functional.pad(lanes, (0, 0, 0, -len(lanes) % self.width))
        first = self._used + -(self._bytes.data_ptr() + self._used) % _LINE
        self._used = first + lanes.nbytes
        by_panel = lanes.reshape(-1, self.width, lanes.shape[1]).transpose(1, 2)
        return (
            self._bytes[first : self._used].view(lanes.dtype).view(by_panel.shape).copy_(by_panel)
        )


def _lanes(weight: Weight) -> tuple[int, int]:
    """Its rows, and the lanes of four bytes in each. It has none unless it goes into panels."""
    if isinstance(weight, Tensor):
        return len(weight), padded_width(weight.shape[1])
    return weight.rows, padded_width(weight.format.columns) // 4 * (weight.format.scheme == "int8")


class PackedWeight:
    """Holds a copy, and nothing of the original. Weight-only formats stay as they are stored.

    `views` describe it to the library, in `pieces` equal runs of rows.
    """

    def __init__(self, weight: Weight, memory: PanelMemory, pieces: int = 1) -> None:
        self._matrix: Matrix | None = None
        self._panels: list[Tensor] = []
        self._rows = rows = _lanes(weight)[0] // pieces
        if isinstance(weight, Tensor):
            self._columns = columns = weight.shape[1]
            padded = torch.nn.functional.pad(weight.float(), (0, padded_width(columns) - columns))
            self._panels = [memory.pack(piece) for piece in padded.split(rows)]
            self.views = [
                abi.Weight(abi.FLOAT_PANELS, 0, rows, rows, columns, 1, codes=panels.data_ptr())
                for panels in self._panels
            ]
            return

        parts = dict(weight.parts)
        if weight.format.scheme == "int8":
            quads = parts.pop("codes").view(torch.int32).view(weight.rows, -1)
            self._panels = [
                memory.pack(piece).bitwise_xor_(_PLUS_128) for piece in quads.split(rows)
            ]
        self._matrix = weight._replace(parts={name: part.clone() for name, part in parts.items()})
        self.views = [
            describe(self._matrix._replace(first_row=i * rows, rows=rows)) for i in range(pieces)
        ]
        for view, panels in zip(self.views, self._panels, strict=False):
            # Each piece starts its own panels, so its other parts start at its first row too.
            view.scales += 4 * view.first_row
            view.float_values = view.float_values and view.float_values + 4 * view.first_row
            view.kind, view.first_row, view.codes = abi.INT8_PANELS, 0, panels.data_ptr()

    def unpack(self) -> Weight:
        if not self._panels:
            assert self._matrix is not None
            return self._matrix
        rows = torch.cat([p.transpose(1, 2).flatten(0, 1)[: self._rows] for p in self._panels])
        if self._matrix is None:
            return rows[:, : self._columns].contiguous()
        codes = (rows ^ _PLUS_128).flatten().view(torch.int8)
        return self._matrix._replace(parts=self._matrix.parts | {"codes": codes})
