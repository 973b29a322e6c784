"""The processes of a tensor-parallel model."""

import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed

from bitlean.backends.gloo import pause_at_exit
from bitlean.engine.interface import Batch
from bitlean.formats.floats import Floats

# A rank that dies is noticed at once. This is for one that is stuck, or slow to load.
_PATIENCE = timedelta(minutes=5)


class Ranks:
    """Joins torch.distributed, if the program has not. Every rank must make the same calls."""

    def __init__(self, count: int, claimed_rank: int, device_name: str) -> None:
        if (device := torch.device(device_name)).type == "cuda":
            torch.cuda.set_device(device)  # NCCL works on the current one
        if not distributed.is_initialized():
            if "RANK" not in os.environ:
                raise RuntimeError(
                    f"a world_size of {count} needs that many processes: start the "
                    f"program with torchrun --nproc-per-node {count}"
                )
            distributed.init_process_group(
                "nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE
            )
        rank, size = distributed.get_rank(), distributed.get_world_size()
        if size != count or claimed_rank not in (0, rank):
            raise ValueError(
                f"this process is rank {rank} of {size}, and the mapping says {claimed_rank} of "
                f"{count}: make them agree"
            )
        self.count, self.own, self._device = count, rank, device
        # Its own group, so that the program's collectives and ours cannot be taken for each other.
        self._group = distributed.new_group(timeout=_PATIENCE)
        self._lock = threading.Lock()
        pause_at_exit()

    def _gather(self, values: Tensor) -> list[Tensor]:
        everyone = [torch.empty_like(values) for _ in range(self.count)]
        try:
            distributed.all_gather(everyone, values, self._group)
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.own} lost contact with another, which has died or stopped "
                "calling the encoder: see that rank's error, and start all again"
            ) from error
        return everyone

    def sum(self, array: Floats | Tensor) -> None:
        """In the order of the ranks. An all-reduce's order would depend on the batch."""
        first, *rest = self._gather(values := torch.as_tensor(array))
        values.copy_(first)
        for other in rest:
            values += other

    @contextmanager
    def in_step(self, batch: Batch, task: object) -> Iterator[None]:
        """One batch at a time, and the same on every rank."""
        checksum = zlib.crc32(
            b"".join([repr(task).encode(), *(array.tobytes() for array in batch)])
        )
        with self._lock:
            checksums = self._gather(torch.tensor([checksum], device=self._device))
            if any(int(other) != checksum for other in checksums):
                raise RuntimeError(
                    "the ranks were given different inputs: call the encoder with the same ones, "
                    "in the same order, on every rank"
                )
            yield
