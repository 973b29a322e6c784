"""The optimizer step, with the clipping that needs a whole tensor's norm first."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from bitlean.backends.cpu.library import kernels_in_use
from bitlean.backends.cpu.optimizer_step import NativeStep
from bitlean.backends.reference import optimizer_step as reference
from bitlean.backends.step import Job, Rule, SquaredNorms, Update
from bitlean.formats.blocks import Storage
from bitlean.ops.sparse_gradients import TouchedPart

HISTORY_LENGTH = 100
DESCENT = Rule("descent", (), lambda coefficients, grad, state: grad)

_DTYPES = frozenset([torch.float32, torch.bfloat16, torch.float16])
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])
_NORM_ONLY = Update(DESCENT, rate=0.0)


class Clipping(NamedTuple):
    """Limits on one job's gradient and step."""

    max_unorm: float = 0.0  # the direction's greatest norm, as a share of the parameter's; 0 is off
    stretch: bool = False  # shorter directions are stretched to that norm too: a trust ratio
    percentile: int = 100  # of `history`, the last gradient norms; 100 is off
    history: Tensor | None = None
    groups: tuple[Any, ...] = ()  # process groups whose members hold the tensor's other shards


class _Backend(Protocol):
    def step(self, jobs: Sequence[Job]) -> None: ...
    def measure(self, jobs: Sequence[Job]) -> list[SquaredNorms]: ...


def check_operands(param: Tensor, grad: Tensor) -> None:
    """Refuse what no backend can step. Every job passes this first."""
    if param.dtype not in _DTYPES or grad.dtype not in _DTYPES:
        raise TypeError(
            f"bitlean's optimizers step float32, bfloat16 and float16, not a {param.dtype} "
            f"parameter with a {grad.dtype} gradient: cast it, or give it to a torch optimizer"
        )
    if type(param) not in _PLAIN_TYPES or type(grad) not in _PLAIN_TYPES:
        _check_subclasses(param, grad)
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"a parameter of shape {tuple(param.shape)} on {param.device} has a gradient of shape "
            f"{tuple(grad.shape)} on {grad.device}: call zero_grad() after changing a parameter"
        )
    if param.layout is not torch.strided or not (grad.layout is torch.strided or grad.is_sparse):
        raise TypeError(
            f"a {param.layout} parameter with a {grad.layout} gradient cannot be stepped: make the "
            "parameter dense, and the gradient dense or sparse COO"
        )
    if not param.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        raise ValueError("the elements of an expanded parameter share memory: clone() it first")


def _check_subclasses(*tensors: Tensor) -> None:
    for tensor in tensors:
        if (kind := type(tensor)).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"bitlean's optimizers step plain tensors and DTensors, not {kind.__name__}: give "
                "that "
                "parameter to a torch optimizer"
            )


def optimizer_step(jobs: Sequence[Job], clippings: dict[int, Clipping]) -> dict[int, float]:
    """Step every job in place. `clippings` is keyed by position in `jobs`.

    Returns, by the same keys, the squared norm of each direction that `max_unorm` looked at.
    """
    whole_jobs, jobs = jobs, list(jobs)
    for index, job in enumerate(jobs):
        if job.update.transform:  # every weight moves
            jobs[index] = job._replace(grad=job.grad.to_dense())
    parts = {index: TouchedPart(job) for index, job in enumerate(jobs) if job.grad.is_sparse}
    for index, part in parts.items():
        jobs[index] = part.job

    _clip_gradients(jobs, clippings)
    squared_norms = _clip_directions(jobs, clippings, {i: whole_jobs[i].param for i in parts})
    _step([job for job in jobs if not job.update.transform])
    for job in jobs:
        if job.update.transform and job.param.numel():
            _step_transformed(job, job.update.transform)

    for part in parts.values():
        part.write_back()
    # The kernels write behind autograd's back, and it must still notice stale saved tensors.
    torch.autograd.graph.increment_version([job.param for job in whole_jobs])
    return squared_norms


def _step(jobs: list[Job]) -> None:
    for backend, indices in _by_backend(jobs):
        backend.step([jobs[index] for index in indices])


