"""Weights rounded to int8 panels, for the GEMM with each and for that with its transpose."""

import ctypes
from typing import NamedTuple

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


def rows_in(weight: Tensor) -> int:
    """Asking a tensor subclass for its shape goes through Python several times."""
    return weight.matrix.rows if isinstance(weight, QuantizedWeight) else weight.shape[0]


class Packed(NamedTuple):
    """Panels as the library reads them."""

    weight: abi.Weight
    memory: tuple[Tensor, ...]  # which it points into


class Mark(NamedTuple):
    """All that a weight's panels depend on."""

    kernels: str
    dtype: torch.dtype
    shape: torch.Size
    checksum: int


class PanelStore:
    """The panels of float weights from pass to pass, in 2 bytes for each. A copy is empty."""

    def __init__(self) -> None:
        self.marks: list[Mark] = []
        self.pair: tuple[Packed, Packed] | None = None  # plain, and transposed

    def __reduce__(self) -> tuple[type["PanelStore"], tuple[()]]:
        return PanelStore, ()


class Panels:
    """Of some weights whose rows follow each other, for one forward pass and its backward pass.

    Without a store they are rounded anew for each. So are quantized weights, since keeping their
    panels would undo the saving. Unless `scales_rows`, a gradient gets a scale for each block.
    """

    def __init__(self, store: PanelStore | None, scales_rows: bool = True) -> None:
        self._store, self._scales_rows = store, scales_rows
        self._marks: list[Mark] = []  # of the weights that the forward pass met

    def plain(self, work: Workspace, weights: list[Tensor]) -> Packed:
        if _any_quantized(weights):
            return _pack(work, weights, False, outliers=_stored_outliers(weights), name="plain")
        if self._store is None:
            return self._round(work, weights, names=("plain", "transposed"))[0]
        return self._refreshed(self._store, work, weights)[0]

    def transposed(self, work: Workspace, weights: list[Tensor]) -> Packed:
        if self._store is None or _any_quantized(weights):
            return _pack(work, weights, True, self._scales_rows, name="transposed")
        # A pass with other weights, such as a teacher's, may have come between.
        if self._store.pair and self._store.marks == self._marks:
            return self._store.pair[1]
        return self._refreshed(self._store, work, weights)[1]

    def _refreshed(
        self, store: PanelStore, work: Workspace, weights: list[Tensor]
    ) -> tuple[Packed, Packed]:
        self._marks = [_mark_of(work, weight) for weight in weights]
        if store.pair is None or store.marks != self._marks:
            # Emptied first, so that an interrupt leaves no half-written panels under old marks.
            older, store.pair = store.pair or (None, None), None
            store.marks, store.pair = self._marks, self._round(work, weights, older=older)
        return store.pair

    def _round(
        self,
        work: Workspace,
        weights: list[Tensor],
        names: tuple[str | None, str | None] = (None, None),
        older: tuple[Packed | None, Packed | None] = (None, None),
    ) -> tuple[Packed, Packed]:
        """Transposing finds the largest columns, which the plain panels keep in float."""
        absmaxes = torch.empty(weights[0].shape[1], dtype=torch.float32, device="cpu")
        transposed = _pack(
            work, weights, True, self._scales_rows, None, absmaxes, names[1], older[1]
        )
        largest = absmaxes.topk(float_count_for(len(absmaxes))).indices.sort().values.int()
        return _pack(work, weights, False, True, largest, None, names[0], older[0]), transposed


def _any_quantized(weights: list[Tensor]) -> bool:
    return any(isinstance(weight, QuantizedWeight) for weight in weights)


def _mark_of(work: Workspace, weight: Tensor) -> Mark:
    """Reads every byte: fused optimizers and writes through .data leave no other trace."""
    checksum = ctypes.c_uint64()
    work.run("checksum", jobs.Checksum(weight.data_ptr(), weight.nbytes, ctypes.pointer(checksum)))
    return Mark(work.kernels.name, weight.dtype, weight.shape, checksum.value)


def _stored_outliers(weights: list[Tensor]) -> Tensor:
    """The columns that the quantized weights keep in float."""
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
