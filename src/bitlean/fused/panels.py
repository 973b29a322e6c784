"""Weights rounded to int8 panels, for the GEMM with each and for that with its transpose."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlean.backends.cpu.linear import describe, describe_floats
from bitlean.formats.layouts import (
    MAX_FLOAT_COLUMNS,
    WEIGHT_RUN_NORM,
    float_count_for,
    padded_width,
    rotation_for,
)
from bitlean.fused.workspace import Workspace, address, new_bytes
from bitlean.native import abi
from bitlean.native import training_abi as jobs
from bitlean.nn.quantized_weight import QuantizedWeight

_WIDEST_PANEL = 64
_SAMPLES = 251


def rows_in(weight: Tensor) -> int:
    """Asking a tensor subclass for its shape goes through Python several times."""
    return weight.matrix.rows if isinstance(weight, QuantizedWeight) else weight.shape[0]


class Packed(NamedTuple):
    weight: abi.Weight
    memory: tuple[Tensor, ...]  # which it points into


class Panels:
    """Of some weights whose rows follow each other.

    Those of float weights last until a weight changes, which takes 2 bytes for each. Quantized
    ones are rounded anew for each pass, since keeping them would undo the saving.
    """

    def __init__(self, scales_rows: bool = True) -> None:
        """Unless `scales_rows`, a gradient gets a scale for each of its blocks."""
        self._scales_rows = scales_rows
        self._marks: tuple[Any, list[Tensor]] = (None, [])
        self._pair: tuple[Packed, Packed] | None = None

    def __reduce__(self) -> tuple[type["Panels"], tuple[bool]]:
        return Panels, (self._scales_rows,)

    def plain(self, work: Workspace, weights: list[Tensor], may_keep: bool) -> Packed:
        if any(isinstance(weight, QuantizedWeight) for weight in weights):
            return _pack(work, weights, False, outliers=_stored_outliers(weights), name="plain")
        if may_keep and self._pair and self._is_current(work, weights):
            return self._pair[0]
        absmaxes = torch.empty(weights[0].shape[1], dtype=torch.float32, device="cpu")
        older = self._pair or (None, None)
        names = (None, None) if may_keep else ("plain", "transposed")
        transposed = _pack(
            work, weights, True, self._scales_rows, None, absmaxes, names[1], older[1]
        )
        largest = absmaxes.topk(float_count_for(len(absmaxes))).indices.sort().values.int()
        plain = _pack(work, weights, False, True, largest, None, names[0], older[0])
        if may_keep:
            self._pair, self._marks = (plain, transposed), _marks_of(work, weights)
        return plain

    def transposed(self, work: Workspace, weights: list[Tensor], may_keep: bool) -> Packed:
        """After `plain`, of the same weights."""
        if may_keep and self._pair and not any(isinstance(w, QuantizedWeight) for w in weights):
            return self._pair[1]
        return _pack(work, weights, True, self._scales_rows, name="transposed")

    def _is_current(self, work: Workspace, weights: list[Tensor]) -> bool:
        versions, samples = _marks_of(work, weights)
        return versions == self._marks[0] and all(map(torch.equal, samples, self._marks[1]))


def _marks_of(work: Workspace, weights: list[Tensor]) -> tuple[Any, list[Tensor]]:
    """Fused optimizers and writes through .data leave a version as it is, but not a sample."""
    versions = [(w.data_ptr(), w.shape, w.is_inference() or w._version) for w in weights]
    flat = (weight.detach().view(-1) for weight in weights)
    return (work.kernels.name, versions), [w[:: len(w) // _SAMPLES | 1].clone() for w in flat]


def _stored_outliers(weights: list[Tensor]) -> Tensor:
    parts = [w.matrix.parts for w in weights if isinstance(w, QuantizedWeight)]
    columns = [part["float_columns"].tolist() for part in parts if "float_columns" in part]
    # Those that most of the weights share come first.
    every = [column for some in columns for column in some]
    chosen = sorted(set(every), key=lambda column: (-every.count(column), column))[
        :MAX_FLOAT_COLUMNS
    ]
    return torch.tensor(chosen, dtype=torch.int32, device="cpu")


def _pack(
    work: Workspace,
    weights: list[Tensor],
    is_transposed: bool,
    has_signs: bool = True,
    outliers: Tensor | None = None,
    absmaxes: Tensor | None = None,
    name: str | None = None,
    older: Packed | None = None,
) -> Packed:
    """Into the buffer of that name, or else into memory of its own, which may be an older one's."""
    parts = [
        describe(w.matrix) if isinstance(w, QuantizedWeight) else describe_floats(w)
        for w in weights
    ]
    shape = sum(part.rows for part in parts), parts[0].columns
    rows, columns = shape[::-1] if is_transposed else shape
    count, depth = 0 if outliers is None else len(outliers), padded_width(columns)
    size = (rows + -rows % _WIDEST_PANEL) * depth
    needed = size + 4 * rows * (1 + count)
    if name:
        memory = work.buffers.bytes(name, needed)
    else:
        memory = older.memory[0] if older and len(older.memory[0]) == needed else new_bytes(needed)
    start = memory.data_ptr()
    target = abi.Weight(
        abi.INT8_PANELS, 0, rows, rows, columns, rotation_for(depth), has_signs,
        WEIGHT_RUN_NORM, 0, count, start, start + size, address(outliers), start + size + 4 * rows,
    )  # fmt: skip
    array = (abi.Weight * len(weights))(*parts)
    work.run(
        "pack_panels", jobs.Packing(array, len(weights), is_transposed, target, address(absmaxes))
    )
    return Packed(target, (memory,) if outliers is None else (memory, outliers))
