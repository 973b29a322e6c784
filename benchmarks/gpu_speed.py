"""Optimizers, layers and the encoder on a CUDA device, with random weights. It needs no network."""

import random
import tempfile
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
import transformers
from torch import nn

import bitlean
from benchmarks.timing import milliseconds, ratio, time_in_turns
from bitlean.encoder import Encoder


def timed(calls, device, repeats=1, graphed=False):
    """In a graph, a short kernel's time is not hidden behind that of its launch."""

    def runner(call):
        def repeated():
            for _ in range(repeats):
                call()

        repeated()
        if graphed and device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                repeated()
        run = graph.replay if graphed and device.type == "cuda" else repeated
        return lambda: (run(), torch.get_device_module(device).synchronize(device))

    rounds = 15 if device.type == "cuda" else 1
    runs = {}
    for name, call in calls.items():
        try:
            runs[name] = runner(call)
        except Exception as error:
            if not name.startswith(("bitsandbytes", "torchao")):
                raise
            print(f"\n{name} failed, and is left out: {error!r}")
    times = time_in_turns(runs, rounds, warm_ups=0)
    return {name: {turn: t / repeats for turn, t in own.items()} for name, own in times.items()}


def report_times(report, title, times, ours):
    rows = [
        [name, milliseconds(times[name]), *(ratio(times, name, o) for o in ours)] for name in times
    ]
    report.table(title, ["", "Time", *(f"Over {name}'s" for name in ours)], rows)


def installed(*names):
    return [import_module(name) for name in names if find_spec(name.partition(".")[0])]


def optimizers(report, device, side, repeats):
    for dtype in (torch.float32, torch.bfloat16):
        params = [
            nn.Parameter(torch.randn(side, side, device=device, dtype=dtype)) for _ in range(15)
        ]
        for param in params:
            param.grad = 0.01 * torch.randn_like(param)
        makers = {
            "bitlean": bitlean.optim.AdamW8bit,
            "bitlean, paged": bitlean.optim.PagedAdamW8bit,
            "torch fused": partial(torch.optim.AdamW, fused=True),
        }
        peers = installed("bitsandbytes.optim", "torchao.optim") if device.type == "cuda" else []
        makers |= {peer.__name__: peer.AdamW8bit for peer in peers}
        calls = {name: make(params).step for name, make in makers.items()}
        # A step reads the gradient, and reads and writes the weight and two bytes of state.
        count = sum(param.numel() for param in params)
        source = torch.empty(
            count * (3 * dtype.itemsize + 4) // 16, dtype=torch.int64, device=device
        )
        calls["copying as many bytes"] = partial(torch.empty_like(source).copy_, source)
        report_times(
            report,
            f"AdamW8bit, {count:,} parameters of {dtype}",
            timed(calls, device, repeats),
            ["bitlean"],
        )


@torch.no_grad()
def layers(report, device, side, repeats):
    # Enough copies that no weight stays in the device's cache from one call to the next.
    def copies(scheme):
        made = [nn.Linear(side, side, False, device, torch.bfloat16) for _ in range(4)]
        return [bitlean.quantize(layer, scheme) if scheme else layer for layer in made]

    models = {scheme or "bf16": copies(scheme) for scheme in ("nf4", "int8", "fp8", None)}
    for peer in installed("bitsandbytes") if device.type == "cuda" else []:
        make = partial(peer.nn.Linear4bit, side, side, False, torch.bfloat16, quant_type="nf4")
        models["bitsandbytes nf4"] = [make().to(device) for _ in range(4)]
    for rows, ours in ((1, ["nf4"]), (side // 2, ["int8", "fp8"])):
        input = torch.randn(rows, side, device=device, dtype=torch.bfloat16)
        calls = {name: lambda own=own, x=input: [f(x) for f in own] for name, own in models.items()}
        for graphed in (False, True):
            title = f"Four layers of {side} by {side}, {rows} rows"
            if graphed:
                title += ", in a CUDA graph"
            report_times(report, title, timed(calls, device, repeats, graphed), ours)


@torch.no_grad()
def encoder(report, device, config, sentences):
    generator = random.Random(0)
    lengths = torch.tensor(sorted(generator.randint(8, 128) for _ in range(sentences)))
    ids, mask = (
        torch.randint(config.vocab_size, (sentences, 128)),
        torch.arange(128) < lengths[:, None],
    )
    model = transformers.BertForSequenceClassification(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        load = partial(
            Encoder.from_pretrained, folder, device=device, dtype=torch.float16, token_budget=2**16
        )
        calls = {
            f"bitlean {q or 'fp16'}": partial(load(q), ids, mask) for q in (None, "int8", "fp8")
        }
    model.to(device, torch.float16)

    def sorted_batches(size):
        logits = []
        for some, seen, own in zip(*(t.split(size) for t in (ids, mask, lengths)), strict=True):
            logits.append(model(*(t[:, : own[-1]].to(device) for t in (some, seen))).logits)
        return torch.cat(logits).cpu()

    ours = list(calls)
    calls |= {
        f"transformers fp16, sorted batches of {n}": partial(sorted_batches, n) for n in (64, 256)
    }
    report_times(
        report, f"bert-base, {sentences} sentences of 8 to 128 tokens", timed(calls, device), ours
    )


def run(report, arguments):
    if not torch.cuda.is_available():
        print("\ngpu_speed needs a CUDA device.")
        return
    transformers.logging.disable_progress_bar()
    device = torch.device("cuda", 0)
    fits_a_billion = torch.cuda.get_device_properties(device).total_memory > 60e9
    optimizers(report, device, 8192 if fits_a_billion else 2048, 3)
    layers(report, device, 8192, 5)
    encoder(report, device, transformers.BertConfig(), 2048)
