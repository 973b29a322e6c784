"""One epoch of SST-2 with `bitlean finetune`, on AdamW8bit and on torch's AdamW."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import print_table

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def finetune(data, optimizer, seed):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "bitlean", "finetune", MODEL, data / "sst2_train.tsv"]
        command += ["--eval", data / "sst2_dev.tsv", "-o", folder, "--epochs", "1"]
        command += ["--optimizer", optimizer, "--seed", str(seed)]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return json.loads(Path(folder, "bitlean_finetune.json").read_text())["results"]


def run(arguments):
    if arguments.data is None:
        print("\nThe fine-tune is skipped: it needs SST-2, in the folder that --data names.")
        return
    runs = {"adamw8bit": [], "torch": []}
    for seed in range(arguments.seeds):
        for optimizer, results in runs.items():
            results.append(finetune(arguments.data, optimizer, seed))
    rows = [
        [
            optimizer,
            ", ".join(f"{result['accuracy']:.4f}" for result in results),
            f"{statistics.mean(result['accuracy'] for result in results):.4f}",
            f"{results[0]['optimizer_bytes'] / 1e6:.1f} MB",
        ]
        for optimizer, results in runs.items()
    ]
    print_table("MiniLM on SST-2", ["--optimizer", "Accuracy by seed", "Mean", "State"], rows)
