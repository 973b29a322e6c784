"""How the time and memory to read and tokenize a fine-tune's file grow with its rows."""

import json
import tempfile
import time
import tracemalloc
from itertools import cycle, islice
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import data, recipes
from bitlean.data.given import Reading
from bitlean.training.tasks import load_dataset
from bitlean.training.tokens import text_rows, windowed_rows

ROWS = (2_000, 20_000)


def records(folder):
    """By task. A number makes each row differ from those that it repeats."""
    texts, labels = data.sst2(folder, "train")
    return {
        "classification": (
            {"text": f"{text} {n}", "label": label}
            for n, (text, label) in enumerate(cycle(zip(texts, labels, strict=True)))
        ),
        "tagging": (
            {"tokens": [*row["tokens"], str(n)], "tags": [*row["tags"], "O"]}
            for n, row in enumerate(cycle(data.tagged_sentences(folder)))
        ),
        "embedding": (
            {"anchor": f"{text} {n}", "positive": f"{n} {text}"}
            for n, text in enumerate(cycle(texts))
        ),
    }


def read(task, path, tokenizer):
    texts = [row.texts for row in load_dataset(task, path, None, Reading(), 0.1, 0)[1].train]
    if task == "tagging":
        return [plan.rows for plan in windowed_rows(tokenizer, [text for (text,) in texts])]
    return text_rows(tokenizer, texts)


def costs(*given):
    started = time.perf_counter()
    read(*given)
    seconds = time.perf_counter() - started
    tracemalloc.start()
    read(*given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def run(report, arguments):
    tokenizer, table = AutoTokenizer.from_pretrained(recipes.MINILM), []
    with tempfile.TemporaryDirectory() as folder:
        for task, rows in records(arguments.data).items():
            found = []
            for count in ROWS:
                (path := Path(folder, "rows.jsonl")).write_text(
                    "\n".join(map(json.dumps, islice(rows, count)))
                )
                found.append(costs(task, path, tokenizer))
            cells = [
                f"{few:.2f}, {many:.2f} ({many / few:.1f}x)"
                for few, many in zip(*found, strict=True)
            ]
            table.append([task, *cells])
    report.table("Reading 2,000 and 20,000 rows", ["", "Seconds", "Peak MB"], table)
