"""SmolLM2-135M: what quantizing does to its perplexity on WikiText-2."""

import math
import statistics

import torch
from transformers import AutoTokenizer, logging

from benchmarks.language_model import CONTENDERS, MODEL

WINDOWS, WINDOW = 32, 512


def perplexity(model, windows):
    losses = [float(model(ids, labels=ids).loss) for ids in windows.split(1)]
    return math.exp(statistics.mean(losses))


@torch.no_grad()
def run(report, arguments):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = (arguments.data / "wikitext2_test.txt").read_text(encoding="utf-8")[:200_000]
    windows = tokenizer(text, return_tensors="pt").input_ids[0, : WINDOWS * WINDOW].view(-1, WINDOW)
    skipped = ("bf16", "no threshold", "head and table")
    scores = {
        n: perplexity(make(), windows) for n, make in CONTENDERS.items() if not n.endswith(skipped)
    }
    rows = [[n, f"{s:.3f}", f"{s / scores['torch fp32'] - 1:+.2%}"] for n, s in scores.items()]
    report.table("SmolLM2-135M, perplexity", ["Model", "Perplexity", "Against fp32"], rows)
