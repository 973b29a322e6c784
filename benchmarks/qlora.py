"""SmolLM2-135M in NF4 with an adapter of rank 16: what it has learned after some steps."""

import math
from functools import partial

import peft
import torch
from transformers import AutoTokenizer, BitsAndBytesConfig, logging

import bitlean
from benchmarks.language_model import MODEL, NF4, load
from benchmarks.perplexity import perplexity
from bitlean.integrations.transformers import BitleanConfig

STEPS, RATE, WINDOWS = 40, 5e-4, 24


def with_adapter(model):
    torch.manual_seed(0)
    config = bitlean.lora.get_loraconfig(model, 16, 32, True, include="layers")
    model = peft.get_peft_model(model, config).train()
    model.forward = torch.autocast("cpu", enabled=model.dtype is torch.bfloat16)(model.forward)
    return model, [param for param in model.parameters() if param.requires_grad]


def ours():
    model, params = with_adapter(load(BitleanConfig("nf4")))
    return bitlean.fuse(model), bitlean.optim.AdamW8bit(params, RATE)


def theirs(compute_dtype, dtype=torch.float32):
    config = BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=compute_dtype)
    model, params = with_adapter(load(config, dtype))
    # On a CPU, torch's optimizer is far faster than bitsandbytes' own.
    return model, torch.optim.AdamW(params, RATE, fused=True)


# Elsewhere, a step in bf16 takes minutes.
HAS_BF16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
CONTENDERS = {"bitlean": ours, "bitsandbytes, fp32": partial(theirs, torch.float32)}
if HAS_BF16:
    CONTENDERS["bitsandbytes, bf16 products"] = partial(theirs, torch.bfloat16)
    CONTENDERS["bitsandbytes, all in bf16"] = partial(theirs, torch.bfloat16, torch.bfloat16)


def step(model, optimizer, ids):
    optimizer.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()


def windows(folder, split, length):
    text = (folder / f"wikitext2_{split}.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    rows = ids[: len(ids) // length * length].view(-1, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def run(report, arguments):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    train = windows(arguments.data, "valid", 128)[: 2 * STEPS]
    test = windows(arguments.data, "test", 128)[:WINDOWS]

    def unfused():
        model, optimizer = ours()
        return bitlean.fuse(model, enabled=False), optimizer

    makers = {
        "bitlean": ours,
        "the same in float32, not fused": unfused,
        "bitsandbytes, fp32": CONTENDERS["bitsandbytes, fp32"],
    }

    def rows():
        for name, make in makers.items():
            model, optimizer = make()
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
            for ids in train.split(2):
                step(model, optimizer, ids)
                schedule.step()
            with torch.no_grad():
                found = perplexity(bitlean.fuse(model, enabled=False).eval(), test)
            yield [name, f"{math.log(found):.4f}", f"{found:.3f}"]

    report.table("SmolLM2-135M after QLoRA", ["", "Loss", "Perplexity"], rows())
