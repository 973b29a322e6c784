"""Turns a job with a sparse gradient into a small dense one over the rows that it touches."""

import math

import torch
from torch import Tensor

from bitlean.backends.step import ParamStep
from bitlean.numerics.blocks import BLOCK_SIZE, Storage, blocks_of


class TouchedPart:
    """Copies of the whole blocks that hold the touched rows: step `job`, then `write_back`."""

    job: ParamStep

    def __init__(self, whole: ParamStep) -> None:
        self._tensors = [whole.param, *whole.state]
        rows, grad = _rows_and_values(whole.grad)
        gate = None if whole.gate is None else grad
        blocks = blocks_of(whole.param.shape, whole.storage)

        self._by_row = whole.storage is Storage.FLOAT or blocks.follow_rows
        if self._by_row:
            self._indices = [rows] * len(self._tensors)
            copies = [torch.atleast_1d(tensor)[rows] for tensor in self._tensors]
        else:
            # These blocks hold untouched rows too. The gate keeps them as they are.
            width = math.prod(grad.shape[1:])
            touched = (rows[:, None] * width + torch.arange(width, device=rows.device)).flatten()
            elements, grids = _enclosing_blocks(touched, blocks.row_length, whole.storage)
            self._indices = [elements, *[elements, grids] * (len(whole.state) // 2)]
            copies = list(map(torch.take, self._tensors, self._indices))
            positions = torch.searchsorted(elements, touched)
            grad = grad.new_zeros(len(elements)).put_(positions, grad)
            gate = torch.zeros_like(grad).index_fill_(0, positions, 1) if gate is None else grad

        param, *state = (copy.contiguous() for copy in copies)
        self.job = whole._replace(param=param, grad=grad, gate=gate, state=state)

    def write_back(self) -> None:
        copies = [self.job.param, *self.job.state]
        for tensor, indices, copy in zip(self._tensors, self._indices, copies, strict=True):
            if self._by_row:
                torch.atleast_1d(tensor)[indices] = copy
            else:
                tensor.put_(indices, copy)


def _rows_and_values(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the touched rows in ascending order, and a dense gradient for each."""
    if grad.sparse_dim() == 0:
        dense = torch.atleast_1d(grad.to_dense()).contiguous()
        return torch.arange(len(dense), device=grad.device), dense
    grad = grad.coalesce()
    indices, values = grad.indices(), grad.values()
    if grad.sparse_dim() == 1:
        return indices[0], values.contiguous()
    rows, positions = indices[0].unique_consecutive(return_inverse=True)
    dense = values.new_zeros(len(rows), *grad.shape[1:])
    dense[positions, *indices[1:]] = values
    return rows, dense


def _enclosing_blocks(touched: Tensor, count: int, storage: Storage) -> tuple[Tensor, Tensor]:
    """Return the flat indices of the elements, and of the grids, of the touched blocks."""
    if storage is Storage.TENSORWISE:
        return torch.arange(count, device=touched.device), touched.new_zeros(())
    blocks = (touched // BLOCK_SIZE).unique_consecutive()
    offsets = torch.arange(BLOCK_SIZE, device=touched.device)
    elements = (blocks[:, None] * BLOCK_SIZE + offsets).flatten()
    return elements[elements < count], blocks
