"""Repeats a native optimizer step without checking and describing each tensor again.

With thousands of small tensors that work takes longer than the kernels. It need not be redone as
long as every tensor keeps its place and its layout, which a few calls over whole lists can tell.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.cpu.library import select_kernels
from bitlean.backends.cpu.optimizer_step import JobTable
from bitlean.backends.step import Job, Update
from bitlean.ops.optimizer_step import native_backend


def fingerprint(params: list[Tensor], grads: list[Tensor], state: list[Any]) -> object:
    """Return a value that equals an earlier one only if a step recorded then is still valid."""
    # One flat list: thousands of tuples would set off the garbage collector.
    facts: list[object] = [select_kernels()]
    try:
        for tensor in params + grads:
            strides = tensor.is_contiguous() or (tensor.layout, tensor.stride())
            facts += type(tensor), tensor.dtype, tensor.is_cpu, tensor.is_neg()
            facts += strides, *tensor.shape
        for tensor in params + state:
            facts += tensor.data_ptr(), tensor.nbytes
    except (AttributeError, RuntimeError):  # state that is no tensor, or a sparse tensor
        return object()
    return facts


class RecordedStep:
    def __init__(self, table: JobTable, positions: list[int]) -> None:
        self._table = table
        self._positions = positions

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> "RecordedStep | None":
        """Record unclipped jobs that have been checked, if they all run on the native kernels."""
        native = native_backend()
        positions = [index for index, job in enumerate(jobs) if job.param.numel()]
        jobs = [jobs[index] for index in positions]
        if native and jobs and all(native.accepts(job) and not job.grad.is_sparse for job in jobs):
            return cls(JobTable(native, jobs), positions)
        return None

    def run(self, updates: list[Update], params: list[Tensor], grads: list[Tensor]) -> None:
        self._table.step([updates[i] for i in self._positions], [grads[i] for i in self._positions])
        torch.autograd.graph.increment_version(params)
