"""Repeats an optimizer step without checking and describing each tensor again.

With thousands of small tensors that work takes longer than the kernels. It need not be redone as
long as every tensor keeps its place and its layout, which a few calls over whole lists can tell.
"""

import weakref
from collections.abc import Sequence
from operator import attrgetter, call, is_
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.step import ParamStep, Update
from bitlean.native.library import select_kernels
from bitlean.ops.step_dispatch import Table, by_backend


class RecordedStep:
    """It keeps no tensor alive."""

    def __init__(self, table: Table, jobs: Sequence[ParamStep], state: list[Tensor]) -> None:
        self._table = table
        self._positions = [index for index, job in enumerate(jobs) if job.param.numel()]
        self._state = list(map(weakref.ref, state))
        self._facts = _facts([job.param for job in jobs], [job.grad for job in jobs], state)

    @classmethod
    def of(cls, jobs: Sequence[ParamStep], state: list[Any]) -> "RecordedStep | None":
        """Record unclipped jobs that have been checked, if they all run on the same kernels.

        `state` holds their state tensors, and any others whose replacement must be noticed.
        """
        if any(job.grad.is_sparse or job.update.transform or job.paged for job in jobs):
            return None
        shares = list(by_backend(jobs))
        if len(shares) != 1 or not all(type(value) is Tensor for value in state):
            return None
        backend, _, filled = shares[0]
        table = backend.record(filled)
        return cls(table, jobs, state) if table else None

    def holds_for(self, params: list[Tensor], grads: list[Tensor], state: list[Any]) -> bool:
        if len(state) != len(self._state) or not all(map(is_, map(call, self._state), state)):
            return False
        try:
            return _facts(params, grads, state) == self._facts
        except RuntimeError:  # some sparse layouts have no strides to ask for
            return False

    def run(self, updates: list[Update], params: list[Tensor], grads: list[Tensor]) -> None:
        self._table.step([updates[i] for i in self._positions], [grads[i] for i in self._positions])
        torch.autograd.graph.increment_version(params)


def _facts(params: list[Tensor], grads: list[Tensor], state: list[Tensor]) -> list[object]:
    operands = params + grads
    contiguous = list(map(Tensor.is_contiguous, operands))
    return [
        select_kernels(),
        contiguous,
        [
            (t.layout, t.stride())
            for t, dense in zip(operands, contiguous, strict=True)
            if not dense
        ],
        list(map(attrgetter("shape"), operands)),
        list(map(attrgetter("dtype"), operands)),
        # An address that stays the same vouches for the rest, but gradients move at every step.
        list(map(Tensor.data_ptr, params + state)),
        *(
            list(map(read, grads))
            for read in (type, attrgetter("is_cpu"), Tensor.get_device, Tensor.is_neg)
        ),
    ]
