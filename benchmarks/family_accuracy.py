"""The families that have real weights: Decoder's divergence from float, as rounded at load."""

import torch

from benchmarks import families, llama_cpp
from bitlean.decoder import Decoder

WINDOWS = 3  # of 512 tokens
SCHEMES = ("int8", "int4")


def log_probabilities(folder, quant, text):
    decoder = Decoder.from_pretrained(folder, quant)
    ids = torch.tensor(decoder.generator.prompts.of_text(text)[: 512 * WINDOWS])
    return decoder(ids.view(WINDOWS, -1)).logits.log_softmax(-1)


def run(report, arguments):
    text, rows = (arguments.data / "wikitext2_test.txt").read_text("utf-8")[:20000], []
    folders = {name: families.folder_of(name) for name in families.chosen(arguments, families.REAL)}
    for name, folder in {"SmolLM2-135M": llama_cpp.small(), **folders}.items():
        exact = log_probabilities(folder, None, text)
        rounded = (log_probabilities(folder, scheme, text) for scheme in SCHEMES)
        rows.append([name, *(f"{(exact.exp() * (exact - r)).sum(-1).mean():.4f}" for r in rounded)])
    report.table("Decoder's divergence", ["KL from float", *SCHEMES], rows)
