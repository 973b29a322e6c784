"""What all formats of a weight matrix share. docs/formats.md gives the layouts."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from bitlean.formats.layouts import Layout
from bitlean.numerics.rotation import rotate, with_signs

Parts = dict[str, Tensor]
PartSizes = dict[str, tuple[torch.dtype, int]]


class WeightFormat(Layout, ABC):
    """A layout, with the ways into it and out of it."""

    @abstractmethod
    def fill_codes(self, parts: Parts, weight: Tensor) -> None: ...

    @abstractmethod
    def decode_stored(self, parts: Parts, rows: Tensor) -> Tensor:
        """Return the stored rows with these numbers, in float32."""

    def part_sizes(self) -> PartSizes:
        sizes = self.array_sizes().items()
        return {name: (getattr(torch, dtype), size) for name, (dtype, size) in sizes}

    def empty_parts(self, device: torch.device, zeroed: bool = True) -> Parts:
        make = torch.zeros if zeroed else torch.empty
        return {
            name: make(size, dtype=dtype, device=device)
            for name, (dtype, size) in self.part_sizes().items()
        }

    def fill_float_columns(self, parts: Parts, weight: Tensor) -> None:
        peaks = torch.maximum(weight.amax(0), -weight.amin(0))
        columns = peaks.argsort(descending=True, stable=True)[: self.float_count].sort().values
        parts["float_columns"][:] = columns
        parts["float_values"][:] = weight.index_select(1, columns).T.flatten()

    def quantize(self, weight: Tensor) -> Parts:
        """Quantize a matrix of any float dtype and strides."""
        parts = self.empty_parts(weight.device)
        if self.float_count:
            self.fill_float_columns(parts, weight)
        self.fill_codes(parts, weight)
        return parts

    def as_stored(self, parts: Parts, rows: Tensor) -> Tensor:
        """Treat rows of the weight, or of an input, as the stored rows were."""
        floats = rows.new_zeros((len(rows), self.columns + self.padding), dtype=torch.float32)
        floats[:, : self.columns] = rows
        if self.float_count:
            floats.index_fill_(1, parts["float_columns"].long(), 0.0)
        return rotate(with_signs(floats) if self.signs else floats, self.rotation)

    def from_stored(self, rows: Tensor) -> Tensor:
        """Undo that, but for the float columns."""
        rows = rotate(rows, self.rotation)[:, : self.columns]
        return with_signs(rows) if self.signs else rows

    def float_values(self, parts: Parts, rows: Tensor) -> Tensor:
        return parts["float_values"].view(-1, self.rows).T[rows]

    def decode(self, parts: Parts, rows: Tensor) -> Tensor:
        """Return the rows with these numbers, in float32."""
        values = self.from_stored(self.decode_stored(parts, rows))
        if self.float_count:
            columns = parts["float_columns"].long()
            values = values.index_copy(1, columns, self.float_values(parts, rows))
        return values

    def check_sizes(self, parts: Parts) -> None:
        sizes = self.part_sizes()
        if odd := sorted(sizes.keys() ^ parts.keys()):
            raise ValueError(f"its part {odd[0]!r} is {'missing' if odd[0] in sizes else 'extra'}")
        for name, (dtype, size) in sizes.items():
            part = parts[name]
            if part.dtype != dtype or part.shape != (size,) or not part.is_contiguous():
                raise ValueError(
                    f"its part {name!r} should be {size} contiguous values of {dtype}, and is "
                    f"{tuple(part.shape)} of {part.dtype}"
                )
            if part.device != parts["codes"].device:
                raise ValueError(f"its part {name!r} is on another device than its codes")

    def check_values(self, parts: Parts) -> None:
        """For parts from outside."""
        for name, part in parts.items():
            if part.is_floating_point() and not part.isfinite().all():
                raise ValueError(f"its part {name!r} is not all finite")
        if self.float_count:
            self.check_float_columns(parts["float_columns"].tolist())
