"""How the time and memory to read and tokenize a fine-tune's file grow with its rows."""

import json
import tempfile
import tracemalloc
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from transformers import AutoTokenizer

from benchmarks import data, recipes
from benchmarks.timing import time_in_turns
from bitlean.cli.allocator import collecting_seldom
from bitlean.data.given import Reading
from bitlean.training.tasks import load_dataset
from bitlean.training.tokens import text_rows, windowed_rows

ROWS = (2_000, 20_000)


def records(folder):
    """By task. A number of five digits makes each row differ from those that it repeats."""
    texts, labels = data.sst2(folder, "train")
    return {
        "classification": (
            {"text": f"{text} {n:05}", "label": label}
            for n, (text, label) in enumerate(cycle(zip(texts, labels, strict=True)))
        ),
        "tagging": (
            {"tokens": [*row["tokens"], f"{n:05}"], "tags": [*row["tags"], "O"]}
            for n, row in enumerate(cycle(data.tagged_sentences(folder)))
        ),
        "embedding": (
            {"anchor": f"{text} {n:05}", "positive": f"{n:05} {text}"}
            for n, text in enumerate(cycle(texts))
        ),
    }


def read(task, path, tokenizer):
    texts = [row.texts for row in load_dataset(task, path, None, Reading(), 0.1, 0)[1].train]
    if task == "tagging":
        return [plan.rows for plan in windowed_rows(tokenizer, [text for (text,) in texts])]
    return text_rows(tokenizer, texts)


def peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def run(report, arguments):
    tokenizer, table = AutoTokenizer.from_pretrained(recipes.MINILM), []
    with tempfile.TemporaryDirectory() as folder, collecting_seldom():
        for task, rows in records(arguments.data).items():
            lines, calls = [*map(json.dumps, islice(rows, max(ROWS)))], {}
            for count in ROWS:
                (path := Path(folder, f"{count}.jsonl")).write_text("\n".join(lines[:count]))
                calls[count] = partial(read, task, path, tokenizer)
            times = time_in_turns(calls, rounds=7, slow=60, warm_ups=1)
            found = [(median(times[n].values()), peak_megabytes(calls[n])) for n in ROWS]
            cells = [
                f"{few:.2f}, {many:.2f} ({many / few:.1f}x)"
                for few, many in zip(*found, strict=True)
            ]
            table.append([task, *cells])
    report.show("Reading 2,000 and 20,000 rows", ["", "Seconds", "Peak MB"], table)
