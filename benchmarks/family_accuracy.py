"""The newer families that have real weights: int8's divergence from float."""

import torch

from benchmarks import families
from bitlean.decoder import Decoder

WINDOWS = 3  # of 512 tokens


def run(report, arguments):
    text, rows = (arguments.data / "wikitext2_test.txt").read_text("utf-8")[:20000], []
    for name in families.chosen(arguments, families.REAL):
        found = []
        for quant in (None, "int8"):
            decoder = Decoder.from_pretrained(families.folder_of(name), quant)
            ids = torch.tensor(decoder.generator.prompts.of_text(text)[: 512 * WINDOWS])
            found.append(decoder(ids.view(WINDOWS, -1)).logits.log_softmax(-1))
            del decoder
        exact, ours = found
        rows.append([name, f"{(exact.exp() * (exact - ours)).sum(-1).mean():.4f}"])
    report.table("The newer families in int8", ["", "KL from float"], rows)
