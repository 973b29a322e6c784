"""The time of one optimizer step, and the size of its state."""

from functools import partial

import bitsandbytes
import torch
import torchao.optim

from benchmarks.timing import beside_bitlean, time_in_turns
from bitlean import optim


def bert_shapes(hidden=512, layers=8, vocabulary=30522):
    norm = [(hidden,)] * 2
    attention = [(hidden, hidden), (hidden,)] * 4
    mlp = [(4 * hidden, hidden), (4 * hidden,), (hidden, 4 * hidden), (hidden,)]
    embeddings = [(vocabulary, hidden), (512, hidden), (2, hidden), *norm]
    return embeddings + (attention + norm + mlp + norm) * layers


WORKLOADS = {
    "BERT, 41M": bert_shapes(),
    "2,000 of 768": [(768,)] * 2000,
    "2,000 of 64 by 64": [(64, 64)] * 2000,
}
ADAMW = {
    "bitlean": optim.AdamW8bit,
    "torch fused": partial(torch.optim.AdamW, fused=True),
    "bitsandbytes": bitsandbytes.optim.AdamW8bit,
    "torchao": torchao.optim.AdamW8bit,
}
# Each with torch's fastest form of it, if torch has one.
OTHERS = {
    "SGD": ({"lr": 1e-3, "momentum": 0.9}, {"fused": True}),
    "Adagrad": ({}, {"fused": True}),
    "RMSprop": ({}, {"foreach": True}),
    "Lion": ({}, None),
    "AdEMAMix": ({}, None),
    "LAMB": ({}, None),
    "LARS": ({"lr": 1e-3, "momentum": 0.9}, None),
}


def build(makers, shapes, dtype):
    optimizers = {}
    for name, make in makers.items():
        torch.manual_seed(0)
        params = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]
        for param in params:
            param.grad = 0.01 * torch.randn_like(param)
        optimizers[name] = make(params)
    return optimizers


def step_times(optimizers, rounds=120):
    return time_in_turns({name: optimizer.step for name, optimizer in optimizers.items()}, rounds)


def bytes_per_weight(optimizer):
    held = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    return f"{held / sum(param.numel() for param in optimizer.state):.3f}"


def adamw_rows():
    for workload, shapes in WORKLOADS.items():
        for dtype in (torch.float32, torch.bfloat16):
            torch.compiler.reset()  # torchao compiles per shape, and must not hit the cache's limit
            optimizers = build(ADAMW, shapes, dtype)
            seconds = step_times(optimizers)
            times = [beside_bitlean(seconds, name) for name in ADAMW]
            label = f"{workload}, {str(dtype).removeprefix('torch.')}"
            yield [label, *times, bytes_per_weight(optimizers["bitlean"])]


def other_rows():
    for family, (options, fastest) in OTHERS.items():
        makers = {
            "bitlean": partial(getattr(optim, f"{family}8bit"), **options),
            "bitsandbytes": partial(getattr(bitsandbytes.optim, f"{family}8bit"), **options),
        }
        if fastest:
            makers["torch"] = partial(getattr(torch.optim, family), **options, **fastest)
        optimizers = build(makers, bert_shapes(), torch.float32)
        seconds = step_times(optimizers)
        times = [beside_bitlean(seconds, name) for name in ("bitlean", "torch", "bitsandbytes")]
        yield [f"{family}8bit", *times, bytes_per_weight(optimizers["bitlean"])]


def run(report, arguments):
    torch._dynamo.config.recompile_limit = 64
    size = "bitlean's bytes per weight"
    report.table("AdamW8bit, one step", ["Parameters", *ADAMW, size], adamw_rows())
    header = ["Optimizer", "bitlean", "torch, 32 bits", "bitsandbytes", size]
    report.table("The other optimizers, one step on BERT in float32", header, other_rows())
