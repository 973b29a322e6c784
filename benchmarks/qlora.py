"""SmolLM2-135M in NF4 with an adapter of rank 16: the perplexity after training."""

from functools import partial

import peft
import torch
from transformers import AutoTokenizer, BitsAndBytesConfig, logging

import bitlean
from benchmarks.language_model import MODEL, NF4, load
from benchmarks.perplexity import perplexity
from bitlean.integrations.transformers import BitleanConfig

STEPS, RATE, WINDOWS = 60, 5e-4, 64


def with_adapter(model):
    torch.manual_seed(0)
    config = bitlean.lora.get_loraconfig(model, 16, 32, True, include="layers")
    model = peft.get_peft_model(model, config).train()
    model.forward = torch.autocast("cpu", enabled=model.dtype is torch.bfloat16)(model.forward)
    return model, [param for param in model.parameters() if param.requires_grad]


def ours(int8_matmuls, dtype=torch.float32):
    model, params = with_adapter(load(BitleanConfig("nf4"), dtype))
    return bitlean.lora.use_int8_matmuls(model, int8_matmuls), bitlean.optim.AdamW8bit(params, RATE)


def theirs(compute_dtype, dtype=torch.float32):
    config = BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=compute_dtype)
    model, params = with_adapter(load(config, dtype))
    # On a CPU, torch's optimizer is far faster than bitsandbytes' own.
    return model, torch.optim.AdamW(params, RATE, fused=True)


CONTENDERS = {
    "bitlean": partial(ours, True),
    "bitlean, without use_int8_matmuls": partial(ours, False),
    "bitsandbytes, fp32": partial(theirs, torch.float32),
    "bitsandbytes, bf16 products": partial(theirs, torch.bfloat16),
}
if torch.ops.mkldnn._is_mkldnn_bf16_supported():
    CONTENDERS["bitlean, without it, all in bf16"] = partial(ours, False, torch.bfloat16)
    CONTENDERS["bitsandbytes, all in bf16"] = partial(theirs, torch.bfloat16, torch.bfloat16)


def step(model, optimizer, ids):
    optimizer.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()


def run(report, arguments):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def windows(split):
        text = (arguments.data / f"wikitext2_{split}.txt").read_text(encoding="utf-8")
        ids = tokenizer(text, return_tensors="pt").input_ids[0]
        rows = ids[: len(ids) // 128 * 128].view(-1, 128)
        return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

    train, test = windows("valid")[: 4 * STEPS], windows("test")[:WINDOWS]

    def rows():
        for name in ("bitlean", "bitsandbytes, fp32"):
            model, optimizer = CONTENDERS[name]()
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
            for ids in train.split(4):
                step(model, optimizer, ids)
                schedule.step()
            with torch.no_grad():
                yield [name, f"{perplexity(model, test):.3f}"]

    report.table("SmolLM2-135M after QLoRA", ["", "Perplexity"], rows())
