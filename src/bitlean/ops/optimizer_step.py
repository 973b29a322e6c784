"""The optimizer step: its checks, and the order of its work."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bitlean.backends.step import ParamStep
from bitlean.numerics.blocks import Storage
from bitlean.ops import step_dispatch as dispatch
from bitlean.ops.clipping import DESCENT, Clipping, clip_directions, clip_gradients
from bitlean.ops.paged_step import step_paged
from bitlean.ops.sparse_gradients import TouchedPart

_DTYPES = frozenset([torch.float32, torch.bfloat16, torch.float16])
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])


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
                "that parameter to a torch optimizer"
            )


def optimizer_step(jobs: Sequence[ParamStep], clippings: dict[int, Clipping]) -> dict[int, Tensor]:
    """Step every job in place. `clippings` is keyed by position in `jobs`.

    Returns, by the same keys, the squared norm of each direction that `max_unorm` looked at.
    """
    if any(job.paged for job in jobs):
        step_paged(jobs, clippings, optimizer_step)
        return {}
    whole_jobs, jobs = jobs, list(jobs)
    for index, job in enumerate(jobs):
        if job.update.transform:  # every weight moves
            jobs[index] = job._replace(grad=job.grad.to_dense())
    parts = {index: TouchedPart(job) for index, job in enumerate(jobs) if job.grad.is_sparse}
    for index, part in parts.items():
        jobs[index] = part.job

    clip_gradients(jobs, clippings)
    squared_norms = clip_directions(jobs, clippings, {i: whole_jobs[i].param for i in parts})
    dispatch.step([job for job in jobs if not job.update.transform])
    for job in jobs:
        if job.update.transform and job.param.numel():
            _step_transformed(job, job.update.transform)

    for part in parts.values():
        part.write_back()
    # The kernels write behind autograd's back, and it must still notice stale saved tensors.
    torch.autograd.graph.increment_version([job.param for job in whole_jobs])
    return squared_norms


def _step_transformed(job: ParamStep, transform: Callable[[Tensor], Tensor]) -> None:
    """The rule moves a scratch tensor from zero to the direction. The weight then descends."""
    update, param = replace(job.update, transform=None), job.param
    direction = torch.zeros(param.shape, dtype=torch.float32, device=param.device)
    dispatch.step(
        [job._replace(update=replace(update, rate=-1.0), param=direction, grad=job.grad.float())]
    )
    descent = replace(update, rule=DESCENT, grad_scale=1.0, unscale=1.0)
    grad = transform(direction).to(param.dtype).contiguous()
    dispatch.step([ParamStep(descent, param, grad, None, Storage.FLOAT, (), job.seed, job.lane)])
