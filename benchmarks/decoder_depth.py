"""Decoder beside llama.cpp after 8,192 tokens: the next 512 of a prompt, and generating."""

import json
import statistics
import time

import torch

from benchmarks import llama_cpp
from bitlean.decoder import Decoder
from bitlean.engine.cache_layout import PAGE_TOKENS

DEPTH, PROMPT, NEW, ROUNDS = 8192, 512, 16, 3
# Its weights' type, flash attention, and its cache's type.
SETTINGS = [("q4_0", 1, "f16"), ("iq4_nl", 0, "f16"), ("iq4_nl", 1, "q8_0")]


def theirs(arguments, folder, kind, flash, cache):
    """Tokens per second on the prompt, and generating."""
    file = llama_cpp.exported(folder, f"1.1B-{kind}", kind, "--no-calibration")
    flags = ["-m", file, "-t", torch.get_num_threads(), "-fa", flash, "-ctk", cache, "-ctv", cache]
    flags += ["-d", DEPTH, "-p", PROMPT, "-n", NEW, "-r", ROUNDS, "--no-warmup", "-o", "json"]
    tests = json.loads(llama_cpp.call(arguments, "bench", *flags))
    return [statistics.median(test["samples_ts"]) for test in tests]


def ours(decoder, context, first_ids):
    def rate(prompt, new):
        """The context is in the cache, and what follows it never is."""
        ids = context + [next(first_ids)] * prompt
        started = time.perf_counter()
        decoder.generate(ids, max_new_tokens=new, min_new_tokens=new, speculate=False)
        return max(prompt, new) / (time.perf_counter() - started)

    works = (PROMPT, 1), (1, NEW)
    return [statistics.median(rate(*work) for _ in range(ROUNDS)) for work in works]


def run(report, arguments):
    decoder = Decoder.from_pretrained(folder := llama_cpp.large(), "int4")
    context, first_ids = list(range(100, 100 + DEPTH)), iter(range(5, 100))
    decoder.generate(context, max_new_tokens=1)
    config = json.loads((folder / "config.json").read_text())
    elements = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    own = sum(pool.page_bytes for pool in decoder.generator.model.memories.layout.pools)
    rows, all_ours = [], []
    for kind, flash, cache in SETTINGS:
        peer = theirs(arguments, folder, kind, flash, cache)
        all_ours.append(ours(decoder, context, first_ids))
        name = f"llama.cpp, {kind.upper()}, {'flash attention, ' * flash}a cache in {cache.upper()}"
        cells = [f"{b:.1f} ({a / b:.2f}x)" for a, b in zip(all_ours[-1], peer, strict=True)]
        rows.append([name, *cells, f"{elements * (2 if cache == 'f16' else 34 / 32):,.0f}"])
    rates = [f"{statistics.median(some):.1f}" for some in zip(*all_ours, strict=True)]
    header = ["Tokens/s", f"The next {PROMPT}", "Generating", "Bytes for a token of context"]
    report.table("At depth", header, [["bitlean, int4", *rates, f"{own // PAGE_TOKENS:,}"], *rows])
