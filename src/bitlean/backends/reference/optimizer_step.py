"""The optimizer step in plain PyTorch. The native kernels give the same bits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bitlean.backends.step import ParamStep
from bitlean.numerics import state_slots
from bitlean.numerics.blocks import Storage, blocks_of
from bitlean.numerics.rounding import noise_like, round_stochastically


def record(jobs: Sequence[ParamStep]) -> None:
    """Nothing here is prepared that a later step could use again."""


def step(jobs: Sequence[ParamStep]) -> None:
    for job in jobs:
        update, param = job.update, job.param
        _, weight, stored = _advance(job)
        dithers_weight = update.stochastic_rounding and param.dtype is not torch.float32
        noise = None
        if dithers_weight or job.storage is not Storage.FLOAT:
            row_length = blocks_of(param.shape, job.storage).row_length
            noise = noise_like(param, row_length, job.seed, update.step)
            if dithers_weight:
                weight = round_stochastically(weight, param.dtype, noise)
        tensors = state_slots.encode(update.rule.slots, stored, job.storage, noise)
        param.copy_(weight)
        for old, new in zip(job.state, tensors, strict=True):
            old.copy_(new)


def measure(jobs: Sequence[ParamStep]) -> Tensor:
    """Return each job's sums of squares, [jobs, 2]: of the weight, and of the direction times its
    gain. Squares that are not finite are left out."""
    sums = [
        (_sum_of_squares(job.param.float()), _sum_of_squares(_advance(job)[0]) * job.update.gain**2)
        for job in jobs
    ]
    return torch.tensor(sums, dtype=torch.float64, device="cpu")


def _advance(job: ParamStep) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the direction, the new weight and the new stored values, changing nothing."""
    update, slots = job.update, job.update.rule.slots
    stored = state_slots.decode(slots, job.state, job.storage)
    state = state_slots.to_natural(slots, stored, job.storage)

    weight = job.param.float()
    grad = job.grad.float() * update.grad_scale
    if update.l2:
        grad = grad + weight * update.l2
    direction = update.rule.direction(update.coefficients, grad, state)
    if update.direction_decay:
        direction = direction + weight * update.direction_decay
    moved = weight * update.retention - direction * update.rate

    fresh = state_slots.to_stored(slots, state, job.storage)
    if job.gate is not None:
        closed = job.gate == 0
        direction = torch.where(closed, 0.0, direction)
        moved = torch.where(closed, weight, moved)
        fresh = [torch.where(closed, old, new) for old, new in zip(stored, fresh, strict=True)]
    return direction, moved, fresh


def _sum_of_squares(values: Tensor) -> float:
    squares = (values * values).nan_to_num(nan=0.0, posinf=0.0)
    return squares.sum(dtype=torch.float64 if values.is_cpu else None).item()
