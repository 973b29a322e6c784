"""Weights in the order in which the microkernels read them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bitlean.formats.floats import Array, aligned_zeros
from bitlean.formats.layouts import Layout, padded_width
from bitlean.formats.quantized import Quantized, Weight
from bitlean.native import abi
from bitlean.native.matrices import addresses_of, describe

_PLUS_128 = np.uint32(0x80808080)  # flips the sign bits of four codes
_SLAB = 2**26  # bytes
_LINE = 64


class Packed(NamedTuple):
    """Floats and int8 that are multiplied have the part "panels", and other floats "values"."""

    layout: Layout | None  # if it is quantized
    shape: tuple[int, ...]
    parts: dict[str, Array]
    pieces: int = 1  # equal runs of rows, each of which is multiplied alone

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def views(self) -> list[abi.Weight]:
        """Each piece, described to the library."""
        rows, columns = self.shape[0] // self.pieces, self.shape[1]
        addresses = addresses_of(self.parts)
        if self.layout and "panels" not in addresses:
            return [describe(self.layout, addresses, i * rows, rows) for i in range(self.pieces)]
        del addresses["panels"]
        views = []
        for index, panels in enumerate(self.parts["panels"]):
            if self.layout:
                view = describe(self.layout, addresses, 0, rows)
                # Each piece starts its own panels, so its other parts start at its first row too.
                view.scales += 4 * index * rows
                view.float_values = view.float_values and view.float_values + 4 * index * rows
                view.kind = abi.INT8_PANELS
            else:
                view = abi.Weight(
                    abi.FLOAT_PANELS + abi.DTYPES[panels.dtype.name], 0, rows, rows, columns, 1
                )
            view.codes = panels.ctypes.data
            views.append(view)
        return views

    def unpack(self) -> Weight:
        parts = dict(self.parts)
        if (panels := parts.pop("panels", None)) is None:
            return Quantized(self.layout, parts) if self.layout else parts["values"]
        lanes = panels.shape[2]
        by_piece = panels.swapaxes(2, 3).reshape(self.pieces, -1, lanes)
        rows = by_piece[:, : self.shape[0] // self.pieces].reshape(-1, lanes)
        if not self.layout:
            return np.ascontiguousarray(rows[:, : self.shape[1]])
        return Quantized(self.layout, parts | {"codes": (rows ^ _PLUS_128).ravel().view(np.int8)})


def as_values(array: Array) -> Packed:
    """For floats that are read, and not multiplied."""
    return Packed(None, array.shape, {"values": array})


def pack(weight: Weight, width: int, pieces: int = 1) -> Packed:
    """`width` is the rows of a panel."""
    if not isinstance(weight, Quantized):
        panels = _panels(weight, padded_width(weight.shape[1]), width, pieces)
        return Packed(None, weight.shape, {"panels": panels}, pieces)
    parts = dict(weight.parts)
    if weight.layout.scheme == "int8":
        quads = parts.pop("codes").view(np.uint32).reshape(weight.layout.rows, -1)
        parts["panels"] = _panels(quads, quads.shape[1], width, pieces)
        parts["panels"] ^= _PLUS_128
    return Packed(weight.layout, weight.shape, parts, pieces)


def _panels(rows: Array, lanes: int, width: int, pieces: int) -> Array:
    """From [row][lane] to [piece][panel][lane][row], with zeros after the last row and lane."""
    bits = rows.view(f"u{rows.itemsize}").reshape(
        pieces, -1, rows.shape[1]
    )  # NumPy copies these faster
    whole, rest = divmod(bits.shape[1], width)
    panels = np.zeros((pieces, whole + bool(rest), lanes, width), bits.dtype)
    by_row = panels.swapaxes(2, 3)[..., : rows.shape[1]]
    by_row[:, :whole] = bits[:, : whole * width].reshape(pieces, whole, width, rows.shape[1])
    if rest:
        by_row[:, whole, :rest] = bits[:, whole * width :]
    return panels.view(rows.dtype)


def copied(weights: Iterable[tuple[str, Packed]], slab: int = _SLAB) -> dict[str, Packed]:
    """In memory of their own, in slabs for many each.

    A GEMM's prefetching then runs on into the next weight, and NumPy asks for huge pages. Only what
    is taken becomes resident.
    """
    free, copies = aligned_zeros(0), {}
    for name, weight in weights:
        parts = {}
        for key, part in weight.parts.items():
            if len(free) < part.nbytes:
                free = aligned_zeros(max(part.nbytes, slab))
            parts[key] = free[: part.nbytes].view(part.dtype).reshape(part.shape)
            parts[key][...] = part
            free = free[part.nbytes + -part.nbytes % _LINE :]
        copies[name] = weight._replace(parts=parts)
        del weight, part  # before the next is made
    return copies
