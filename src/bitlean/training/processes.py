"""The processes that torchrun starts for one job. Without torchrun there is one."""

import atexit
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from bitlean.backends.gloo import pause_at_exit


def rank() -> int:
    return int(os.environ.get("RANK", "0")) if count() > 1 else 0


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1


def join(device: torch.device) -> torch.device:
    """Return this process's own device. The group lasts, for the program's next job."""
    if count() == 1:
        return device
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    if not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        pause_at_exit()
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )
    return device


def total(*values: float) -> list[float]:
    """Sum each value over the processes. All wait here for the last."""
    sums = torch.tensor(values, dtype=torch.float64, device="cpu")
    if count() > 1:
        distributed.all_reduce(sums)
    return sums.tolist()


def wait_for_all() -> None:
    total(0)


def shared_out(work: Callable[[list[Any]], Any], items: list[Any]) -> list[Any]:
    """Each process works on some of the items, and all get a result for every item."""
    if count() == 1 or not distributed.is_initialized():
        return list(work(items))
    own = items[rank() :: count()]
    parts: list[Any] = [None] * count()
    distributed.all_gather_object(parts, list(work(own)) if own else [])
    return [parts[index % count()][index // count()] for index in range(len(items))]
