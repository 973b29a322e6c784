"""The optimizer step on a CUDA device: one launch for all tensors of a kind. Nothing here waits."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from bitlean.backends.step import ParamStep, Rule, Update, addresses_of, check_memory
from bitlean.backends.triton import step_kernel as kernel
from bitlean.backends.triton import update_rules
from bitlean.backends.triton.launching import IS_INTERPRETED, launch
from bitlean.backends.uploads import upload
from bitlean.numerics.blocks import Storage, blocks_of
from bitlean.numerics.rounding import seed_term
from bitlean.numerics.state_codes import LinearCode, LogCode, MinifloatCode
from bitlean.numerics.state_slots import codes_of

_KINDS = {LinearCode: "linear", LogCode: "log", MinifloatCode: "minifloat"}
_TYPES = {
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    torch.int16: tl.int16,
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
}
_FIRST_PROGRAM, _PARAM, _GRAD, _GATE, _ROWS, _ROW_LENGTH, _STATE = (
    getattr(kernel, name).value
    for name in ("FIRST_PROGRAM", "PARAM", "GRAD", "GATE", "ROWS", "ROW_LENGTH", "STATE")
)
_MAX_BLOCKS = 2**31 - 64
# The reference's bits need plain products and sums, and subnormal numbers.
_EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def accepts(job: ParamStep) -> bool:
    return job.update.rule.name in update_rules.NAMES and not (
        job.param.is_neg() or job.grad.is_neg()
    )


def _is_dense(job: ParamStep) -> bool:
    return job.param.is_contiguous() and job.grad.is_contiguous()


def record(jobs: Sequence[ParamStep]) -> "TritonStepTable | None":
    return TritonStepTable(jobs) if all(map(_is_dense, jobs)) else None


def step(jobs: Sequence[ParamStep]) -> None:
    dense = list(map(_dense, jobs))
    TritonStepTable(dense).step([job.update for job in dense], [job.grad for job in dense])
    for job, stepped in zip(jobs, dense, strict=True):
        if stepped.param is not job.param:
            job.param.copy_(stepped.param)


def measure(jobs: Sequence[ParamStep]) -> Tensor:
    dense = list(map(_dense, jobs))
    return TritonStepTable(dense).measure(
        [job.update for job in dense], [job.grad for job in dense]
    )


def _dense(job: ParamStep) -> ParamStep:
    if _is_dense(job):
        return job
    grad = job.grad.contiguous()
    gate = job.gate if job.gate is None else grad if job.gate is job.grad else job.gate.contiguous()
    return job._replace(param=job.param.contiguous(), grad=grad, gate=gate)


class TritonStepTable:
    """Contiguous jobs of one device, as the kernel reads them. It keeps no large tensor alive."""

    def __init__(self, jobs: Sequence[ParamStep]) -> None:
        self._device = jobs[0].param.device
        self._table = np.array([_row(*item) for item in enumerate(jobs)], dtype=np.int64)
        self._gated_by_grad = np.flatnonzero([job.gate is job.grad for job in jobs])
        self._lanes = [job.lane for job in jobs]
        self._factors = {i: job.factors for i, job in enumerate(jobs) if job.factors is not None}
        self._kinds: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for number, job in enumerate(jobs):
            dtypes = job.param.dtype, job.grad.dtype
            self._kinds[job.update.rule, job.storage, *dtypes, job.gate is not None].append(number)

    def step(self, updates: Sequence[Update], grads: Sequence[Tensor]) -> None:
        self._run(self._scalars(updates), grads, None)

    def measure(self, updates: Sequence[Update], grads: Sequence[Tensor]) -> Tensor:
        scalars = self._scalars(updates)
        self._run(scalars, grads, totals := scalars.new_empty(len(updates), 2))
        totals[:, 1] *= scalars[:, -1] ** 2  # the gain
        return totals

    def _scalars(self, updates: Sequence[Update]) -> Tensor:
        values = {update: _values_of(update) for update in dict.fromkeys(updates)}
        known = {u: [0 if isinstance(x, Tensor) else x for x in row] for u, row in values.items()}
        table = upload([known[update] for update in updates], np.float64, self._device)
        for update, row in values.items():
            if columns := [i for i, value in enumerate(row) if isinstance(value, Tensor)]:
                own = [(i, self._lanes[i]) for i, other in enumerate(updates) if other is update]
                numbers, lanes = upload(own, np.int64, self._device).T
                for column in columns:
                    found = row[column][lanes] if row[column].ndim else row[column]
                    table[:, column].index_copy_(0, numbers, found.double().expand(len(own)))
        if self._factors:
            numbers = upload(list(self._factors), np.int64, self._device)
            table[numbers, 8:10] *= torch.stack(list(self._factors.values()))
        return table

    def _run(self, scalars: Tensor, grads: Sequence[Tensor], totals: Tensor | None) -> None:
        table = self._table
        table[:, _GRAD] = addresses_of(grads)
        table[self._gated_by_grad, _GATE] = table[self._gated_by_grad, _GRAD]
        # Loads of 16 bytes need all addresses and lengths to be multiples of 16.
        sizes = table[:, [_PARAM, _GRAD, _GATE, _ROW_LENGTH, _STATE, _STATE + 2, _STATE + 4]]
        is_aligned: Any = ~(sizes % 16).any(axis=1)
        for kind, numbers in self._kinds.items():
            for aligned in (True, False):
                if len(rows := table[numbers][is_aligned[numbers] == aligned]):
                    self._launch(rows, _constants(*kind, aligned), scalars, totals)

    def _launch(
        self, rows: Any, constants: dict[str, Any], scalars: Tensor, totals: Tensor | None
    ) -> None:
        blocks = rows[:, _ROWS] * -(-rows[:, _ROW_LENGTH] // 256)
        ends = np.cumsum(-(-blocks // kernel.BLOCKS_PER_PROGRAM.value))
        count, programs, device = len(rows), int(ends[-1]), self._device
        rows = np.concatenate([rows, rows[-1:]])
        rows[1:, _FIRST_PROGRAM] = ends
        jobs, has_one_grid = upload(rows, np.int64, device), constants["STORAGE"] == "TENSORWISE"
        tallies = scalars.new_zeros(9 * len(scalars) * has_one_grid, dtype=torch.int32)
        measures = has_one_grid or totals is not None
        sums = scalars.new_empty(2 * programs * measures)
        for measuring in [True] * measures + [False] * (totals is None):
            arguments = jobs, count, scalars, tallies, sums
            launch(kernel.step_jobs, programs, device, *arguments, MEASURES=measuring, **constants)
        if totals is not None:
            launch(kernel.add_up_sums, count, device, jobs, sums, totals)


def _values_of(update: Update) -> list[Any]:
    unused = [0.0] * (8 - len(update.coefficients))
    return [*update.coefficients, *unused, *(getattr(update, name) for name in kernel.SCALARS)]


def _row(number: int, job: ParamStep) -> list[int]:
    check_memory(job)
    rows, row_length, _, _ = blocks_of(job.param.shape, job.storage)
    if rows * -(-row_length // 256) > _MAX_BLOCKS:
        raise ValueError(f"a parameter of shape {tuple(job.param.shape)} is too large: split it")
    param, *state = addresses_of([job.param, *job.state])
    gate = 0 if job.gate is None else job.gate.data_ptr()
    slots, spacing = [0] * 6, 2 if job.storage is Storage.FLOAT else 1  # floats have no grids
    slots[: spacing * len(state) : spacing] = state
    return [0, number, param, 0, gate, seed_term(job.seed), rows, row_length, *slots]


@cache
def _constants(
    rule: Rule, storage: Storage, dtype: torch.dtype, grad: torch.dtype, gated: bool, aligned: bool
) -> dict[str, Any]:
    slots: list[tuple[Any, ...]] = []
    for slot, code in zip(rule.slots, codes_of(rule.slots, storage), strict=True):
        if storage is Storage.FLOAT:
            slots.append(("float", 32, False, -1, tl.float32, tl.float32))
            continue
        code_type = tl.int8 if storage is Storage.NIBBLE_PAIRS else _TYPES[code.code_dtype]
        divisor = -1 if slot.divisor is None else slot.divisor
        slots.append(
            (_KINDS[type(code)], code.bits, slot.root, divisor, code_type, _TYPES[code.grid_dtype])
        )
    if not IS_INTERPRETED:  # the compiler of Triton 3.6 takes nothing else inside a nested tuple
        slots = [tuple(map(tl.constexpr, slot)) for slot in slots]
    return {
        "RULE": rule.name,
        "SLOTS": tuple(slots),
        "STORAGE": storage.name,
        "WEIGHT": _TYPES[dtype],
        "GRADIENT": _TYPES[grad],
        "GATED": gated,
        "ALIGNED": aligned,
        # A warp for each block. The interpreter's time goes by operations, whatever their size.
        "BLOCKS": 32 if IS_INTERPRETED else 4,
        "num_warps": 4,
        **_EXACT,
    }
