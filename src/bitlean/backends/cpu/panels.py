"""Weights laid out as the tiles read them, for an engine that owns its memory."""

import torch
from torch import Tensor

from bitlean.backends.cpu.linear import WEIGHT, describe
from bitlean.backends.encoder import Weight
from bitlean.backends.matrix import Matrix
from bitlean.formats.int8_codes import GROUP

_INT8_PANELS, _FLOAT_PANELS = 4, 5  # as in api.h
_PLUS_128 = 0x80808080 - 2**32  # flips the sign bits of four codes


class PackedWeight:
    """Holds a copy, and nothing of the original. Weight-only formats stay as they are stored."""

    def __init__(self, weight: Weight, panel_width: int) -> None:
        self._matrix: Matrix | None = None
        self._panels: Tensor | None = None
        if isinstance(weight, Tensor):
            self._shape = rows, columns = weight.shape
            padded = torch.nn.functional.pad(weight.float(), (0, -columns % GROUP))
            self._panels = _to_panels(padded, panel_width)
            fields = (_FLOAT_PANELS, 0, rows, rows, columns, 1, 0, 0, 0, self._panels.data_ptr())
            self.description = WEIGHT.pack(*fields, *[0] * 7)
            return
        parts = dict(weight.parts)
        if weight.format.scheme == "int8":
            quads = parts.pop("codes").view(torch.int32).view(weight.rows, -1)
            self._panels = _to_panels(quads, panel_width).bitwise_xor_(_PLUS_128)
        parts = {name: part.clone() for name, part in parts.items()}
        self._matrix = weight._replace(parts=parts)
        if self._panels is None:
            self.description = describe(self._matrix)
        else:
            packed = weight._replace(parts=parts | {"codes": self._panels})
            self.description = describe(packed, _INT8_PANELS)

    def unpack(self) -> Weight:
        if self._panels is None:
            assert self._matrix is not None
            return self._matrix
        rows = self._panels.transpose(1, 2).flatten(0, 1)
        if self._matrix is None:
            return rows[: self._shape[0], : self._shape[1]].contiguous()
        codes = (rows[: self._matrix.rows] ^ _PLUS_128).flatten().view(torch.int8)
        return self._matrix._replace(parts=self._matrix.parts | {"codes": codes})


def _to_panels(matrix: Tensor, width: int) -> Tensor:
    if len(matrix) % width:
        matrix = torch.nn.functional.pad(matrix, (0, 0, 0, -len(matrix) % width))
    by_panel = matrix.reshape(-1, width, matrix.shape[1]).transpose(1, 2)
    return by_panel.clone(memory_format=torch.contiguous_format)
