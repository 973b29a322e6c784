"""A tagger, an embedder and a reranker: `bitlean.finetune`, and the usual recipe in float32."""

import contextlib
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial

from transformers import logging

import bitlean
from benchmarks import data, recipes
from bitlean.training.metrics import METRICS, metrics_in

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def jobs(folder):
    """By task: the model, the rows to train and to measure on, and the settings."""
    tagged = data.tagged_sentences(folder)
    train, test = (data.first_sentences(folder, split) for split in ("valid", "test"))
    # A query's own paragraph, the next, which is mostly on its subject, and one from far away.
    judged = [
        {
            "query": train[i]["anchor"],
            "passage": train[i + step]["positive"],
            "label": int(not step),
        }
        for i in range(0, len(train) - 1, 5)
        for step in (0, 1, -500)
    ]
    short = {"epochs": 1, "lr": 2e-5}
    return {
        "tagging": (recipes.MINILM, tagged[:800], tagged[800:], {"epochs": 4, "lr": 3e-4}),
        "embedding": (recipes.MINILM, train, test, short | {"max_length": 64, "batch_size": 32}),
        "reranking": (RERANKER, judged, test[:150], short | {"max_length": 96}),
    }


def ours(task, name, rows, folder, **options):
    return bitlean.finetune(name, rows, folder, task, eval=rows[:12], **options)["training_seconds"]


def run(report, arguments):
    logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    table = []
    for task, (name, train, test, options) in jobs(arguments.data).items():
        trainers = {"bitlean": partial(ours, task), "the usual recipe": getattr(recipes, task)}
        for trainer in trainers.values():  # so that neither is timed with imports
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
                trainer(name, train[:40], folder, seed=0, **options | {"epochs": 0.3})
        runs = {who: [] for who in trainers}
        for seed in range(arguments.seeds):
            for who, trainer in trainers.items():
                with (
                    tempfile.TemporaryDirectory() as folder,
                    contextlib.redirect_stdout(sys.stderr),
                ):
                    started = time.perf_counter()
                    training = trainer(name, train, folder, seed=seed, **options)
                    whole = time.perf_counter() - started
                    results = bitlean.evaluate(folder, test, task, quant="int8")
                metric, score = next(iter(metrics_in(results).items()))
                runs[who].append((score, training, whole))
        means = {who: [*map(statistics.mean, zip(*runs[who], strict=True))] for who in runs}
        for who, (score, *seconds) in means.items():
            scores = ", ".join(f"{100 * score:.1f}" for score, *_ in runs[who])
            times = [
                f"{some:.1f} s" + ("" if who == "bitlean" else f" ({some / own:.2f}x)")
                for some, own in zip(seconds, means["bitlean"][1:], strict=True)
            ]
            table.append(
                [f"{task}, {who}", METRICS[metric].name, scores, f"{100 * score:.1f}", *times]
            )
        print(*table[-2:], sep="\n", file=sys.stderr)
    header = ["", "Metric", "By seed", "Mean", "Training", "With loading and saving"]
    report.show("Other tasks", header, table)
