"""A language model's head and its cross-entropy in one, so that few logits exist at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bitlean.fused.linear import Gemms
from bitlean.fused.panels import Panels
from bitlean.fused.workspace import Workspace
from bitlean.native import training_abi as jobs
from bitlean.nn.quantized_weight import QuantizedWeight

_LOGITS_AT_ONCE, _LEAST_ROWS = 2**23, 96
_TILE_ROWS = 6  # of the microkernels. A row that is left over takes half as long as those.


def summed_loss(
    work: Workspace,
    panels: Panels,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    cap: float | None,
) -> Tensor:
    """Over rows of float32, each with a label. A `cap` is that of ModelSpec.logit_cap."""
    if len(labels) and not 0 <= int(labels.min()) <= int(labels.max()) < len(weight):
        raise IndexError(
            f"a label lies outside the model's 0 to {len(weight) - 1}: use the model's own "
            "tokenizer, and -100 for what is not to be learned"
        )
    gemms = Gemms(work, [weight], panels)
    loss: Tensor = _Loss.apply(
        work, gemms, hidden.contiguous(), weight, labels.long().contiguous(), cap
    )
    return loss


class _Loss(torch.autograd.Function):
    """The gradients are worked out forward, while the logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        work: Workspace,
        gemms: Gemms,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        cap: float | None,
    ) -> Tensor:
        losses, of_hidden, of_weight = hidden.new_empty(len(hidden)), torch.empty_like(hidden), None
        chunks = -(-len(hidden) // max(_LOGITS_AT_ONCE // len(weight), _LEAST_ROWS))
        own_slopes = hidden.new_ones(len(hidden), 1)  # of the cap, at each label
        whole = hidden, labels, losses, of_hidden, own_slopes
        height = -(-len(hidden) // (max(chunks, 1) * _TILE_ROWS)) * _TILE_ROWS
        pieces = (t.split(height) if chunks else () for t in whole)
        with torch.autocast("cpu", enabled=False):
            for rows, targets, some_losses, some_grads, some_slopes in zip(*pieces, strict=True):
                logits = work.buffers.floats("wide", len(rows), len(weight))
                gemms.forward(rows, None, logits)
                if cap:
                    slopes = logits.div_(cap).tanh_().square().neg_().add_(1)
                    torch.gather(slopes, 1, targets[:, None], out=some_slopes)
                    logits *= cap
                job = jobs.CrossEntropy(
                    logits.data_ptr(), targets.data_ptr(), *logits.shape, some_losses.data_ptr()
                )
                work.run("cross_entropy", job)
                gemms.to_input(logits.mul_(slopes) if cap else logits, some_grads)
                if ctx.needs_input_grad[3]:
                    of_weight, _ = gemms.to_weights(logits, rows, of_weight)
        # The label's own term would dwarf the others in int8, so it is added in float.
        own = losses.neg().expm1_()[:, None] * own_slopes
        of_hidden.addcmul_(own, _rows_of(weight, labels))
        if ctx.needs_input_grad[3]:
            of_weight = hidden.new_zeros(weight.shape) if of_weight is None else of_weight
            of_weight.index_add_(0, labels, own * hidden)
        ctx.save_for_backward(of_hidden, of_weight)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not len(ctx.saved_tensors[0]):
            # A mean over no labels sends back 1 / 0, which torch's loss gives to no logit.
            grad = torch.zeros_like(grad)
        of_hidden, of_weight = (None if t is None else t * grad for t in ctx.saved_tensors)
        return None, None, of_hidden, of_weight, None, None


def _rows_of(weight: Tensor, numbers: Tensor) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return weight.matrix.format.decode(weight.matrix.parts, numbers + weight.matrix.first_row)
    return weight[numbers].float()
