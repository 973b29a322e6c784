"""Weights packed as the microkernels read them, for an engine that owns its memory."""

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.cpu import abi
from bitlean.backends.cpu.linear import describe
from bitlean.backends.matrix import Matrix
from bitlean.backends.transformer import Weight, rows_in
from bitlean.formats.int8_codes import padded_width

_PLUS_128 = 0x80808080 - 2**32  # flips the sign bits of four codes
_LINE = 64


class PanelMemory:
    """Slabs for many weights each. A GEMM's prefetching then runs on into the next weight, and
    NumPy asks for huge pages. Only what is taken becomes resident."""

    def __init__(self, width: int, slab: int = 0) -> None:
        self.width, self._slab = width, slab
        self._free = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensor: Tensor) -> Tensor:
        if len(self._free) < tensor.nbytes + _LINE:
            size = max(tensor.nbytes + _LINE, self._slab)
            self._free = torch.from_numpy(np.empty(size, np.uint8))
        first = -self._free.data_ptr() % _LINE
        room, self._free = self._free[first:].tensor_split([tensor.nbytes])
        return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def pack(self, lanes: Tensor) -> Tensor:
        """From [row][lane] to [panel][lane][row], with zeros after the last row."""
        if len(lanes) % self.width:
            lanes = torch.nn.functional.pad(lanes, (0, 0, 0, -len(lanes) % self.width))
        return self.copy(lanes.reshape(-1, self.width, lanes.shape[1]).transpose(1, 2))


class PackedWeight:
    """Holds a copy, and nothing of the original. Only int8 and floats go into panels.

    `views` describe it to the library, in `pieces` equal runs of rows.
    """

    def __init__(self, weight: Weight, memory: PanelMemory, pieces: int = 1) -> None:
        self._matrix: Matrix | None = None
        self._panels: list[Tensor] = []
        self._rows = rows = rows_in(weight) // pieces
        if isinstance(weight, Tensor):
            self._columns = columns = weight.shape[1]
            weight = weight if weight.dtype in abi.DTYPES else weight.float()
            padded = torch.nn.functional.pad(weight, (0, padded_width(columns) - columns))
            self._panels = [memory.pack(piece) for piece in padded.split(rows)]
            kind = abi.FLOAT_PANELS + abi.DTYPES[weight.dtype]
            self.views = [
                abi.Weight(kind, 0, rows, rows, columns, 1, codes=panels.data_ptr())
                for panels in self._panels
            ]
            return

        parts = dict(weight.parts)
        if weight.format.scheme == "int8":
            quads = parts.pop("codes").view(torch.int32).view(weight.rows, -1)
            self._panels = [
                memory.pack(piece).bitwise_xor_(_PLUS_128) for piece in quads.split(rows)
            ]
        self._matrix = weight._replace(parts={n: memory.copy(part) for n, part in parts.items()})
        self.views = [
            describe(self._matrix._replace(first_row=i * rows, rows=rows)) for i in range(pieces)
        ]
        for view, panels in zip(self.views, self._panels, strict=False):
            # Each piece starts its own panels, so its other parts start at its first row too.
            view.scales += 4 * view.first_row
            view.float_values = view.float_values and view.float_values + 4 * view.first_row
            view.kind, view.first_row, view.codes = abi.INT8_PANELS, 0, panels.data_ptr()

    def unpack(self) -> Weight:
        if self._panels:
            rows = torch.cat([p.transpose(1, 2).flatten(0, 1)[: self._rows] for p in self._panels])
        if self._matrix is None:
            return rows[:, : self._columns].contiguous()
        # A view would take its whole slab into a pickle.
        parts = {name: part.clone() for name, part in self._matrix.parts.items()}
        if self._panels:
            parts["codes"] = (rows ^ _PLUS_128).flatten().view(torch.int8)
        return self._matrix._replace(parts=parts)
