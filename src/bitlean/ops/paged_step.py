"""Stepping parameters on a GPU whose state lies in pinned host memory.

While one page is stepped, the next is on its way there and the last on its way back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.step import ParamStep
from bitlean.numerics.blocks import BLOCK_SIZE, Storage, blocks_of
from bitlean.numerics.rounding import seed_at
from bitlean.ops.clipping import Clipping

PAGE_BYTES = 2**26
_BUFFERS = 3
_ALIGNMENT = 256

Piece = tuple[ParamStep, Clipping | None]
Step = Callable[[Sequence[ParamStep], dict[int, Clipping]], Any]


def step_paged(jobs: Sequence[ParamStep], clippings: dict[int, Clipping], step: Step) -> None:
    """`step` takes jobs whose state is on their device."""
    resident: list[Piece] = []
    paged: dict[torch.device, list[Piece]] = defaultdict(list)
    for index, job in enumerate(jobs):
        if job.paged and job.state and job.param.numel():
            clipping = clippings.get(index)
            paged[job.param.device] += [(j, clipping) for j in ([job] if clipping else _cut(job))]
        else:
            resident.append((job._replace(paged=False), clippings.get(index)))
    _run(resident, step)
    for device, pieces in paged.items():
        _stream(list(_pages(pieces)), device, step)
    torch.autograd.graph.increment_version([job.param for job in jobs])


def _run(pieces: list[Piece], step: Step) -> None:
    clippings = {index: clipping for index, (_, clipping) in enumerate(pieces) if clipping}
    step([job for job, _ in pieces], clippings)


def _cut(job: ParamStep) -> list[ParamStep]:
    """Into runs of whole blocks, which give the bits of the whole. Some steps cannot be cut."""
    param, grad = job.param, job.grad
    count = -(-_bytes_of(job) // PAGE_BYTES)
    needs_whole = job.storage is Storage.TENSORWISE or job.update.transform or grad.is_sparse
    if count == 1 or needs_whole:
        return [job]
    if blocks_of(param.shape, job.storage).follow_rows:
        rows = -(-len(param) // count)
        columns = [tensor.split(rows) for tensor in (param, grad, *job.state)]
    elif param.is_contiguous() and grad.is_contiguous():
        blocks = -(-param.numel() // (count * BLOCK_SIZE))
        sizes = [BLOCK_SIZE] * 2
        sizes += [
            BLOCK_SIZE if job.storage is Storage.FLOAT or not i % 2 else 1
            for i in range(len(job.state))
        ]
        tensors = zip((param, grad, *job.state), sizes, strict=True)
        columns = [tensor.view(-1).split(blocks * size) for tensor, size in tensors]
    else:
        return [job]
    return [
        job._replace(
            param=piece,
            grad=own_grad,
            gate=None if job.gate is None else own_grad,
            state=state,
            seed=seed_at(job.seed, number * columns[0][0].numel()),
        )
        for number, (piece, own_grad, *state) in enumerate(zip(*columns, strict=True))
    ]


def _distinct(job: ParamStep) -> dict[int, Tensor]:
    """Two slots may share their codes."""
    return {tensor.data_ptr(): tensor for tensor in job.state}


def _padded(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def _bytes_of(job: ParamStep) -> int:
    return sum(map(_padded, _distinct(job).values()))


def _pages(pieces: list[Piece]) -> Iterator[list[Piece]]:
    page: list[Piece] = []
    size = 0
    for piece in pieces:
        if page and size + _bytes_of(piece[0]) > PAGE_BYTES:
            yield page
            page, size = [], 0
        page.append(piece)
        size += _bytes_of(piece[0])
    yield page


def _stream(pages: list[list[Piece]], device: torch.device, step: Step) -> None:
    streams = torch.get_device_module(device)
    compute, there, back = streams.current_stream(device), *_side_streams(device)
    sizes = [sum(_bytes_of(job) for job, _ in page) for page in pages]
    buffers = [
        torch.empty(max(sizes[turn::_BUFFERS]), dtype=torch.uint8, device=device)
        for turn in range(min(_BUFFERS, len(pages)))
    ]
    emptied: dict[int, Any] = {}
    there.wait_stream(compute)  # earlier work may still use the buffers' memory
    try:
        for number, page in enumerate(pages):
            free, copies = buffers[number % _BUFFERS], {}
            for job, _ in page:
                for address, host in _distinct(job).items():
                    copies[address] = host, free[: host.nbytes].view(host.dtype).view(host.shape)
                    free = free[_padded(host) :]
            if number >= _BUFFERS:
                there.wait_event(emptied.pop(number - _BUFFERS))
            with streams.stream(there):
                for host, copy in copies.values():
                    copy.copy_(host, non_blocking=True)
            compute.wait_stream(there)
            staged = [
                (
                    job._replace(state=[copies[t.data_ptr()][1] for t in job.state], paged=False),
                    clipping,
                )
                for job, clipping in page
            ]
            _run(staged, step)
            back.wait_stream(compute)
            with streams.stream(back):
                for host, copy in copies.values():
                    host.copy_(copy, non_blocking=True)
            emptied[number] = back.record_event()
    finally:
        for stream in (there, back):
            compute.wait_stream(stream)


@cache
def _side_streams(device: torch.device) -> tuple[Any, Any]:
    streams = torch.get_device_module(device)
    return streams.Stream(device), streams.Stream(device)
