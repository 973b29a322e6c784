"""Limits on a gradient or a step that need a whole tensor's norm first.

They are worked out in tensors beside the parameters, so the host never waits for a GPU.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.step import ParamStep, Rule, Update
from bitlean.backends.uploads import upload
from bitlean.numerics.blocks import Storage
from bitlean.ops import step_dispatch as dispatch

HISTORY_LENGTH = 100
DESCENT = Rule("descent", (), lambda coefficients, grad, state: grad)


class Clipping(NamedTuple):
    """Limits on one job's gradient and step."""

    max_unorm: float = 0.0  # the direction's greatest norm, as a share of the parameter's; 0 is off
    stretch: bool = False  # shorter directions are stretched to that norm too: a trust ratio
    percentile: int = 100  # of `history`, the last gradient norms; 100 is off
    history: Tensor | None = None
    groups: tuple[Any, ...] = ()  # process groups whose members hold the tensor's other shards


def clip_gradients(jobs: list[ParamStep], clippings: dict[int, Clipping]) -> None:
    histories = {i: c.history for i, c in clippings.items() if c.history is not None}
    for indices in _alike(jobs, clippings, histories):
        own = [jobs[index] for index in indices]
        norms = _squared_norms([job.grad for job in own], clippings[indices[0]]).sqrt()
        norms = (norms * _per_job(own, "unscale", norms.device))[:, None]
        recent = torch.stack([histories[index] for index in indices])
        places = _per_job(own, "step", norms.device)[:, None] % HISTORY_LENGTH
        is_new = (torch.arange(HISTORY_LENGTH, device=norms.device) == places) | ~recent.any(
            1, True
        )
        is_new &= _per_job(own, "skipped", norms.device)[:, None] == 0
        recent = torch.where(is_new, norms.float(), recent)
        torch._foreach_copy_([histories[index] for index in indices], list(recent))
        limits = recent.kthvalue(clippings[indices[0]].percentile + 1, 1, keepdim=True).values
        # A limit of zero, after a run of zero gradients, would stop the parameter for many steps.
        factors = torch.where((limits > 0) & (limits < norms.float()), limits / norms, 1.0)
        _multiply(jobs, indices, torch.cat([factors, torch.ones_like(factors)], 1))


def clip_directions(
    jobs: list[ParamStep], clippings: dict[int, Clipping], whole_params: dict[int, Tensor]
) -> dict[int, Tensor]:
    """`whole_params` are those of jobs that have only the rows that a sparse gradient touches."""
    squared_norms: dict[int, Tensor] = {}
    for indices in _alike(jobs, clippings, (i for i, c in clippings.items() if c.max_unorm)):
        clipping = clippings[indices[0]]
        of_params, of_directions = _measure([jobs[index] for index in indices], clipping).T
        for place, index in enumerate(indices):
            if index in whole_params:
                of_params[place] = _squared_norms([whole_params[index]], clipping)[0]
        ratios = clipping.max_unorm * of_params.sqrt() / of_directions.sqrt()
        # A parameter that starts at zero would otherwise stay there.
        applies = (of_params > 0) & (of_directions > 0) & ((ratios < 1) | clipping.stretch)
        factors = torch.where(applies, ratios, 1.0)
        _multiply(jobs, indices, torch.stack([torch.ones_like(factors), factors], 1))
        squared_norms.update(zip(indices, of_directions.unbind(), strict=True))
    return squared_norms


def _alike(
    jobs: list[ParamStep], clippings: dict[int, Clipping], indices: Iterable[int]
) -> list[list[int]]:
    kinds = defaultdict(list)
    for index in indices:
        kinds[jobs[index].param.device, clippings[index]._replace(history=None)].append(index)
    return list(kinds.values())


def _per_job(jobs: list[ParamStep], name: str, device: torch.device) -> Tensor:
    values = [getattr(job.update, name) for job in jobs]
    known = upload([0 if isinstance(v, Tensor) else v for v in values], np.float64, device)
    if not any(isinstance(value, Tensor) for value in values):
        return known
    pieces = zip(jobs, values, known, strict=True)
    return torch.stack([job.own(v) if isinstance(v, Tensor) else plain for job, v, plain in pieces])


def _multiply(jobs: list[ParamStep], indices: list[int], factors: Tensor) -> None:
    for index, pair in zip(indices, factors.unbind(), strict=True):
        earlier = jobs[index].factors
        jobs[index] = jobs[index]._replace(factors=pair if earlier is None else pair * earlier)


def _squared_norms(tensors: list[Tensor], clipping: Clipping) -> Tensor:
    idle = Update(DESCENT, rate=0.0)
    return _measure([ParamStep(idle, t, t, None, Storage.FLOAT, (), 0) for t in tensors], clipping)[
        :, 0
    ]


def _measure(jobs: list[ParamStep], clipping: Clipping) -> Tensor:
    sums = dispatch.measure(jobs)
    for group in clipping.groups:
        torch.distributed.all_reduce(sums, group=group)
    return sums
