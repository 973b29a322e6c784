"""A look-up whose gradient needs no new memory."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bitlean.fused.workspace import Buffers


class LookUp(torch.autograd.Function):
    """The gradient is dense, as optimizers and DDP expect. Clearing the last one's memory takes
    less time than faulting in pages that were left untouched, once an optimizer reads them."""

    @staticmethod
    def forward(
        ctx: Any, buffers: Buffers, table: Tensor, ids: Tensor, padding_id: int | None
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.buffers, ctx.shape, ctx.padding_id = buffers, table.shape, padding_id
        return torch.nn.functional.embedding(ids, table)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        of_table = ctx.buffers.gradient(*ctx.shape, dtype=grad.dtype).zero_()
        of_table.index_add_(0, ids.flatten(), grad.flatten(0, -2))
        if ctx.padding_id is not None:
            of_table[ctx.padding_id] = 0
        return None, of_table, None, None
