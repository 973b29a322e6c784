"""Whole training steps with `bitlean.fuse`: of MiniLM and bert-base, and of SmolLM2 with QLoRA."""

import copy
from functools import partial

import bitsandbytes
import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

import bitlean
from benchmarks import data, qlora
from benchmarks.timing import beside_bitlean, milliseconds, speedup, time_in_turns

# And the rounds that each is timed for.
CLASSIFIERS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", 9),
    "bert-base": ("google-bert/bert-base-uncased", 5),
}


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


def classifier_steps(name):
    """Each takes a batch through forward, backward and the optimizer."""
    exact = AutoModelForSequenceClassification.from_pretrained(name).train()
    adamw = partial(torch.optim.AdamW, fused=True)
    contenders = {
        "bitlean": (bitlean.fuse(copy.deepcopy(exact)), adamw, False),
        "torch fp32": (exact, adamw, False),
        "bitsandbytes int8": (with_bitsandbytes(copy.deepcopy(exact)), adamw, False),
    }
    if qlora.HAS_BF16:
        contenders["torch bf16 autocast"] = copy.deepcopy(exact), adamw, True

    def step(model, optimizer, autocast, batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()

    return {
        contender: partial(step, model, make(model.parameters(), lr=1e-5), autocast)
        for contender, (model, make, autocast) in contenders.items()
    }


def batches_for(name, folder):
    """The middle 32 by length of 400 sentences: as little padding as Trainer's groups have."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    sentences = sorted(
        data.sst2(folder, "train")[0][:400], key=lambda text: len(tokenizer(text).input_ids)
    )
    texts = {
        "32 sentences": sentences[184:216],
        "8 by 256 tokens": data.passages(folder, tokenizer, 8, 256),
    }
    return {
        title: {
            **tokenizer(some, padding=True, return_tensors="pt"),
            "labels": torch.arange(len(some)) % 2,
        }
        for title, some in texts.items()
    }


def race(steps, batch, small_batch, rounds):
    """Peers that take over 1.3 times as long as the fastest one are timed once."""
    for step in steps.values():
        step(small_batch)  # which makes the optimizer's state
    calls = {name: partial(step, batch) for name, step in steps.items()}
    first = time_in_turns(calls, rounds=1, warm_ups=0)
    best = min(times[0] for name, times in first.items() if name != "bitlean")
    close = {
        name: call
        for name, call in calls.items()
        if first[name][0] < 1.3 * best or name == "bitlean"
    }
    return first | time_in_turns(close, rounds, slow=float("inf"), warm_ups=0)


def fastest_peer(times):
    return min((name for name in times if name != "bitlean"), key=partial(speedup, times))


def headline(report, job, times):
    peer = fastest_peer(times)
    ours, theirs = (milliseconds(times[name]) for name in ("bitlean", peer))
    report.headline(job, ours, f"{peer}, {theirs}", speedup(times, peer))


def report_classifiers(report, folder):
    rows = []
    for title, (name, rounds) in CLASSIFIERS.items():
        steps = classifier_steps(name)
        for workload, batch in batches_for(name, folder).items():
            times = race(
                steps,
                batch,
                {
                    key: value[:2, :16] if value.ndim > 1 else value[:2]
                    for key, value in batch.items()
                },
                rounds,
            )
            rows.append([f"{title}, {workload}", *(beside_bitlean(times, n) for n in steps)])
            if title == "bert-base" and workload == "32 sentences":
                headline(report, f"A training step of {rows[-1][0]}", times)
    report.table("A training step", ["", *steps], rows)


def report_qlora(report, folder):
    ids = qlora.windows(folder, "valid", 256)[:2]
    steps = {name: partial(qlora.step, *make()) for name, make in qlora.CONTENDERS.items()}
    times = race(steps, ids, ids[:1, :48], rounds=7)
    cells = {name: beside_bitlean(times, name) for name in times}
    report.table("SmolLM2-135M, a QLoRA step", ["", "Time"], cells.items())
    headline(report, "A QLoRA step of SmolLM2-135M", times)


def run(report, arguments):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    report_classifiers(report, arguments.data)
    report_qlora(report, arguments.data)
