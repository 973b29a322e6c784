"""The bytes per parameter that training SmolLM2-135M holds between steps, and at its peak."""

from functools import partial
from itertools import accumulate

import torch
from transformers import logging

from benchmarks.language_model import load
from bitlean import optim

RUNS = {
    "torch AdamW, fp32": (torch.float32, partial(torch.optim.AdamW, fused=True)),
    "AdamW8bit, bf16": (torch.bfloat16, optim.AdamW8bit),
    "AdamW8bit, bf16, gradient release": (
        torch.bfloat16,
        partial(optim.AdamW8bit, gradient_release=True),
    ),
    "AdamW4bit, bf16, gradient release": (
        torch.bfloat16,
        partial(optim.AdamW4bit, gradient_release=True),
    ),
}


def held_bytes(model, optimizer):
    tensors = [*model.parameters(), *(param.grad for param in model.parameters())]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def peak_growth(work):
    """The most that torch's allocator has handed out beyond what it had before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(accumulate(changes))


def row(name, dtype, make_optimizer):
    model = load(dtype=dtype).train()
    optimizer, ids = make_optimizer(model.parameters()), torch.randint(1000, 20000, (1, 32))

    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()

    step()
    held = held_bytes(model, optimizer)
    optimizer.zero_grad()
    peak = held_bytes(model, optimizer) + peak_growth(step)
    return [name, *(f"{size / model.num_parameters():.2f}" for size in (held, peak))]


def run(report, arguments):
    logging.disable_progress_bar()
    rows = (row(name, *options) for name, options in RUNS.items())
    report.table("SmolLM2-135M, bytes per parameter", ["", "After a step", "Peak"], rows)
