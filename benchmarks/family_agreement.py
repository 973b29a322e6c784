"""Each family at a toy size, through both converters and both engines, beside transformers."""

import copy
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import llama_cpp
from bitlean.cli.main import main
from bitlean.decoder import Decoder
from tests.decoder.language_models import STORABLE, save_language_model, sentencepiece
from tests.families import LANGUAGE_MODELS, random_model

CONTEXT = 256  # past the toys' windows, and LongRoPE's limit
# In one process, since its imports take longer than a toy does.
CONVERT = """
import runpy, sys, traceback
from transformers.models.auto import tokenization_auto
# Else a family's own rule for words replaces that of the toy's tokenizer.
tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS.clear()
script, *folders = sys.argv[1:]
for folder in folders:
    sys.argv = [script, folder, "--outtype", "f32", "--outfile", folder + "/theirs.gguf"]
    sys.argv += ["--no-mtp"] if "qwen3_5" in folder else []
    try:
        runpy.run_path(script, run_name="__main__")
    except BaseException:
        traceback.print_exc()
"""


def saved(folder, family):
    """Its converter takes only tokenizers that it knows, and for Gemma only one kind."""
    if family.startswith("gemma"):
        sizes = {"vocab_size_per_layer_input": (size := sentencepiece().get_vocab_size())}
        save_language_model(folder, family, sentencepiece, **STORABLE[family])
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(llama_cpp.small())
        tokenizer.save_pretrained(folder)
        sizes, size = {}, len(tokenizer)
    model = random_model(family, "ForCausalLM", **STORABLE[family] | sizes, vocab_size=size)
    model.save_pretrained(folder)
    assert main(["convert", str(folder), "-o", str(folder / "ours.gguf"), "--quant", "f16"]) == 0
    # It knows these two only by the words of their published configs.
    config = (path := folder / "config.json").read_text()
    if family.startswith("granitemoehybrid"):
        config = config.replace('"full_attention"', '"attention"')
    path.write_text(
        config.replace("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")
    )
    return model.requires_grad_(False)


def by_llama_cpp(arguments, file, text):
    """Return the ids that it read, and its log-probabilities from the middle on."""
    flags = ["-m", file, "-f", text, "-c", CONTEXT, "-b", CONTEXT, "--chunks", 1, "-fa", "off"]
    flags += [
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "--kl-divergence-base",
        kept := file.with_suffix(".kld"),
    ]
    llama_cpp.call(arguments, "perplexity", *flags)
    _, words, _, *ids = np.fromfile(kept, np.int32, 3 + CONTEXT, offset=8).tolist()
    rows = np.fromfile(kept, np.uint16, offset=20 + 4 * CONTEXT).reshape(CONTEXT // 2 - 1, -1)
    scales, least = rows[:, :4].copy().view(np.float32).T[:, :, None]
    return torch.tensor([ids]), torch.from_numpy(rows[:, 4 : 4 + words] * scales + least)


def as_llama_cpp_runs(model):
    """It always rounds the ends of YaRN's ramp, which gpt-oss does not, in any file."""
    if model.config.model_type != "gpt_oss":
        return model
    config = copy.deepcopy(model.config)
    config.rope_parameters["truncate"] = True
    rounded = type(model)(config).eval().requires_grad_(False)
    rounded.load_state_dict(model.state_dict())
    return rounded


def distance(found, model, ids):
    """The median over tokens of the error of the log-probabilities, over their spread."""
    expected = model(ids).logits[0, CONTEXT // 2 : -1].log_softmax(-1)
    return f"{((found - expected).std(-1) / expected.std(-1)).median():.0e}"


def run(report, arguments):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folders = {family: Path(name, family.replace(" ", "-")) for family in LANGUAGE_MODELS}
        models = {family: saved(folder, family) for family, folder in folders.items()}
        source = arguments.llama_cpp_source
        command = [
            sys.executable,
            "-c",
            CONVERT,
            source / "convert_hf_to_gguf.py",
            *folders.values(),
        ]
        paths = {"PYTHONPATH": f"{source}{os.pathsep}{source / 'gguf-py'}"}
        log = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True).stderr
        print(*(line for line in log.splitlines() if "Error" in line), sep="\n")
        text = Path(name, "text")
        text.write_text((arguments.data / "wikitext2_test.txt").read_text("utf-8")[:6000], "utf-8")
        rows = []
        for family, folder in folders.items():
            ids, found = by_llama_cpp(arguments, folder / "ours.gguf", text)
            error = distance(found, as_llama_cpp_runs(models[family]), ids)
            rows.append([family, error, "not converted"])
            if (theirs := folder / "theirs.gguf").exists():
                found = Decoder.from_pretrained(theirs, None)(ids).logits[0, CONTEXT // 2 : -1]
                rows[-1][2] = distance(found, models[family], ids)
            print(*rows[-1], sep=" | ", flush=True)
    header = ["Error", "llama.cpp on our F16 file", "bitlean on its converter's F32 file"]
    report.show("Each family in both engines", header, rows)
