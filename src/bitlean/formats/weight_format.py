"""What all formats of a weight matrix share. docs/formats.md gives the layouts."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from bitlean.formats.int8_codes import GROUP
from bitlean.formats.rotation import ROTATION_SIZES, rotate, with_signs

Parts = dict[str, Tensor]
PartSizes = dict[str, tuple[torch.dtype, int]]

MAX_SIDE = 2**24
# Plain PyTorch works on this many weights at a time, never on a whole large matrix as floats.
_TILE = 2**18

# A language model's few huge activations meet its few huge weights. The columns with the largest
# weights therefore stay in float, for up to 1/64 of a byte per weight.
_COLUMNS_PER_FLOAT_COLUMN = 256
MAX_FLOAT_COLUMNS = 8


def float_count_for(columns: int) -> int:
    return min(columns // _COLUMNS_PER_FLOAT_COLUMN, MAX_FLOAT_COLUMNS)


@dataclass(frozen=True)
class WeightFormat(ABC):
    """Of a matrix with a row for each output. It is held as named, flat tensors: its parts.

    The codes stand for the stored rows: without their float columns, padded, and rotated.
    """

    scheme: str
    rows: int
    columns: int
    rotation: int = 1
    float_count: int = 0
    signs: bool = field(default=False, kw_only=True)  # which precede the rotation

    def __post_init__(self) -> None:
        if not (0 < self.rows <= MAX_SIDE and 0 < self.columns <= MAX_SIDE):
            raise ValueError(
                f"a quantized weight has 1 to {MAX_SIDE:,} rows and columns, not {self.rows:,} by "
                f"{self.columns:,}: keep that layer in float"
            )
        if self.rotation not in ROTATION_SIZES or (self.columns + self.padding) % self.rotation:
            raise ValueError(f"a rotation of {self.rotation} does not fit {self.columns} columns")
        if self.signs and self.rotation == 1:
            raise ValueError("it has signs, and no rotation")
        if not 0 <= self.float_count <= min(MAX_FLOAT_COLUMNS, self.columns):
            raise ValueError(f"it cannot have {self.float_count} float columns")

    @classmethod
    def for_shape(cls, scheme: str, rows: int, columns: int) -> Self:
        return cls(scheme, rows, columns, float_count=float_count_for(columns))

    @property
    def padding(self) -> int:
        """The zeros after each row."""
        return -self.columns % GROUP

    @abstractmethod
    def code_sizes(self) -> PartSizes: ...

    @abstractmethod
    def fill_codes(self, parts: Parts, weight: Tensor) -> None: ...

    @abstractmethod
    def decode_stored(self, parts: Parts, rows: Tensor) -> Tensor:
        """Return the stored rows with these numbers, in float32."""

    def part_sizes(self) -> PartSizes:
        sizes = self.code_sizes()
        if self.float_count:
            sizes["float_columns"] = (torch.int32, self.float_count)
            sizes["float_values"] = (torch.float32, self.float_count * self.rows)
        return sizes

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
        columns = parts["float_columns"].tolist() if self.float_count else []
        if len({column for column in columns if 0 <= column < self.columns}) < len(columns):
            raise ValueError(f"its float columns, {columns}, repeat or lie outside it")


def tiles_of(rows: int, columns: int, multiple: int = 1) -> Iterator[slice]:
    """Cut rows into runs of a handy size, each but the last a multiple of `multiple`."""
    step = max(_TILE // columns // multiple, 1) * multiple
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))