def _step_transformed(job: Job, transform: Callable[[Tensor], Tensor]) -> None:
    """The rule moves a scratch tensor from zero to the direction. The weight then descends."""
    update, param = replace(job.update, transform=None), job.param
    direction = torch.zeros(param.shape, dtype=torch.float32, device=param.device)
    _step([job._replace(update=replace(update, rate=-1.0), param=direction, grad=job.grad.float())])
    descent = replace(update, rule=DESCENT, grad_scale=1.0)
    grad = transform(direction).to(param.dtype).contiguous()
    _step([Job(descent, param, grad, None, Storage.FLOAT, (), job.seed)])


def _clip_gradients(jobs: list[Job], clippings: dict[int, Clipping]) -> None:
    histories = {i: c.history for i, c in clippings.items() if c.history is not None}
    norms = _norms([jobs[i].grad for i in histories], [clippings[i] for i in histories])
    for (index, history), norm in zip(histories.items(), norms, strict=True):
        update = jobs[index].update
        recent = history.numpy()
        recent[update.step % HISTORY_LENGTH if recent.any() else slice(None)] = norm
        limit = float(sorted(recent)[clippings[index].percentile])
        # A limit of zero, after a run of zero gradients, would stop the parameter for many steps.
        if 0 < limit < recent[update.step % HISTORY_LENGTH]:
            scaled = replace(update, grad_scale=update.grad_scale * limit / norm)
            jobs[index] = jobs[index]._replace(update=scaled)


def _clip_directions(
    jobs: list[Job], clippings: dict[int, Clipping], whole_params: dict[int, Tensor]
) -> dict[int, float]:
    indices = [index for index, clipping in clippings.items() if clipping.max_unorm]
    squared_norms = {}
    measured = _measure([jobs[i] for i in indices], [clippings[i] for i in indices])
    for index, squares in zip(indices, measured, strict=True):
        update, clipping = jobs[index].update, clippings[index]
        squared_norm = squared_norms[index] = squares.direction * update.gain**2
        param_norm = math.sqrt(squares.param)
        if index in whole_params:
            (param_norm,) = _norms([whole_params[index]], [clipping])
        # A parameter that starts at zero would otherwise stay there.
        if param_norm and squared_norm:
            ratio = clipping.max_unorm * param_norm / math.sqrt(squared_norm)
            if ratio < 1 or clipping.stretch:
                jobs[index] = jobs[index]._replace(update=replace(update, rate=update.rate * ratio))
    return squared_norms


def _norms(tensors: Sequence[Tensor], clippings: list[Clipping]) -> list[float]:
    jobs = [Job(_NORM_ONLY, tensor, tensor, None, Storage.FLOAT, (), 0) for tensor in tensors]
    return [math.sqrt(squares.param) for squares in _measure(jobs, clippings)]


def _measure(jobs: Sequence[Job], clippings: list[Clipping]) -> list[SquaredNorms]:
    results = [SquaredNorms(0.0, 0.0)] * len(jobs)
    for backend, indices in _by_backend(jobs):
        for index, result in zip(indices, backend.measure([jobs[i] for i in indices]), strict=True):
            results[index] = result
    for group in dict.fromkeys(group for clipping in clippings for group in clipping.groups):
        indices = [index for index, clipping in enumerate(clippings) if group in clipping.groups]
        device = jobs[indices[0]].param.device
        sums = torch.tensor([results[i] for i in indices], dtype=torch.float64, device=device)
        torch.distributed.all_reduce(sums, group=group)
        for index, pair in zip(indices, sums.tolist(), strict=True):
            results[index] = SquaredNorms(*pair)
    return results


def _by_backend(jobs: Sequence[Job]) -> Iterator[tuple[_Backend, list[int]]]:
    """Share out the positions of the jobs that have any elements."""
    indices = [index for index, job in enumerate(jobs) if job.param.numel()]
    if not indices:
        return
    if native := native_backend():
        accepted = [index for index in indices if native.accepts(jobs[index])]
        if accepted:
            yield native, accepted
        indices = sorted(set(indices).difference(accepted))
    yield reference, indices


def native_backend() -> NativeStep | None:
    kernels = kernels_in_use()
    return NativeStep(kernels.library, kernels.name) if kernels.library else None
