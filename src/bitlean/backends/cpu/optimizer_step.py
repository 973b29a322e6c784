"""The optimizer step on the native kernels: one call for all tensors."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.cpu.tensors import DTYPES, torch_runtime
from bitlean.backends.step import ParamStep, Rule, Update, addresses_of, check_memory
from bitlean.native import abi
from bitlean.native.library import Kernels
from bitlean.numerics.blocks import Storage, blocks_of
from bitlean.numerics.rounding import noise_phase

# Every field of a job takes 64 bits, so a table of them is an array with a column for each.
_UPDATE, _GRAD, _GATE, _FIRST_SLOT = (
    field.offset // 8
    for field in (abi.StepJob.update, abi.StepJob.grad, abi.StepJob.gate, abi.StepJob.slots)
)

# Smaller steps take some tens of microseconds, too little to wake the other threads for.
_PARALLEL_FROM = 32768


class NativeStep:
    """`step` and `measure` as in the reference backend, for the jobs that `accepts` admits."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def accepts(self, job: ParamStep) -> bool:
        param = job.param
        return (
            param.is_cpu
            and job.grad.dtype is param.dtype
            and not (param.is_neg() or job.grad.is_neg())  # their memory holds the other sign
            and _rule_number(self.kernels, job.update.rule) >= 0
        )

    def record(self, jobs: Sequence[ParamStep]) -> "NativeStepTable":
        return NativeStepTable(self, jobs)

    def step(self, jobs: Sequence[ParamStep]) -> None:
        NativeStepTable(self, jobs).step([job.update for job in jobs], [job.grad for job in jobs])

    def measure(self, jobs: Sequence[ParamStep]) -> Tensor:
        return NativeStepTable(self, jobs).measure([j.update for j in jobs], [j.grad for j in jobs])


class NativeStepTable:
    """Jobs as the kernels reads them. It holds addresses and keeps no tensor alive.

    Each call takes an update and a gradient per job, with the rule and the layout of the job's own.
    """

    def __init__(self, backend: NativeStep, jobs: Sequence[ParamStep]) -> None:
        self._backend = backend
        self._geometries: list[array[int]] = []
        self._weights = sum(job.param.numel() for job in jobs)
        self._gated_by_grad = np.flatnonzero([job.gate is job.grad for job in jobs])
        self._table = np.array([self._row(job) for job in jobs], dtype=np.int64)

    def step(self, updates: Sequence[Update], grads: Sequence[Tensor]) -> None:
        self._call("bitlean_optimizer_step", updates, grads)

    def measure(self, updates: Sequence[Update], grads: Sequence[Tensor]) -> Tensor:
        sums = np.empty((len(updates), 2))
        self._call("bitlean_optimizer_measure", updates, grads, sums.ctypes.data)
        sums[:, 1] *= [update.gain**2 for update in updates]
        return torch.from_numpy(sums)

    def _row(self, job: ParamStep) -> list[int]:
        _, param, grad, gate, storage, state, seed = job[:7]
        geometry = 0
        if not (param.is_contiguous() and grad.is_contiguous()):
            self._geometries.append(_geometry(param, grad))
            geometry = self._geometries[-1].buffer_info()[0]
        rows, row_length, _, _ = blocks_of(param.shape, storage)
        check_memory(job)
        address, *state_addresses = addresses_of([param, *state])
        gate_address = 0 if gate is None else gate.data_ptr()
        row = [0, 0, gate_address, address, geometry, DTYPES[param.dtype], storage, seed]
        row += [rows, row_length] + [0] * (2 * abi.MAX_SLOTS)
        spacing = 2 if storage is Storage.FLOAT else 1  # floats have no grids
        row[_FIRST_SLOT : _FIRST_SLOT + spacing * len(state) : spacing] = state_addresses
        return row

    def _call(
        self, function: str, updates: Sequence[Update], grads: Sequence[Tensor], *results: object
    ) -> None:
        kernels = self._backend.kernels
        packed = {update: _pack(kernels, update) for update in set(updates)}
        address_of = {update: ctypes.addressof(buffer) for update, buffer in packed.items()}
        self._table[:, _UPDATE] = list(map(address_of.__getitem__, updates))
        self._table[:, _GRAD] = addresses_of(grads)
        self._table[self._gated_by_grad, _GATE] = self._table[self._gated_by_grad, _GRAD]

        threads = torch.get_num_threads() if self._weights >= _PARALLEL_FROM else 1
        runtime = torch_runtime(kernels, threads)
        native = getattr(kernels.functions, function)
        abi.check_status(native(runtime, self._table.ctypes.data, len(self._table), *results))


def _pack(kernels: Kernels, update: Update) -> abi.Update:
    return abi.Update(
        _rule_number(kernels, update.rule),
        update.stochastic_rounding,
        noise_phase(update.step),
        update.grad_scale,
        update.l2,
        update.direction_decay,
        update.retention,
        update.rate,
        tuple(update.coefficients),
    )


@cache
def _rule_number(kernels: Kernels, rule: Rule) -> int:
    return int(kernels.functions.bitlean_find_rule(rule.name.encode()))


def _geometry(param: Tensor, grad: Tensor) -> "array[int]":
    # No tensor can have more than 63 dimensions longer than 1, so BITLEAN_MAX_DIMS holds.
    dims = [dim for dim, size in enumerate(param.shape) if size > 1]
    lists = (param.shape, param.stride(), grad.stride())
    return array("q", [len(dims), *(values[dim] for values in lists for dim in dims)])
