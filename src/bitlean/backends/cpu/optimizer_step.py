"""The optimizer step on the native kernels: one call for all tensors."""

import ctypes
import struct
from array import array
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from bitlean.backends.cpu.library import Library
from bitlean.backends.step import Job, Rule, SquaredNorms, Update
from bitlean.formats.blocks import Storage, blocks_of
from bitlean.formats.rounding import noise_phase

# As in api.h.
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_MAX_SLOTS, _MAX_COEFFICIENTS = 3, 10
_UPDATE = struct.Struct(f"iiI5f{_MAX_COEFFICIENTS}f")
_JOB_HEAD = "PiiqqqPPPP"
_SLOT_SIZE = struct.calcsize("PP")
_OUT_OF_MEMORY = 1

# Waking the other threads costs about as much as stepping this many weights.
_PARALLEL_FROM = 32768


def _job_struct(tensors: int, storage: Storage) -> struct.Struct:
    slots = tensors if storage is Storage.FLOAT else tensors // 2
    slot = f"P{_SLOT_SIZE // 2}x" if storage is Storage.FLOAT else "PP"
    return struct.Struct(f"{_JOB_HEAD}{slot * slots}{(_MAX_SLOTS - slots) * _SLOT_SIZE}x")


_JOB_STRUCTS = [
    [_job_struct(tensors, storage) for tensors in range(_MAX_SLOTS * (2 if storage else 1) + 1)]
    for storage in Storage
]


class NativeStep:
    """`step` and `measure` as in the reference backend, for the jobs that `accepts` admits."""

    def __init__(self, library: Library, instruction_set: str) -> None:
        self._library = library
        self._instruction_set = instruction_set

    def accepts(self, job: Job) -> bool:
        param = job.param
        return (
            param.is_cpu
            and job.grad.dtype is param.dtype
            and _rule_number(self._library, job.update.rule) >= 0
        )

    def step(self, jobs: Sequence[Job]) -> None:
        self._call("bitlean_optimizer_step", jobs)

    def measure(self, jobs: Sequence[Job]) -> list[SquaredNorms]:
        sums = (ctypes.c_double * (2 * len(jobs)))()
        self._call("bitlean_optimizer_measure", jobs, sums)
        return list(map(SquaredNorms, sums[::2], sums[1::2]))

    def _call(self, function: str, jobs: Sequence[Job], *results: object) -> None:
        buffers: list[array[int]] = []  # what the packed jobs point into
        update_addresses: dict[Update, int] = {}
        packed = []
        weights = 0
        for update, param, grad, gate, storage, state, seed in jobs:
            if update not in update_addresses:
                buffers.append(self._pack_update(update))
                update_addresses[update] = buffers[-1].buffer_info()[0]
            geometry = 0
            if not (param.is_contiguous() and grad.is_contiguous()):
                buffers.append(_geometry(param, grad))
                geometry = buffers[-1].buffer_info()[0]
            rows, row_length, _, _ = blocks_of(param.shape, storage)
            weights += rows * row_length
            param_address, grad_address = param.data_ptr(), grad.data_ptr()
            state_addresses = [tensor.data_ptr() for tensor in state]
            if not (param_address and grad_address and all(state_addresses)):
                raise RuntimeError(
                    f"a parameter of shape {tuple(param.shape)}, its gradient or its state has no "
                    "memory behind it: load or gather it before the step"
                )
            packed.append(
                _JOB_STRUCTS[storage][len(state)].pack(
                    update_addresses[update],
                    _DTYPES[param.dtype],
                    storage,
                    seed,
                    rows,
                    row_length,
                    param_address,
                    grad_address,
                    0 if gate is None else gate.data_ptr(),
                    geometry,
                    *state_addresses,
                )
            )
        threads = torch.get_num_threads() if weights >= _PARALLEL_FROM else 1
        runtime = self._library.runtime(self._instruction_set, threads)
        native = getattr(self._library.functions, function)
        status = native(runtime, b"".join(packed), len(jobs), *results)
        if status == _OUT_OF_MEMORY:
            raise MemoryError("no memory left to plan the optimizer step")
        if status:
            raise RuntimeError("torch could not run the optimizer step on its threads")

    def _pack_update(self, update: Update) -> "array[int]":
        unused = (0.0,) * (_MAX_COEFFICIENTS - len(update.coefficients))
        packed = _UPDATE.pack(
            _rule_number(self._library, update.rule),
            update.stochastic_rounding,
            noise_phase(update.step),
            update.grad_scale,
            update.l2,
            update.direction_decay,
            update.retention,
            update.rate,
            *update.coefficients,
            *unused,
        )
        return array("i", packed)


@cache
def _rule_number(library: Library, rule: Rule) -> int:
    return int(library.functions.bitlean_find_rule(rule.name.encode()))


def _geometry(param: Tensor, grad: Tensor) -> "array[int]":
    # No tensor can have more than 63 dimensions longer than 1, so BITLEAN_MAX_DIMS holds.
    dims = [dim for dim, size in enumerate(param.shape) if size > 1]
    lists = (param.shape, param.stride(), grad.stride())
    return array("q", [len(dims), *(values[dim] for values in lists for dim in dims)])
