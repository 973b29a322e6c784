"""A quantized matrix in NumPy arrays."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bitlean.formats.floats import Array, is_finite
from bitlean.formats.layouts import STRIP, GroupedLayout, Layout
from bitlean.formats.schemes import layout_from_record, to_record
from bitlean.formats.stored_keys import SUFFIXES, read_record


class Quantized(NamedTuple):
    """Whoever makes one has checked the sizes of its parts."""

    layout: Layout
    parts: dict[str, Array]

    @classmethod
    def zeros(cls, layout: Layout) -> "Quantized":
        sizes = layout.array_sizes().items()
        return cls(layout, {name: np.zeros(size, dtype) for name, (dtype, size) in sizes})

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.rows, self.layout.columns

    def check(self) -> None:
        """For parts from outside, before a kernel reads them."""
        sizes = self.layout.array_sizes()
        if odd := sorted(sizes.keys() ^ self.parts.keys()):
            raise ValueError(f"its part {odd[0]!r} is {'missing' if odd[0] in sizes else 'extra'}")
        for name, (dtype, size) in sizes.items():
            if (part := self.parts[name]).dtype != dtype or part.shape != (size,):
                raise ValueError(
                    f"its part {name!r} should be {size} values of {dtype}, and is {part.shape} "
                    f"of {part.dtype}"
                )
            if part.dtype.kind == "f" and not is_finite(part):
                raise ValueError(f"its part {name!r} is not all finite")
        if self.layout.float_count:
            self.layout.check_float_columns(self.parts["float_columns"].tolist())


Weight = Array | Quantized


def stacked(pieces: Sequence[Quantized]) -> Quantized | None:
    """The pieces as one matrix, if their rows can follow each other as they are."""
    first = pieces[0].layout
    for layout, _ in pieces:
        is_whole_strips = isinstance(layout, GroupedLayout) and layout.rows % STRIP == 0
        if not is_whole_strips or layout.scheme != first.scheme:
            return None
    parts = {name: np.concatenate([p.parts[name] for p in pieces]) for name in pieces[0].parts}
    return Quantized(replace(first, rows=sum(piece.layout.rows for piece in pieces)), parts)


def to_arrays(key: str, matrix: Quantized) -> dict[str, Array]:
    """As a checkpoint holds it."""
    record = json.dumps(to_record(matrix.layout) | {"transposed": False})
    arrays = {f"{key}_{name}": part for name, part in matrix.parts.items()}
    arrays[key] = arrays.pop(f"{key}_codes")
    arrays[f"{key}_error"] = np.full(1, np.nan, np.float32)  # which stands for unknown
    arrays[f"{key}_layout"] = np.frombuffer(record.encode(), np.uint8)
    return arrays


def from_arrays(key: str, arrays: Mapping[str, Any]) -> Quantized:
    """The counterpart, which checks them."""
    if key not in arrays:
        raise ValueError("its codes are missing")
    record = read_record(arrays[f"{key}_layout"])
    if record.pop("transposed", None) is not False:
        raise ValueError("its record is damaged, or it is a transposed layer's")
    suffixes = [s for s in SUFFIXES if s not in ("_layout", "_error") and key + s in arrays]
    parts = {suffix[1:]: arrays[key + suffix] for suffix in suffixes}
    matrix = Quantized(layout_from_record(record), {"codes": arrays[key]} | parts)
    matrix.check()
    return matrix
