"""The newer families' LoRA steps beside PEFT's, and the memory of QLoRA on SmolLM3-3B."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import peft
import torch
import transformers

import bitlean
from benchmarks import families
from benchmarks.timing import beside_bitlean, time_in_turns

TOKENS = 512
# Linux's own mark, since ru_maxrss starts from the parent's size.
MEASURED = """
import sys
from bitlean.cli.main import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def lora_step(folder, is_fused):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"
    )
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    model = bitlean.fuse(model) if is_fused else model

    def step(ids):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def report_steps(report, arguments):
    rows, ids = [], torch.randint(1000, 20000, (2, TOKENS // 2))
    for name in families.chosen(arguments, ["granite-4.0-350m", "Qwen3.5-0.8B"]):
        folder = families.folder_of(name)
        steps = {"bitlean": lora_step(folder, True), "PEFT": lora_step(folder, False)}
        for step in steps.values():
            step(ids[:1, :16])  # which makes the optimizer's state
        calls = {who: partial(step, ids) for who, step in steps.items()}
        times = time_in_turns(calls, rounds=3, slow=float("inf"), warm_ups=0)
        rows.append([name, *(beside_bitlean(times, who) for who in steps)])
        del steps, calls
    if rows:
        report.table("The newer families, a LoRA step", ["", "bitlean", "PEFT, fp32"], rows)


def report_memory(report, arguments):
    text = (arguments.data / "wikitext2_valid.txt").read_text("utf-8")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        for file, part in (("train", text[:6000]), ("eval", text[6000:8400])):
            (work / f"{file}.jsonl").write_text(json.dumps({"text": part}) + "\n")
        command = [
            "finetune",
            families.folder_of("SmolLM3-3B"),
            work / "train.jsonl",
            "-o",
            work / "out",
        ]
        command += [
            "--eval",
            work / "eval.jsonl",
            "--task",
            "causal-lm",
            "--lora",
            16,
            "--quant",
            "nf4",
        ]
        command += ["--max-length", TOKENS, "--batch-size", 1, "--epochs", 1]
        started = time.perf_counter()
        printed = subprocess.check_output(
            [sys.executable, "-c", MEASURED, *map(str, command)], text=True
        )
        print(printed)
    peak, seconds = int(printed.split()[-1]) * 1024 / 1e9, time.perf_counter() - started
    header = ["", "Peak resident memory", "Time"]
    report.table(
        "QLoRA of SmolLM3-3B", header, [["The whole command", f"{peak:.2f} GB", f"{seconds:.0f} s"]]
    )


def run(report, arguments):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    report_steps(report, arguments)
    if families.chosen(arguments, ["SmolLM3-3B"]):
        report_memory(report, arguments)
