"""A training step of bert-base, of SmolLM2 with QLoRA, and of the further optimizers."""

import copy
from functools import partial

import bitsandbytes
import torch
import torchao.optim
from torch import nn
from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig
from torchao.quantization import quantize_
from transformers import AutoModelForSequenceClassification, logging

import bitlean
from benchmarks import qlora
from benchmarks.optimizer_speed import bert_shapes, build, bytes_per_weight, step_times
from benchmarks.timing import beside_bitlean, speedup, time_in_turns


class FlatLinear8bitLt(bitsandbytes.nn.Linear8bitLt):
    """On a CPU, its weight gradient fails for inputs of three dimensions."""

    def forward(self, input):
        return super().forward(input.flatten(0, -2)).unflatten(0, input.shape[:-1])


def with_bitsandbytes(model):
    for parent in list(model.bert.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                layer = FlatLinear8bitLt(child.in_features, child.out_features)
                layer.load_state_dict(child.state_dict())
                setattr(parent, name, layer)
    return model


def with_torchao(model):
    def with_contiguous_gradient(module, inputs, output):  # which it needs
        output.register_hook(torch.Tensor.contiguous)

    for module in model.bert.modules():
        if type(module) is nn.Linear:
            module.register_forward_hook(with_contiguous_gradient)
    quantize_(model.bert, Int8MixedPrecisionTrainingConfig(module_swap=True))
    return model


def forward_and_backward(model, ids, labels, autocast=False):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(ids, labels=labels).loss
    loss.backward()


def bert_times():
    exact = AutoModelForSequenceClassification.from_pretrained("bert-base-uncased").train()
    batch = torch.randint(1000, 20000, (8, 64)), torch.randint(2, (8,))
    rounded = bitlean.quantize(copy.deepcopy(exact), "int8", trainable=True)
    calls = {
        "bitlean": partial(forward_and_backward, rounded, *batch),
        "torch fp32": partial(forward_and_backward, exact, *batch),
        "torch bf16 autocast": partial(forward_and_backward, exact, *batch, autocast=True),
        "bitsandbytes int8": partial(
            forward_and_backward, with_bitsandbytes(copy.deepcopy(exact)), *batch
        ),
        "torchao int8": partial(forward_and_backward, with_torchao(copy.deepcopy(exact)), *batch),
    }
    for call in calls.values():  # a short warm-up, since some take a minute a step
        call.func(call.args[0], batch[0][:2, :16], batch[1][:2], **call.keywords)
    return time_in_turns(calls, rounds=15, slow=6.0, warm_ups=0)


def qlora_times():
    ids = torch.randint(1000, 20000, (4, 128))
    calls = {name: partial(qlora.step, *make(), ids) for name, make in qlora.CONTENDERS.items()}
    for call in calls.values():
        call.func(*call.args[:2], ids[:1, :48])
    return time_in_turns(calls, rounds=9, slow=10.0, warm_ups=0)


def report_steps(report, title, headline, times):
    """The headline has the two fastest peers."""
    cells = {name: beside_bitlean(times, name) for name in times}
    report.table(title, ["", "Time"], cells.items())
    peers = sorted((name for name in times if "bitlean" not in name), key=partial(speedup, times))
    report.headline(headline, cells["bitlean"], {name: cells[name] for name in peers[:2]})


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
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch._dynamo.config.recompile_limit = 64
    report_steps(
        report,
        "bert-base, forward and backward",
        "bert-base in int8, forward and backward",
        bert_times(),
    )
    report_steps(
        report, "SmolLM2-135M, a QLoRA step", "A QLoRA step, with `use_int8_matmuls`", qlora_times()
    )
    header = ["Optimizer", "bitlean", "torch, 32 bits", "torchao", "bitlean's bytes per weight"]
    report.table("The further optimizers", header, optimizer_rows())
