"""One epoch of SST-2 as a whole command: `bitlean finetune`, and a script with Trainer."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.recipes import MINILM, SST2_BATCH, SST2_RATE


def python(*words):
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def ours(data, folder, seed):
    files = [data / "sst2_train.tsv", "--eval", data / "sst2_dev.tsv", "-o", folder]
    settings = ["--epochs", 1, "--lr", SST2_RATE, "--batch-size", SST2_BATCH]
    python("bitlean", "finetune", MINILM, *files, *settings, "--seed", seed)
    return json.loads(Path(folder, "bitlean_finetune.json").read_text())["results"]["accuracy"]


def trainer(precision, data, folder, seed):
    return float(python("benchmarks.recipes", data, folder, seed, precision).split()[-1])


def run(report, arguments):
    commands = {"bitlean finetune": ours, "Trainer, fp32": partial(trainer, "fp32")}
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        commands["Trainer, bf16 autocast"] = partial(trainer, "bf16")
    scores, seconds = ({name: [] for name in commands} for _ in range(2))
    for seed in range(arguments.seeds):
        for name, command in commands.items():
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                scores[name].append(command(arguments.data, folder, seed))
                seconds[name].append(time.perf_counter() - started)
    rows = [
        [
            name,
            ", ".join(f"{score:.4f}" for score in scores[name]),
            f"{statistics.mean(scores[name]):.4f}",
            ", ".join(f"{some:.0f}" for some in seconds[name]),
            f"{sum(seconds[name]) / sum(seconds['bitlean finetune']):.2f}x",
        ]
        for name in commands
    ]
    header = ["", "Accuracy by seed", "Mean", "Seconds", "Over bitlean"]
    report.table("MiniLM on SST-2", header, rows)
    means = {name: statistics.mean(times) for name, times in seconds.items()}
    own, peer = means.pop("bitlean finetune"), min(means, key=means.get)
    job = "Fine-tuning MiniLM on SST-2, the whole command"
    report.headline(job, f"{own:.0f} s", f"{peer}, {means[peer]:.0f} s", means[peer] / own)
