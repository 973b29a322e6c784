"""Checks an installed bitlean: `python smoke.py --native` or `--reference`, and `--commands`."""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import bitlean
from bitlean.native.library import select_kernels

CHECKOUT = Path(__file__).resolve().parents[2]

parser = argparse.ArgumentParser(description=__doc__)
kernels = parser.add_mutually_exclusive_group(required=True)
kernels.add_argument("--native", action="store_true")
kernels.add_argument("--reference", action="store_true")
parser.add_argument(
    "--commands", action="store_true", help="also finetune, predict, chat and serve"
)
arguments = parser.parse_args()

assert CHECKOUT / "src" not in Path(bitlean.__file__).resolve().parents, (
    "this is the checkout's own"
)
assert bool(select_kernels().library) == arguments.native, select_kernels().reason
with warnings.catch_warnings(record=True, action="always") as caught:
    layer = bitlean.quantize(torch.nn.Linear(256, 256), trainable=True)
    before, optimizer = layer.weight.clone(), bitlean.optim.AdamW8bit(layer.parameters())
    layer(torch.randn(9, 256)).square().mean().backward()
    optimizer.step()
assert 0 < (layer.weight - before).abs().max() < 2e-3
assert sum("without a C++ compiler" in str(w.message) for w in caught) == arguments.reference

if arguments.commands:
    with tempfile.TemporaryDirectory() as folder:
        sys.path.append(str(CHECKOUT))
        from tests.decoder.language_models import save_language_model
        from tests.processes import serving
        from tests.tiny_models import save_tiny_model

        save_tiny_model(f"{folder}/base")
        save_language_model(f"{folder}/chat")
        Path(folder, "rows.csv").write_text("text,label\n" + "great,yes\nawful,no\n" * 16)

        def run(words):
            command = [sys.executable, "-m", "bitlean", *words.split()]
            return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout

        run("finetune base rows.csv -o model --lr 3e-3 --epochs 20")
        labels = [json.loads(line)["label"] for line in run("predict model rows.csv").splitlines()]
        assert labels == ["yes", "no"] * 16
        reply = run("chat chat --prompt hello --max-new-tokens 8").decode()
        with serving("model", "chat", cwd=folder) as server:
            assert server.post("/predict", json={"inputs": "awful"}).json()[0]["label"] == "no"
            body = {
                "messages": [{"role": "user", "content": "hello"}],
                "max_tokens": 8,
                "temperature": 0,
            }
            (choice,) = server.post("/v1/chat/completions", json=body).json()["choices"]
            assert choice["message"]["content"] + "\n" == reply
print(f"bitlean {bitlean.__version__} on {select_kernels().name}, torch {torch.__version__}")
