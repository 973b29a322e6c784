"""llama.cpp's programs, and the models that both sides run."""

import json
import subprocess
from pathlib import Path

import torch
import transformers

from bitlean.cli.main import main
from bitlean.files.hub import SIDE_FILES, WEIGHT_FILES, model_folder

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = Path(__file__).parents[1] / "build" / "gguf"  # they take minutes to make, so they stay


def call(arguments, program, *flags):
    command = [arguments.llama_cpp / f"llama-{program}", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done.stdout if program == "bench" else done.stdout + done.stderr


def seconds(arguments, file, flash, prompt, new):
    """By its own clock, which leaves out loading, tokenizing and sampling."""
    flags = ["-m", file, "-t", torch.get_num_threads(), "-fa", flash, "-p", prompt, "-n", new]
    flags += ["-r", 1, "-o", "json"]
    if file.stat().st_size > 2**29 and not new:
        flags.append("--no-warmup")
    return json.loads(call(arguments, "bench", *flags))[0]["avg_ns"] / 1e9


def small():
    return model_folder(SMALL, SIDE_FILES + WEIGHT_FILES)


def large():
    """TinyLlama's shape, 1.1 billion weights, at random."""
    if not (folder := FILES / "random-1.1B").exists():
        config = transformers.LlamaConfig(
            hidden_size=2048,
            intermediate_size=5632,
            num_hidden_layers=22,
            num_key_value_heads=4,
            vocab_size=49152,
            max_position_embeddings=16384,
        )
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config).bfloat16()
        for param in model.to_empty(device="cpu").parameters():
            param.data.copy_(torch.randn(param.shape) * 0.02 + (param.ndim == 1))
        model.save_pretrained(unfinished := folder.with_name("unfinished"))
        transformers.AutoTokenizer.from_pretrained(small()).save_pretrained(unfinished)
        unfinished.rename(folder)
    return folder


def exported(folder, name, kind, *flags):
    if not (path := FILES / f"{name}.gguf").exists():
        assert (
            main(["convert", str(folder), "-o", str(path), "--quant", kind, *map(str, flags)]) == 0
        )
    return path
