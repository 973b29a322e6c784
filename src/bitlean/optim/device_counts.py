"""Steps that are counted on the device, so that a CUDA graph can replay them."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlean.backends.step import ParamStep
from bitlean.backends.uploads import prepare_for_capture
from bitlean.ops.clipping import Clipping
from bitlean.ops.optimizer_step import optimizer_step
from bitlean.optim.algorithm import Settings


class Scaling(NamedTuple):
    """From a GradScaler."""

    scale: Tensor | None = None  # None if the gradients are unscaled already
    found_inf: Tensor | None = None


def step_on_device(
    jobs: list[ParamStep],
    clippings: dict[int, Clipping],
    settings: list[Settings],
    counters: list[Tensor],
    scaling: Scaling,
) -> None:
    """Replaces each job's update by one that is worked out from its counter, and counts."""
    alike: dict[tuple[Settings, torch.device], list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        alike[settings[index], job.param.device].append(index)
    counts = []
    for (shared, device), indices in alike.items():
        prepare_for_capture(device)
        own = [counters[index] for index in indices]
        steps = torch.stack(own) + 1
        changes: dict[str, Any] = {"step": steps}
        if scaling.scale is not None:
            changes["unscale"] = scaling.scale.to(device, torch.float64).reshape(()).reciprocal()
        if scaling.found_inf is not None:
            changes["skipped"] = (scaling.found_inf.to(device).reshape(()) != 0).long()
        update = replace(shared.update_on_device(steps.double()), **changes)
        for lane, index in enumerate(indices):
            jobs[index] = jobs[index]._replace(update=update, lane=lane)
        counts.append((own, steps - changes.get("skipped", 0)))
    optimizer_step(jobs, clippings)
    for own, steps in counts:
        torch._foreach_copy_(own, list(steps.unbind()))
