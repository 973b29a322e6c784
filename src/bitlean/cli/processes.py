"""The processes that torchrun starts for one command. Without torchrun there is one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed

from bitlean.backends.gloo import pause_at_exit


def rank() -> int:
    return int(os.environ.get("RANK", "0")) if count() > 1 else 0


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if count() == 1:
        yield
        return
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    pause_at_exit()
    try:
        yield
    finally:
        distributed.destroy_process_group()


def total(*values: float) -> list[float]:
    """Sum each value over the processes. All wait here for the last."""
    sums = torch.tensor(values, dtype=torch.float64, device="cpu")
    if count() > 1:
        distributed.all_reduce(sums)
    return sums.tolist()


def wait_for_all() -> None:
    total(0)
