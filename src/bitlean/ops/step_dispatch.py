"""Sharing out optimizer jobs among the backends."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.choice import step_backend
from bitlean.backends.cpu.optimizer_step import NativeStep
from bitlean.backends.reference import optimizer_step as reference
from bitlean.backends.step import ParamStep, Update, on_host
from bitlean.backends.uploads import upload


class Table(Protocol):
    def step(self, updates: Sequence[Update], grads: Sequence[Tensor]) -> None: ...


class Backend(Protocol):
    def record(self, jobs: Sequence[ParamStep]) -> Table | None: ...
    def step(self, jobs: Sequence[ParamStep]) -> None: ...
    def measure(self, jobs: Sequence[ParamStep]) -> Tensor: ...


def step(jobs: Sequence[ParamStep]) -> None:
    for backend, _, share in by_backend(jobs):
        backend.step(share)


def measure(jobs: Sequence[ParamStep]) -> Tensor:
    """As the reference's, for jobs of one device. The result is on `sums_device`."""
    device = sums_device(jobs[0].param)
    sums = torch.zeros(len(jobs), 2, dtype=torch.float64, device=device)
    for backend, indices, share in by_backend(jobs):
        sums.index_copy_(0, upload(indices, np.int64, device), backend.measure(share).to(device))
    return sums


def sums_device(param: Tensor) -> torch.device:
    """Other accelerators may have no float64."""
    return param.device if param.is_cuda else torch.device("cpu")


def by_backend(jobs: Sequence[ParamStep]) -> Iterator[tuple[Backend, list[int], list[ParamStep]]]:
    """Yield each backend with positions in `jobs`, and with those jobs. Idle ones are left out."""
    shares: dict[tuple[Any, torch.device], list[tuple[int, ParamStep]]] = defaultdict(list)
    for index, job in enumerate(jobs):
        if not job.param.numel():
            continue
        backend = step_backend(job)
        if isinstance(backend, NativeStep | None) and (job := on_host(job)).update.skipped:
            continue
        shares[backend or reference, job.param.device].append((index, job))
    for (backend, _), share in shares.items():
        yield backend, [index for index, _ in share], [job for _, job in share]
