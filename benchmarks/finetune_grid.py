"""A tagger, an embedder and a reranker with no flags, beside a grid of rates and epochs."""

import json
import sys
import tempfile
import warnings
from itertools import product
from pathlib import Path

import bitlean
from benchmarks import data, recipes
from benchmarks.finetune_tasks import RERANKER
from bitlean.training.metrics import METRICS, metrics_in


def jobs(folder):
    """By task: the model, the rows to train and to measure on, and the tokens that it reads."""
    tagged = data.tagged_sentences(folder)
    train, test = (data.first_sentences(folder, split) for split in ("valid", "test"))
    return {
        "tagging": (recipes.MINILM, tagged[:400], tagged[400:], None),
        "embedding": (recipes.MINILM, train[:300], test[:600], 48),
        "reranking": (RERANKER, train[:200], test[:100], 64),
    }


def trained(task, name, train, test, max_length, **options):
    """Returns the scores, and the settings that the run took."""
    with tempfile.TemporaryDirectory() as folder:
        bitlean.finetune(name, train, folder, task, max_length=max_length, **options)
        settings = json.loads(Path(folder, "bitlean_finetune.json").read_text())["settings"]
        return metrics_in(bitlean.evaluate(folder, test, task, quant="int8")), settings


def run(report, arguments):
    warnings.simplefilter("ignore")
    table = []
    for task, job in jobs(arguments.data).items():
        name, train, test, max_length = job
        scores, settings = trained(task, *job)
        metric, grid = next(iter(scores)), {}
        for epochs, rate in product((0.5, 1.5), (0.33, 1, 3)):
            given = {"epochs": epochs * settings["epochs"], "lr": rate * settings["lr"]}
            label = f"{given['epochs']:g} epochs at {given['lr']:.1e}"
            grid[label] = trained(task, *job, **given, eval=train[:2])[0][metric]
        start = ""
        if task != "tagging":
            before = bitlean.evaluate(name, test, task, quant="int8", max_length=max_length)
            start = f"{100 * before[metric]:.1f}"
        best = max(grid, key=grid.get)
        own = f"{100 * scores[metric]:.1f}, {settings['epochs']:g} epochs at {settings['lr']:.1e}"
        cells = [start, own, f"{100 * grid[best]:.1f}, {best}", f"{100 * min(grid.values()):.1f}"]
        table.append([f"{task}, {METRICS[metric].name}", *cells])
        print(table[-1], grid, file=sys.stderr, flush=True)
    header = ["", "Before", "With no flags", "The grid's best", "Its worst"]
    report.table("Other tasks with no flags", header, table)
