"""A step of AdamW4bit and of Muon8bit."""

from functools import partial

import torch
import torchao.optim

import bitlean
from benchmarks.optimizer_speed import bert_shapes, build, bytes_per_weight, step_times
from benchmarks.timing import beside_bitlean


def optimizer_rows():
    matrices = [(512, 512)] * 4  # few, since torch's Muon crawls without bfloat16 instructions
    contests = {
        "AdamW4bit, 41M": (
            bert_shapes(),
            (
                bitlean.optim.AdamW4bit,
                partial(torch.optim.AdamW, fused=True),
                torchao.optim.AdamW4bit,
            ),
        ),
        "Muon8bit, 4 of 512 by 512": (matrices, (bitlean.optim.Muon8bit, torch.optim.Muon)),
    }
    for title, (shapes, makers) in contests.items():
        names = ("bitlean", "torch", "torchao")
        optimizers = build(dict(zip(names, makers, strict=False)), shapes, torch.float32)
        times = step_times(optimizers, rounds=40)
        yield [
            title,
            *(beside_bitlean(times, n) for n in names),
            bytes_per_weight(optimizers["bitlean"]),
        ]


def run(report, arguments):
    torch._dynamo.config.recompile_limit = 64
    header = ["Optimizer", "bitlean", "torch, 32 bits", "torchao", "bitlean's bytes per weight"]
    report.show("The further optimizers", header, optimizer_rows())
