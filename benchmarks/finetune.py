"""One epoch of SST-2 with `bitlean finetune`, as it runs by default and on plain torch."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FLAGS = {
    "fused int8, AdamW8bit": [],
    "fp32, torch's AdamW": ["--precision", "fp32", "--optimizer", "torch"],
    "bf16 autocast, torch's AdamW": ["--precision", "bf16", "--optimizer", "torch"],
}


def finetune(data, flags, seed):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "bitlean", "finetune", MODEL, data / "sst2_train.tsv"]
        command += ["--eval", data / "sst2_dev.tsv", "-o", folder, "--epochs", "1"]
        started = time.perf_counter()
        subprocess.run([*command, *flags, "--seed", str(seed)], check=True, stdout=sys.stderr)
        record = json.loads(Path(folder, "bitlean_finetune.json").read_text())
        return record["results"] | {"seconds": time.perf_counter() - started}


def run(report, arguments):
    runs = {name: [] for name in FLAGS}
    for seed in range(arguments.seeds):
        for name, results in runs.items():
            results.append(finetune(arguments.data, FLAGS[name], seed))
    rows = [
        [
            name,
            ", ".join(f"{result['accuracy']:.4f}" for result in results),
            f"{statistics.mean(result['accuracy'] for result in results):.4f}",
            ", ".join(f"{result['seconds']:.0f}" for result in results),
            f"{results[0]['optimizer_bytes'] / 1e6:.1f} MB",
        ]
        for name, results in runs.items()
    ]
    header = ["", "Accuracy by seed", "Mean", "Seconds of the command", "State"]
    ours, exact, _ = report.table("MiniLM on SST-2", header, rows).values()
    report.headline(
        "MiniLM's accuracy on SST-2, trained in int8", ours["Mean"], {"fp32": exact["Mean"]}
    )
